"""Tools to test that an env, a wrapper or a collector survives agents coming and going."""

import lazy_loader

# The public names are listed in __init__.pyi. Each is imported on first use,
# since pytest imports this package at every start, in any project.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
