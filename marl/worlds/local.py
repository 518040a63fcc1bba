from marl.worlds.adapters import open_local

__all__ = ["open_local"]
