"""Worlds in other processes."""
