"""The model checks: real decode steps give the same logits in both arms, and the patched kernels produce them.

No distance is small in a quantized model. A difference in the last bit sooner or later rounds one 8-bit activation the
other way, and that grows to the size of the quantization noise within a few mat-vecs. Over 256 steps of tiny-folded on
the CPU, the logits move by 0.012 if the last bit of the norms' weights does, by 0.05 with one of 1024 signs flipped,
and by 0.18 or more without one sublayer. So this finds wrong arithmetic, and the NumPy references find small losses of
precision.
"""

import itertools
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from harness.check import decode
from harness.check.decode import Batch, Decoded, Run, Schedule
from harness.check.launches import patches_launched
from harness.check.plan import Endurance, Plan, Variant
from harness.check.pool import Outcome, Pool
from harness.execute.arms import Arm, device
from harness.models import synth
from harness.source import gguf_py
from harness.source.series import Series

GRAPH_MODES = {"graphs": {}, "no-graphs": {"GGML_CUDA_DISABLE_GRAPHS": "1"}}
TRACED = Schedule(seqs=1, steps=4)

# A variant's name and a schedule's.
Key = tuple[str, str]


@dataclass(frozen=True)
class Contest:
    """The arms to compare, and the arm with every patch off, whose distance from the CPU is the bound."""

    patched: Arm
    legacy: Arm
    pin: Arm


def add_endurance(pool: Pool, endurance: Endurance, arm: Arm) -> None:
    """A long decode of a full-size model. Rare races and aliasing show as NaN."""

    def work() -> Outcome:
        run = Run(synth.ensure(endurance.model), Schedule(1, endurance.steps))
        return finite(decode.decode(arm, device(arm.build), [run]))

    pool.check(f"endurance {endurance.model}", arm.name, work)


def add_finite(pool: Pool, plan: Plan, arm: Arm) -> None:
    """All that the variants can show without a GPU."""

    def work(variant: Variant) -> Outcome:
        runs = [_run(variant, schedule) for schedule in plan.schedules.values()]
        return finite(decode.decode(arm, device(arm.build), runs))

    for variant in plan.variants:
        pool.check(f"finite {variant.name}", arm.name, partial(work, variant))


def add_traces(pool: Pool, plan: Plan, series: Series, contest: Contest) -> None:
    """Each variant launches the kernels that it should, and the legacy arm launches none that it turns off."""

    def launched(arm: Arm, variants: Sequence[Variant]) -> set[str]:
        runs = [_run(variant, TRACED) for variant in variants]
        return patches_launched(decode.command(arm, device(arm.build), runs), arm, series)

    def in_patched(variant: Variant) -> Outcome:
        found = launched(contest.patched, [variant])
        missing = [patch.name for patch in series.patches if patch.name in variant.expect and patch.name not in found]
        summary = f"ran {', '.join(sorted(found))}"
        return Outcome(1, [f"no kernel of {name} ran; {summary}" for name in missing], summary)

    def in_legacy() -> Outcome:
        stray = launched(contest.legacy, plan.variants) & contest.legacy.patches_off(series)
        return Outcome(len(plan.variants), [f"a kernel of {name} ran though it is off" for name in sorted(stray)])

    pool.check("kernels", contest.legacy.name, in_legacy)
    for variant in plan.variants:
        pool.check(f"kernels {variant.name}", contest.patched.name, partial(in_patched, variant))


class Comparison:
    """Starts the runs of every variant, schedule, graph mode and arm, and then judges them."""

    def __init__(self, pool: Pool, plan: Plan, contest: Contest, scratch: Path) -> None:
        self._pool, self._plan, self._contest, self._scratch = pool, plan, contest, scratch
        arm, flipped = contest.patched.name, f"flipped sign {plan.sensitivity}"
        self._variants = [
            variant
            for variant in plan.variants
            if pool.wants(f"logits {variant.name}", arm)
            or (variant.name == plan.sensitivity and pool.wants(flipped, arm))
        ]
        self._cpu = {variant.name: self._start(contest.pin, "CPU", [variant], {}) for variant in self._variants}
        pool.drain()  # The op checks share the GPU well with each other, but not with a decode.
        self._patched = self._start_on_device(contest.patched)
        self._legacy = self._start_on_device(contest.legacy)
        self._pin = self._legacy if contest.pin == contest.legacy else self._start_on_device(contest.pin)

    def add_checks(self) -> None:
        arm = self._contest.patched.name
        self._pool.check(f"flipped sign {self._plan.sensitivity}", arm, self._flipped_sign)
        for variant in self._plan.variants:
            self._pool.check(f"logits {variant.name}", arm, partial(self._compare, variant))

    def _start_on_device(self, arm: Arm) -> dict[str, Batch[Key]]:
        return {mode: self._start(arm, device(arm.build), self._variants, env) for mode, env in GRAPH_MODES.items()}

    def _start(self, arm: Arm, device_name: str, variants: Sequence[Variant], env: dict[str, str]) -> Batch[Key]:
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        runs = {
            (variant.name, name): replace(_run(variant, schedule), out=folder / f"{variant.name}.{name}")
            for variant in variants
            for name, schedule in self._plan.schedules.items()
        }
        return Batch(self._pool, arm, device_name, runs, env)

    def _judge(self, actual: Decoded, variant: str, schedule: str, mode: str) -> Outcome:
        """Whether logits are as close to the legacy arm's as the pin's two backends are to each other."""
        batches = (self._legacy[mode], self._pin[mode], self._cpu[variant])
        legacy, pin, cpu = (batch[variant, schedule] for batch in batches)
        label = f"{schedule}/{mode}"
        sides = {"patched": actual, "legacy": legacy, "pin's": pin, "CPU's": cpu}
        if broken := not_finite(sides):
            return Outcome(actual.tokens, [f"{label}: {problem}" for problem in broken])
        apart, bound = decode.distance(actual, legacy), decode.distance(pin, cpu)
        summary = f"{label}: patched to legacy {apart:.3g}, CUDA to CPU {bound:.3g}"
        figures = {f"{label}/patched_to_legacy": apart, f"{label}/cuda_to_cpu": bound}
        if apart <= self._plan.allowance * bound:
            return Outcome(actual.tokens, [], summary, figures)
        problem = f"{summary}, patched to CPU {decode.distance(actual, cpu):.3g}; {decode.locate(actual, legacy)}"
        return Outcome(actual.tokens, [problem], summary, figures)

    def _compare(self, variant: Variant) -> Outcome:
        parts = [
            self._judge(self._patched[mode][variant.name, schedule], variant.name, schedule, mode)
            for schedule, mode in itertools.product(self._plan.schedules, GRAPH_MODES)
        ]
        problems = [problem for part in parts for problem in part.problems]
        figures = {name: figure for part in parts for name, figure in part.figures.items()}
        return Outcome(sum(part.cases for part in parts), problems, parts[0].summary, figures)

    def _flipped_sign(self) -> Outcome:
        arm, spec = self._contest.patched, self._plan.sensitivity
        schedule, mode = next(iter(self._plan.schedules)), next(iter(GRAPH_MODES))
        run = Run(self._scratch / "flipped.gguf", self._plan.schedules[schedule], out=self._scratch / "flipped.logits")
        flip_sign(synth.ensure(spec), run.model)
        outcome = self._judge(decode.decode(arm, device(arm.build), [run])[0], spec, schedule, mode)
        if not outcome.figures:
            return outcome
        problems = [] if outcome.problems else [f"a wrong sign passes the comparison ({outcome.summary})"]
        return replace(outcome, problems=problems)


def flip_sign(model: Path, copy: Path) -> None:
    """Copy a folded model, with one sign of its widest input negated. The fewest mat-vecs read that one."""
    shutil.copyfile(model, copy)
    reader = gguf_py.load().GGUFReader(copy, "r+")
    signs = reader.fields["prism.hadamard.sign_values"]
    signs.parts[signs.data[-1]] *= -1
    reader.data.flush()


def _run(variant: Variant, schedule: Schedule) -> Run:
    return Run(synth.ensure(variant.model), schedule, synth.ensure_lora(variant.model) if variant.lora else None)


def not_finite(sides: Mapping[str, Decoded]) -> list[str]:
    """A problem for each side that has NaN or an infinity."""
    problems = []
    for side, decoded in sides.items():
        if decoded.non_finite:
            tokens = np.flatnonzero(~np.isfinite(decode.logits(decoded)).all(axis=1))
            where = f"in {len(tokens)} of {decoded.tokens} tokens, first {tokens[:4].tolist()}"
            problems.append(
                f"the {side} logits are not finite {where}" if len(tokens) else f"the {side} inputs are not finite"
            )
    return problems


def finite(results: Sequence[Decoded]) -> Outcome:
    count = sum(result.non_finite for result in results)
    return Outcome(sum(result.tokens for result in results), [f"{count} logits are not finite"] if count else [])
