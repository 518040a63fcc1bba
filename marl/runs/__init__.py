"""Runs on disk: their folders, checkpoints, logs and config files."""
