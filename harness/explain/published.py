"""The decode result in bench/results/ whose model is most like a user's."""

import math
from collections.abc import Iterator
from pathlib import Path

from harness import paths
from harness.build import builds
from harness.execute.arms import LEGACY, PATCHED
from harness.measure import result
from harness.models import shapes
from harness.models.facts import Facts
from harness.records import parse_json
from harness.report.analysis import Findings, findings

_TEST = "tg128"


def rows() -> Iterator[tuple[Path, str, Findings]]:
    """Each published row of a model shape, with its file and that shape. Rows with no types are of earlier kernels."""
    known = set(shapes.names())
    for path in sorted(paths.data("bench").glob("results/*.json")):
        if "flipped" in parse_json(path):
            for found in findings(result.load(path)):
                model = found.row.model
                stands_in = builds.KERNELS_ARCH in found.result.conditions.build
                if model and model.types and model.name.removesuffix(shapes.FOLDED_SUFFIX) in known and not stands_in:
                    yield path, model.name, found


def _distance(ours: Facts, theirs: Facts) -> tuple[bool, bool, float, float]:
    """The kind of model decides most of a gain, then the weights' type, then the size."""
    keys = ("expert_count", "prism.hadamard.block_size")
    experts, folded = (bool(ours.keys.get(key)) != bool(theirs.keys.get(key)) for key in keys)
    size = abs(math.log((1 + ours.bytes_a_token()) / (1 + theirs.bytes_a_token())))
    return experts, folded, abs(ours.main_bits() - theirs.main_bits()) // 1, size + (ours.arch != theirs.arch)


def nearest(model: Facts) -> str:
    """A sentence on it. Of equally near ones it takes the newest."""
    whole = [
        (path, spec, found)
        for path, spec, found in rows()
        if found.row.name == f"{spec} {_TEST}" and not found.result.conditions.only and found.speedup()
    ]
    if not whole:
        return "No published result has a decode row."
    whole.sort(key=lambda entry: entry[2].result.runs[-1].started, reverse=True)
    distances = {spec: _distance(model, Facts.of_shape(spec)) for spec in {spec for _, spec, _ in whole}}
    path, spec, found = min(whole, key=lambda entry: distances[entry[1]])
    legacy, patched = (found.rate(arm) or math.nan for arm in (LEGACY, PATCHED))
    return (
        f"The nearest published result is {spec} with random weights, measured on an {found.result.conditions.gpu}: "
        f"from {legacy:,.0f} to {patched:,.0f} tokens a second, or {patched / legacy:.2f}x (bench/results/{path.name})."
    )
