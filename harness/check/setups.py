"""Other ways to run a model, such as on two devices or with a callback: the arms have to agree in each."""

import math
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from harness.check import decode
from harness.check.decode import Batch, Run, Schedule
from harness.check.logits import Contest, not_finite
from harness.check.plan import Plan, Setup
from harness.check.pool import Outcome, Pool
from harness.execute.arms import Arm, device
from harness.models import synth

SECOND_DEVICE = "CUDA1"
# Upstream makes as many devices as this says, of one card if there is no more.
TWO_DEVICES = {"GGML_CUDA_DEVICES": "2"}

# The CPU is too slow for the larger set-ups, so a model's rounding noise is taken from a short run on one device.
_GAUGE = Schedule(seqs=1, steps=24)
_GAUGE_THREADS = "4"


def write_models(pool: Pool, plan: Plan, arm: Arm) -> None:
    """One of them is large, so write them while other checks run."""
    for _, model in _rows(pool, plan, arm).values():
        synth.ensure(model)


def add(pool: Pool, plan: Plan, contest: Contest, scratch: Path) -> None:
    """Add a row for each model of each set-up. All runs of an arm share two processes."""
    rows = _rows(pool, plan, contest.patched)
    gauges = {_gauge_name(setup, model): _gauge(setup, model) for setup, model in rows.values()}
    watched = {name for name, (setup, _) in rows.items() if setup.watch}
    watched |= {_gauge_name(*rows[name]) for name in watched}

    def start(arm: Arm, device_name: str, runs: Mapping[str, Run], env: Mapping[str, str]) -> dict[str, Batch[str]]:
        folder = Path(tempfile.mkdtemp(dir=scratch))
        recorded = {
            name: replace(run, out=folder / name, inputs=folder / f"{name}.inputs" if name in watched else None)
            for name, run in runs.items()
        }
        return dict.fromkeys(runs, Batch(pool, arm, device_name, recorded, env))

    def start_rows(arm: Arm, more: Mapping[str, Run]) -> dict[str, Batch[str]]:
        whole = {name: run_of(setup, model) for name, (setup, model) in rows.items() if not setup.split}
        split = {name: run_of(setup, model) for name, (setup, model) in rows.items() if setup.split}
        return start(arm, device(arm.build), {**more, **whole}, {}) | start(arm, device(arm.build), split, TWO_DEVICES)

    cpu = {
        name: start(contest.pin, "CPU", {name: run}, {"OMP_THREAD_LIMIT": _GAUGE_THREADS})[name]
        for name, run in gauges.items()
    }
    same = contest.pin == contest.legacy
    patched, legacy = start_rows(contest.patched, {}), start_rows(contest.legacy, gauges if same else {})
    pin = legacy if same else start(contest.pin, device(contest.pin.build), gauges, {})

    def judge(name: str) -> Outcome:
        setup, gauge = rows[name][0], _gauge_name(*rows[name])
        # The legacy arm comes first, so that a set-up which the pin cannot run is reported as that.
        theirs, ours, on_device, on_cpu = legacy[name][name], patched[name][name], pin[gauge][gauge], cpu[gauge][gauge]
        if problems := not_finite({"patched": ours, "legacy": theirs, "pin's": on_device, "CPU's": on_cpu}):
            return Outcome(ours.tokens, problems)
        if setup.split == "layer" and not (ours.pipelined and theirs.pipelined):
            problems.append("llama.cpp did not turn on pipeline parallelism, which this set-up is to test")
        summaries, figures = [], {}
        for what, field in [("logits", "out"), ("inputs", "inputs")][: 1 + setup.watch]:
            apart = figures[f"{what}/patched_to_legacy"] = decode.file_distance(
                getattr(ours, field), getattr(theirs, field)
            )
            bound = figures[f"{what}/cuda_to_cpu"] = decode.file_distance(
                getattr(on_device, field), getattr(on_cpu, field)
            )
            summaries.append(f"{what}: patched to legacy {apart:.3g}, CUDA to CPU {bound:.3g}")
            if not apart <= plan.setup_allowance * bound < math.inf:
                problems.append(f"{summaries[-1]}; {decode.locate(ours, theirs)}" if field == "out" else summaries[-1])
        finite = {key: figure for key, figure in figures.items() if math.isfinite(figure)}
        return Outcome(ours.tokens, problems, "; ".join(summaries), finite)

    for name in rows:
        pool.check(name, contest.patched.name, partial(judge, name))


def _rows(pool: Pool, plan: Plan, arm: Arm) -> dict[str, tuple[Setup, str]]:
    rows = {f"setup {setup.name} {model}": (setup, model) for setup in plan.setups for model in setup.models}
    return {name: row for name, row in rows.items() if pool.wants(name, arm.name)}


def run_of(setup: Setup, model: str) -> Run:
    """What each arm runs."""
    split = ("--second", SECOND_DEVICE, "--split", setup.split) if setup.split else ()
    options = ("--cache", setup.cache, *split, *setup.flags.split())
    return Run(synth.ensure(model), Schedule(setup.seqs, setup.steps, setup.churn), options=options)


def _gauge(setup: Setup, model: str) -> Run:
    return Run(
        synth.ensure(model), _GAUGE, options=("--cache", setup.cache, "--prompt", "8", "--threads", _GAUGE_THREADS)
    )


def _gauge_name(setup: Setup, model: str) -> str:
    return f"gauge {model} {setup.cache} {setup.watch}"
