"""Line charts. Legends are HTML, so no user's text reaches matplotlib, which would interpret it."""

import base64
import io
from collections.abc import Mapping

import matplotlib.style
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from marl.report.markup import Markup, note, tag
from marl.report.runs import Curve

_COLOURS = (
    *("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00"),
    *("#56b4e9", "#332288", "#882255", "#999933", "#555555"),
)
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "marl",
    "font.size": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#999999",
    "axes.grid": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#eeeeee",
}


def chart(title: str, curves: Mapping[str, Curve]) -> Markup:
    """Curves by label, against decisions. There are only as many as there are colours."""
    shown = list(zip(curves, _COLOURS, strict=False))
    picture = io.BytesIO()
    with matplotlib.style.context(["default", _STYLE]):
        figure = Figure(figsize=(4.2, 2.3))
        axes = figure.add_axes((0.14, 0.17, 0.83, 0.77))
        for label, colour in shown:
            curve = curves[label]
            marker = "." if len(curve.steps) < 20 else ""
            axes.plot(curve.steps, curve.values, color=colour, linewidth=1.2, marker=marker)
            if curve.band is not None:
                axes.fill_between(curve.steps, *curve.band, color=colour, alpha=0.18, linewidth=0)
        axes.locator_params(nbins=5)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.set_xlabel("decisions")
        figure.savefig(picture, format="svg", metadata={"Date": None, "Creator": None})
    source = Markup(f"data:image/svg+xml;base64,{base64.b64encode(picture.getvalue()).decode()}")
    legend = [tag("li", label, style=f"border-color:{colour}") for label, colour in shown if label]
    parts = [tag("figcaption", title), tag("img", src=source, alt=title), tag("ul", *legend)]
    if len(curves) > len(shown):
        parts.append(note(f"{len(curves) - len(shown):,} more are not drawn."))
    return tag("figure", *parts)
