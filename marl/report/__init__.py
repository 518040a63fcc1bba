"""Pages and pictures of runs."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from marl.report.page import write_report

__all__ = ["write_report"]


def __getattr__(name: str) -> Any:
    """Imported on first use, so that a GIF needs no matplotlib."""
    if name != "write_report":
        raise AttributeError(f"module 'marl.report' has no attribute {name!r}")
    from marl.report.page import write_report

    return write_report
