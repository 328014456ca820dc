"""Error against latency, with a panel for each shape."""

from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator

from harness import outputs, paths
from harness.attention.result import Result
from harness.report import evaluation

_MARKERS = "os^Dv<>"
_LINEAR_BELOW = 0.01
_CAPTION = "a setting below the dashed line passes"


def write(result: Result, folder: Path) -> list[Path]:
    """Colour is the setting and the marker is the inputs. The first type is filled, and the others are hollow."""
    rows = [row for row in result.rows if row.trials]
    if not rows:
        return []
    shapes = list(dict.fromkeys(row.problem.shape for row in rows))
    colours = {name: f"C{i}" for i, name in enumerate(dict.fromkeys(row.setting for row in rows))}
    markers = dict(zip(dict.fromkeys(row.problem.inputs for row in rows), _MARKERS * len(rows), strict=False))
    types = list(dict.fromkeys(row.problem.type for row in rows))

    figure = Figure(figsize=(2.5 + 3.5 * len(shapes), 4.2), layout="constrained")
    panels = dict(zip(shapes, figure.subplots(1, len(shapes), sharey=True, squeeze=False)[0], strict=True))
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
        return Line2D([], [], linestyle="", label=label.replace("$", r"\$"), **style)  # type: ignore[arg-type]

    keys = [key(name, colour=colour) for name, colour in colours.items()]
    keys += [key(name, marker) for name, marker in markers.items()]
    keys += [key(type, filled=type == types[0]) for type in types]
    figure.legend(handles=keys, loc="outside right center", frameon=False)
    figure.suptitle(f"{evaluation.device(result)}: {_CAPTION}", parse_math=False)
    path = folder / "error.svg"
    outputs.require_replaceable(path, outputs.holds(_CAPTION), "a plot of an evaluation")
    # Text stays text in an SVG, and the same result gives the same bytes.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "eval"}), paths.atomic_write(path) as partial:
        figure.savefig(partial, dpi=120, metadata={"Date": None})
    return [path]
