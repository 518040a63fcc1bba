"""Every setting, defined once for Python, flags and TOML. Imports neither torch nor numpy."""
