"""Multi-agent RL for envs whose agents are born, die and come back."""

import lazy_loader

__version__ = "0.1.0"

# The public names are listed in __init__.pyi. Each is imported on first use,
# so that `marl --help`, env workers and the pytest plugin need no torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
