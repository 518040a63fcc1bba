"""What stands behind the results of marl eval and marl tournament."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from marl.evaluation.referee import ResultWarning

_SOURCES = {"env": "the env's outcome()", "rewards": "summed rewards"}


def evidence_line(distinct: int, decided_by: Mapping[str, int]) -> str:
    sources = " and ".join(f"{_SOURCES[source]} in {n:,}" for source, n in decided_by.items())
    return f"Distinct games: {distinct:,}." + (f" Decided by {sources}." if sources else "")


@contextmanager
def caveats(*, keep: bool) -> Iterator[list[str]]:
    """With `keep`, warnings about the results are collected, so that they travel with the JSON."""
    kept: list[str] = []
    with warnings.catch_warnings():
        show = warnings.showwarning

        def collect(message: Warning | str, category: type[Warning], *where: Any) -> None:
            if keep and category is ResultWarning:
                kept.append(str(message))
            else:
                show(message, category, *where)

        warnings.showwarning = collect  # type: ignore[assignment]
        yield kept
