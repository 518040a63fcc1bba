from marl.worlds.base import States, strictest

__all__ = ["States", "strictest"]
