"""The draws of `numpy.random.default_rng(seed)`, for kernels that must repeat a numpy env's.

Making a numpy Generator takes about as long as a whole episode of a compiled env. A generator
here is five uint64 words: PCG64's state and increment, and a spare half of the last draw.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from marl_envs.compiled import helper, kernel

Generator = NDArray[np.uint64]
u64 = np.uint64

_HIGH, _LOW, _INCREMENT_HIGH, _INCREMENT_LOW, _SPARE = range(5)
_HALF, _LOW_HALF, _ONE = u64(32), u64(0xFFFFFFFF), u64(1)
_MULTIPLIER_HIGH, _MULTIPLIER_LOW = u64(0x2360ED051FC65DA4), u64(0x4385DF649FCCF645)


@kernel
def default_rng(seed: int) -> Generator:
    """A generator for a seed from 0 to 2**63 - 1, spread over its state as SeedSequence does."""
    pool = np.zeros(4, np.uint64)
    pool[0], pool[1] = u64(seed) & _LOW_HALF, u64(seed) >> _HALF
    key = u64(0x43B0D7E5)
    for word in range(4):
        pool[word], key = _hash(pool[word], key, u64(0x931E8875))
    for source in range(4):
        for target in range(4):
            if source != target:
                hashed, key = _hash(pool[source], key, u64(0x931E8875))
                mixed = (u64(0xCA01F9DD) * pool[target] - u64(0x4973F715) * hashed) & _LOW_HALF
                pool[target] = mixed ^ (mixed >> u64(16))
    rng = np.zeros(5, np.uint64)
    key = u64(0x8B51F9DD)
    for word in range(8):
        hashed, key = _hash(pool[word % 4], key, u64(0x58F38DED))
        rng[word // 2] |= hashed << u64(32 * (word % 2))
    rng[_INCREMENT_HIGH] = (rng[_INCREMENT_HIGH] << _ONE) | (rng[_INCREMENT_LOW] >> u64(63))
    rng[_INCREMENT_LOW] = (rng[_INCREMENT_LOW] << _ONE) | _ONE
    _increment(rng)
    _next64(rng)
    return rng


@kernel
def uniform(rng: Generator, low: float, high: float) -> float:
    """As `Generator.uniform`."""
    return low + (high - low) * (float(np.int64(_next64(rng) >> u64(11))) * 2.0**-53)


@kernel
def integers(rng: Generator, low: int | np.int64, high: int) -> Any:
    """As `Generator.integers`, for fewer than 2**32 choices. `high` is left out."""
    choices = u64(high - low)
    if choices == _ONE:
        return low
    while True:
        scaled = _next32(rng) * choices
        if scaled & _LOW_HALF >= (_ONE << _HALF) % choices:
            return low + int(np.int64(scaled >> _HALF))


@kernel
def permutation(rng: Generator, count: int) -> NDArray[np.int64]:
    """As `Generator.permutation`."""
    order = np.empty(count, np.int64)
    for place in range(count):
        order[place] = place
    for last in range(count - 1, 0, -1):
        mask = 1
        while mask < last:
            mask = 2 * mask + 1
        other = last + 1
        while other > last:
            other = int(np.int64(_next32(rng))) & mask
        order[last], order[other] = order[other], order[last]
    return order


@helper
def _hash(word: np.uint64, key: np.uint64, factor: np.uint64) -> tuple[np.uint64, np.uint64]:
    next_key = key * factor & _LOW_HALF
    word = (word ^ key) * next_key & _LOW_HALF
    return word ^ (word >> u64(16)), next_key


@helper
def _increment(rng: Generator) -> None:
    rng[_LOW] += rng[_INCREMENT_LOW]
    rng[_HIGH] += rng[_INCREMENT_HIGH] + u64(rng[_LOW] < rng[_INCREMENT_LOW])


@helper
def _next64(rng: Generator) -> np.uint64:
    # A 128-bit product, whose carry out of the low words is worked out from their halves.
    low = rng[_LOW]
    a, b = low >> _HALF, low & _LOW_HALF
    c, d = _MULTIPLIER_LOW >> _HALF, _MULTIPLIER_LOW & _LOW_HALF
    middle = a * d + (b * d >> _HALF)
    carry = a * c + (middle >> _HALF) + ((middle & _LOW_HALF) + b * c >> _HALF)
    rng[_HIGH] = rng[_HIGH] * _MULTIPLIER_LOW + low * _MULTIPLIER_HIGH + carry
    rng[_LOW] = low * _MULTIPLIER_LOW
    _increment(rng)
    folded, turn = rng[_HIGH] ^ rng[_LOW], rng[_HIGH] >> u64(58)
    return u64((folded >> turn) | (folded << (u64(64) - turn & u64(63))))


@helper
def _next32(rng: Generator) -> np.uint64:
    spare = rng[_SPARE]
    if spare:
        rng[_SPARE] = 0
        return u64(spare & _LOW_HALF)
    drawn = _next64(rng)
    rng[_SPARE] = (drawn >> _HALF) | (_ONE << _HALF)  # the extra bit marks it as unused
    return drawn & _LOW_HALF
