"""The tables of an A/B report."""

import math
import statistics
from dataclasses import dataclass
from itertools import pairwise

from harness.execute.arms import LEGACY, PATCHED, STEP
from harness.measure import stats
from harness.measure.result import STOCK, Result
from harness.measure.stats import Speedup
from harness.models.shapes import FOLDED_SUFFIX
from harness.report.analysis import Findings, findings

RATIO = ["Ratio", "95% interval"]

_MODELS = "Models, tokens a second"
_OPS = "Ops, microseconds"


@dataclass(frozen=True)
class Table:
    title: str
    headers: list[str]
    rows: list[list[str]]


def build(result: Result) -> list[Table]:
    """The tables that have rows, the decode rates first."""
    rows = findings(result)
    models, ops = [f for f in rows if f.row.model], [f for f in rows if not f.row.model]
    tables = [_models(models), _latencies(models), _ops(ops), _shares(result, models), _folding(models), _stock(rows)]
    return [table for table in tables if table.rows]


def title(row: Findings) -> str:
    """The heading of the table in which a row belongs, with the unit of its figures."""
    return _MODELS if row.row.model else _OPS


def figure(row: Findings, arm: str) -> str:
    return _number(row.rate(arm), ",.1f") if row.row.model else _microseconds(row.ns(arm))


def _models(rows: list[Findings]) -> Table:
    def memory(row: Findings) -> str:
        legacy, patched = row.peak_memory(LEGACY), row.peak_memory(PATCHED)
        return f"{patched / 2**20:,.0f} MiB, {patched / legacy:.3f}x" if legacy and patched else ""

    return Table(
        _MODELS,
        ["Row", "Legacy", "Patched", *RATIO, "Verdict", "Share of a copy", "Peak GPU memory", "Patches seen"],
        [
            [
                f.row.name,
                *(figure(f, arm) for arm in (LEGACY, PATCHED)),
                *_comparison(f),
                memory(f),
                _patches(f),
            ]
            for f in rows
        ],
    )


def _latencies(rows: list[Findings]) -> Table:
    def milliseconds(row: Findings, arm: str, name: str) -> str:
        values = [ns for sample in row.row.samples.get(arm, []) if (ns := getattr(sample, name)) is not None]
        return f"{statistics.median(values) / 1e6:,.1f}" if values else ""

    arms, names = (LEGACY, PATCHED), ("first_token_ns", "gap_ns")
    lines = [[f.row.name, *(milliseconds(f, arm, name) for name in names for arm in arms)] for f in rows]
    headers = [f"{what}, {arm}" for what in ("First token", "99th percentile between tokens") for arm in arms]
    return Table("Streaming clients, milliseconds", ["Row", *headers], [line for line in lines if any(line[1:])])


def _ops(rows: list[Findings]) -> Table:
    return Table(
        _OPS,
        ["Row", "Legacy", "Patched", *RATIO, "Verdict", "Share of a copy", "Limit", "PyTorch", "Patches seen"],
        [
            [
                f.row.name,
                *(figure(f, arm) for arm in (LEGACY, PATCHED)),
                *_comparison(f),
                *map(_microseconds, (f.limit_ns(), f.row.torch_ns)),
                _patches(f),
            ]
            for f in rows
        ],
    )


def _shares(result: Result, rows: list[Findings]) -> Table:
    """A patch's share is its step's part of the logarithm of the whole ratio, so the shares add up to 100%."""
    order = [LEGACY, *result.steps, PATCHED]
    added = [*(step.removeprefix(STEP) for step in result.steps), "the rest"]
    lines = []
    for f in (f for f in rows if result.steps and all(arm in f.row.samples for arm in order)):
        whole = f.speedup()
        for patch, (before, arm) in zip(added, pairwise(order), strict=True):
            step = f.speedup(arm, before)
            share = math.log(step.ratio) / math.log(whole.ratio) if step and whole and whole.interval[0] > 1 else None
            rate = _number(f.rate(arm), ",.1f")
            against_legacy = [*ratio_cells(f.speedup(arm)), f.verdict(arm)]
            lines.append([f.row.name, patch, rate, *against_legacy, *ratio_cells(step), _number(share, ".0%")])
    headers = ["Row", "Patch added", "Tokens/s", "Over legacy", "95% interval", "Verdict", "Own step", "95% interval"]
    return Table("Patches turned on one after the other", [*headers, "Share of the gain"], lines)


def _folding(rows: list[Findings]) -> Table:
    by_model = {(f.row.model.name, f.row.model.test): f for f in rows if f.row.model}
    lines = []
    for (name, test), plain in by_model.items():
        if folded := by_model.get((name + FOLDED_SUFFIX, test)):
            ratios = (stats.speedup(plain.times(arm), folded.times(arm)) for arm in (LEGACY, PATCHED))
            lines.append([plain.row.name, *(cell for ratio in ratios for cell in ratio_cells(ratio))])
    return Table("Folded rate over unfolded rate", ["Row", "Legacy", "95% interval", "Patched", "95% interval"], lines)


def _stock(rows: list[Findings]) -> Table:
    lines = [[f.row.name, *ratio_cells(f.speedup(STOCK)), f.verdict(STOCK)] for f in rows if STOCK in f.row.samples]
    return Table("The stock build over the pin's paths in ours", ["Row", *RATIO, "Verdict"], lines)


def _comparison(row: Findings) -> list[str]:
    legacy, patched = row.bandwidth_share(LEGACY), row.bandwidth_share(PATCHED)
    return [*ratio_cells(row.speedup()), row.verdict(), f"{legacy:.0%} to {patched:.0%}" if legacy and patched else ""]


def _patches(row: Findings) -> str:
    return (" ".join(row.patches_seen()) or "none") if PATCHED in row.row.kernels else ""


def ratio_cells(speedup: Speedup | None) -> list[str]:
    return [f"{speedup.ratio:.3f}x", "{:.3f} to {:.3f}".format(*speedup.interval)] if speedup else ["", ""]


def _microseconds(ns: float | None) -> str:
    return _number(ns and ns / 1000, ",.2f")


def _number(value: float | None, spec: str) -> str:
    return "" if value is None else format(value, spec)
