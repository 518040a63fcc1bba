from marl.worlds.mask_forms import Mask

__all__ = ["Mask"]
