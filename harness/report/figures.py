"""What all plots share."""

from pathlib import Path

from matplotlib import font_manager, rc_context
from matplotlib.figure import Figure

from harness import outputs, paths
from harness.console import printable

_MARK = "ggml-kernels report"


def label(text: str) -> str:
    """A user's text, with what the font lacks spelled out, and no mathematics."""
    font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))
    return printable(text, lambda each: each.isprintable() and font.get_char_index(ord(each)) > 0).replace("$", r"\$")


def save(figure: Figure, path: Path) -> Path:
    """Text stays text in an SVG, and the same figure gives the same bytes."""
    outputs.require_replaceable(path, outputs.holds(_MARK), "a plot of `harness report`")
    metadata = {"Creator": _MARK, "Date": None} if path.suffix == ".svg" else {"Software": _MARK}
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": _MARK}), paths.atomic_write(path) as partial:
        figure.savefig(partial, dpi=100, metadata=metadata)
    return path
