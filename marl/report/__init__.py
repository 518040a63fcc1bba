"""Pages and pictures of runs."""

import lazy_loader

# The public names are listed in __init__.pyi. Each is imported on first use,
# so that a GIF needs no charts.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
