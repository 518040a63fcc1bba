"""KLENT."""
