"""Evolution by birth and death."""
