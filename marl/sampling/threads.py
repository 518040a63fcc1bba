"""Torch's thread count, set on purpose and put back afterwards."""

import contextlib
from collections.abc import Iterator

import torch

from marl.limits import usable_cores


@contextlib.contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """Small networks gain nothing from more threads, and on busy cores run ten times slower."""
    before = torch.get_num_threads()
    torch.set_num_threads(min(count, usable_cores()) if count > 1 else 1)
    try:
        yield
    finally:
        torch.set_num_threads(before)
