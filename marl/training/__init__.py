"""The Trainer, evaluation, the run folder, metrics and ranks."""
