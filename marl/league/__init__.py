"""Self-play leagues: matchmaking, payoffs, ratings and tournaments."""

import lazy_loader

# The public names are listed in __init__.pyi. Each is imported on first use,
# so that reading a matchmaker from a flag needs no torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
