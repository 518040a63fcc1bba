"""Pages and pictures of runs."""

from typing import TYPE_CHECKING

from marl.lazy import lazy_names

if TYPE_CHECKING:
    from marl.report.page import write_report

__all__ = ["write_report"]

# Imported on first use, so that a GIF needs no charts.
__getattr__, __dir__ = lazy_names(__name__, {"report.page": ["write_report"]})
