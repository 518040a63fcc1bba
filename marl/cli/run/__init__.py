"""One module per command. Each has `run(request) -> exit status`."""
