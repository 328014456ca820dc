"""Error against latency, with a panel for each shape."""

import math
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator

from harness.attention.result import Result
from harness.report import evaluation, figures

_MARKERS = "os^Dv<>"
_LINEAR_BELOW = 0.01
_PANELS_A_LINE = 4


def write(result: Result, folder: Path) -> list[Path]:
    """Colour is the setting and the marker is the inputs. The first type is filled, and the others are hollow."""
    rows = [row for row in result.rows if row.trials]
    if not rows:
        return []
    shapes = list(dict.fromkeys(row.problem.shape for row in rows))
    colours = {name: f"C{i}" for i, name in enumerate(dict.fromkeys(row.setting for row in rows))}
    markers = dict(zip(dict.fromkeys(row.problem.inputs for row in rows), _MARKERS * len(rows), strict=False))
    types = list(dict.fromkeys(row.problem.type for row in rows))

    lines, columns = math.ceil(len(shapes) / _PANELS_A_LINE), min(len(shapes), _PANELS_A_LINE)
    figure = Figure(figsize=(2.5 + 3.5 * columns, min(4.2 * lines, 10)), layout="constrained")
    panels = dict(zip(shapes, figure.subplots(lines, columns, sharey=True, squeeze=False).flat, strict=False))
    for row in rows:
        panels[row.problem.shape].plot(
            evaluation.milliseconds(row),
            evaluation.mean_error(row),
            markers[row.problem.inputs],
            color=colours[row.setting],
            fillstyle="full" if row.problem.type == types[0] else "none",
            clip_on=False,
        )
    for shape, axes in panels.items():
        axes.axhline(1 - result.threshold, color="black", linewidth=0.8, linestyle="--")
        axes.set(title=str(shape), xscale="log", xlabel="Latency, ms")
        axes.set_yscale("symlog", linthresh=_LINEAR_BELOW, linscale=0.5)
        # A panel often spans less than a decade, and may hold no power of ten.
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.tick_params(axis="x", which="minor", labelbottom=False)
        axes.grid(alpha=0.3)
    first = panels[shapes[0]]
    first.set(ylabel="Relative error", ylim=(0, 2 * max(1, first.dataLim.ymax)))

    def key(label: str, marker: str = "o", colour: str = "grey", *, filled: bool = True) -> Line2D:
        style = {"marker": marker, "color": colour, "fillstyle": "full" if filled else "none"}
        return Line2D([], [], linestyle="", label=figures.label(label), **style)  # type: ignore[arg-type]

    keys = [key(name, colour=colour) for name, colour in colours.items()]
    keys += [key(name, marker) for name, marker in markers.items()]
    keys += [key(type, filled=type == types[0]) for type in types]
    figure.legend(handles=keys, loc="outside right center", frameon=False)
    figure.suptitle(f"{figures.label(evaluation.device(result))}: a setting below the dashed line passes")
    return [figures.save(figure, folder / "error.svg")]
