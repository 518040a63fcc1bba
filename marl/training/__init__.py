"""The Trainer, its hooks and its metrics."""
