"""Plots of each row's ratio with its interval, and of its share of a copy's bandwidth."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, PercentFormatter, StrMethodFormatter

from harness import outputs, paths
from harness.execute.arms import LEGACY, PATCHED
from harness.measure.result import Result
from harness.report.analysis import Findings, findings

_GREY, _BLUE = "#8a8a8a", "#0072b2"
_COLOURS = {"faster": _BLUE, "slower": "#d55e00"}
_BAR = 0.38
_SOFTWARE = "ggml-kernels report"


def write(result: Result, folder: Path) -> list[Path]:
    """Write the plots for which the result has figures, and return their paths."""
    rows = findings(result)
    plots = {
        "ratio.png": (_ratios, [row for row in rows if row.speedup()]),
        "bandwidth.png": (_shares, [row for row in rows if all(map(row.bandwidth_share, (LEGACY, PATCHED)))]),
    }
    written = []
    for name, (draw, shown) in plots.items():
        if shown:
            outputs.require_replaceable(folder / name, outputs.holds(_SOFTWARE), "a plot of `harness report`")
            figure = Figure(figsize=(10, 1.6 + 0.3 * len(shown)), layout="constrained")
            axes = figure.subplots()
            draw(axes, shown)
            _label(axes, result, shown)
            with paths.atomic_write(folder / name) as partial:
                figure.savefig(partial, dpi=120, metadata={"Software": _SOFTWARE})
            written.append(folder / name)
    return written


def _ratios(axes: Axes, rows: list[Findings]) -> None:
    for y, row in enumerate(rows):
        if speedup := row.speedup():
            colour = _COLOURS.get(row.verdict(), _GREY)
            axes.hlines(y, speedup.low, speedup.high, colour)
            axes.plot(speedup.ratio, y, "o", color=colour, markersize=4)
            label = f"{speedup.ratio:.2f}x, {row.verdict()}"
            axes.annotate(label, (speedup.high, y), (6, 0), textcoords="offset points", va="center", fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log")
    axes.margins(x=0.2)
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}x"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_xlabel("Speed of the patched arm over the legacy arm, with its 95% interval")


def _shares(axes: Axes, rows: list[Findings]) -> None:
    for arm, colour, shift in ((LEGACY, _GREY, -_BAR / 2), (PATCHED, _BLUE, _BAR / 2)):
        shares = [row.bandwidth_share(arm) or 0 for row in rows]
        axes.barh([y + shift for y in range(len(rows))], shares, _BAR, color=colour, label=arm)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.set_xlabel("Bytes moved a second, as a share of a device copy")
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)


def _label(axes: Axes, result: Result, rows: list[Findings]) -> None:
    random = any(row.row.model and row.row.model.random_weights for row in rows)
    device = result.conditions.gpu or "CPU: no CUDA patch was exercised"
    axes.set_title(device + (" (models have random weights)" if random else ""), parse_math=False)
    axes.set_yticks(range(len(rows)), [row.row.name for row in rows], parse_math=False, fontsize=9)
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.grid(axis="x", alpha=0.3)
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)
