"""Plots of an A/B: each row's ratio, its share of a copy's bandwidth, and the rates of decoding. Each fits a screen."""

from collections.abc import Callable
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, PercentFormatter, StrMethodFormatter

from harness.execute.arms import LEGACY, PATCHED
from harness.measure.result import Result
from harness.report import figures
from harness.report.analysis import Findings, findings

Lines = dict[str, list[Findings]]

_GREY, _BLUE = "#8a8a8a", "#0072b2"
_COLOURS = {"faster": _BLUE, "slower": "#d55e00"}
_ARMS = ((LEGACY, _GREY, -0.19), (PATCHED, _BLUE, 0.19))
_MAX_LINES = 36
_MAX_LABEL = 48


def write(result: Result, folder: Path) -> list[Path]:
    """Write the plots for which the result has figures, and return their paths."""
    rows = [row for row in findings(result) if row.speedup()]
    decoding = [row for row in rows if row.row.model and row.row.model.test.startswith("tg")]
    plots: dict[str, tuple[Callable[[Axes, Lines], None], list[Findings]]] = {
        "ratio.png": (_ratios, rows),
        "bandwidth.png": (_shares, [row for row in rows if all(map(row.bandwidth_share, (LEGACY, PATCHED)))]),
        "decode.svg": (_rates, decoding[:_MAX_LINES]),
    }
    written = []
    for name, (draw, shown) in plots.items():
        if lines := _lines(shown):
            figure = Figure(figsize=(10, min(10, 1.2 + 0.3 * len(lines))), layout="constrained")
            axes = figure.subplots()
            draw(axes, lines)
            _label(axes, result, lines)
            written.append(figures.save(figure, folder / name))
    return written


def _lines(rows: list[Findings]) -> Lines:
    """A line for each row. Where they are too many, the largest suites get one line each."""
    suites: Lines = {}
    for row in rows:
        suites.setdefault(row.row.suite, []).append(row)
    joined, count = set(), len(rows)
    for suite in sorted(suites, key=lambda name: -len(suites[name])):
        if count > _MAX_LINES:
            joined.add(suite)
            count -= len(suites[suite]) - 1
    lines: Lines = {}
    for suite, own in suites.items():
        lines |= {f"{suite}, {len(own)} rows": own} if suite in joined else {row.row.name: [row] for row in own}
    return lines


def _ratios(axes: Axes, lines: Lines) -> None:
    for y, rows in enumerate(lines.values()):
        found = [(speedup, row.verdict()) for row in rows if (speedup := row.speedup())]
        colours = [_COLOURS.get(verdict, _GREY) for _, verdict in found]
        axes.scatter([speedup.ratio for speedup, _ in found], [y] * len(found), 16, colours)
        if len(found) == 1:
            ((speedup, verdict),) = found
            axes.hlines(y, *speedup.interval, colours[0])
            _annotate(axes, f"{speedup.ratio:.2f}x, {verdict}", speedup.interval[1], y)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log")
    axes.margins(x=0.2)
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:g}x"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_xlabel("Speed of the patched arm over the legacy arm, with its 95% interval")


def _shares(axes: Axes, lines: Lines) -> None:
    points = [(y, row) for y, rows in enumerate(lines.values()) for row in rows]
    for arm, colour, shift in _ARMS:
        shares = [row.bandwidth_share(arm) or 0 for _, row in points]
        axes.scatter(shares, [y + shift for y, _ in points], 16, colour, label=arm)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlim(left=0)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.set_xlabel("Bytes moved a second, as a share of a device copy")
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)


def _rates(axes: Axes, lines: Lines) -> None:
    rows = [row for (row,) in lines.values()]
    for arm, colour, shift in _ARMS:
        rates = [row.rate(arm) or 0 for row in rows]
        axes.barh([y + shift for y in range(len(rows))], rates, abs(2 * shift), color=colour, label=arm)
    for y, row in enumerate(rows):
        if speedup := row.speedup():
            _annotate(axes, f"{speedup.ratio:.2f}x", row.rate(PATCHED) or 0, y + _ARMS[1][2])
    axes.margins(x=0.08)
    axes.set_xlabel("Tokens a second")
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)


def _annotate(axes: Axes, text: str, x: float, y: float) -> None:
    axes.annotate(text, (x, y), (6, 0), textcoords="offset points", va="center", fontsize=8)


def _label(axes: Axes, result: Result, lines: Lines) -> None:
    random = [row.row.model.random_weights for rows in lines.values() for row in rows if row.row.model]
    device = result.conditions.gpu or "CPU: no CUDA patch was exercised"
    share = "" if all(random) else "some "
    axes.set_title(figures.label(device) + (f" ({share}models have random weights)" if any(random) else ""))
    names = [name if len(name) <= _MAX_LABEL else f"...{name[-_MAX_LABEL:]}" for name in lines]
    axes.set_yticks(range(len(lines)), list(map(figures.label, names)), fontsize=9)
    axes.set_ylim(len(lines) - 0.4, -0.6)
    axes.grid(axis="x", alpha=0.3)
    axes.set_axisbelow(True)
    axes.spines[["top", "right"]].set_visible(False)
