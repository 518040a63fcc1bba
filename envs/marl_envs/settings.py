"""Checks of env settings, with errors that name the setting."""

from numbers import Integral, Real


def whole(name: str, value: int, low: int, high: int) -> int:
    """The value as an int, if it is a whole number from low to high."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= value <= high:
        raise ValueError(f"{name} must be a whole number from {low:,} to {high:,}, not {value!r}")
    return int(value)


def fraction(name: str, value: float) -> float:
    """The value as a float, if it is from 0 to 1."""
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise ValueError(f"{name} must be a number from 0 to 1, not {value!r}")
    return float(value)
