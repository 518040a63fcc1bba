"""Rows, the maths on them, and how arrays are kept on disk."""
