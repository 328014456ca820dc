"""The model checks: real decode steps are as accurate in the patched arm as in the legacy one, and use our kernels.

No distance is small in a quantized model. A difference in the last bit sooner or later rounds one 8-bit activation the
other way, and that grows to the size of the quantization noise within a few mat-vecs. So any two right arms are as far
apart as upstream's own backends, and each is held to the exact logits instead: those of the same weights in F32, on the
CPU. Over 256 steps of tiny-folded, a right arm is 0.011 from them, and one with one of 1024 signs flipped 0.05. This
finds wrong arithmetic, and the NumPy references find small losses of precision.
"""

import itertools
import shutil
import tempfile
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from harness import process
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
# Over 256 tokens, the errors of two right arms differ by about 1%, and by 3% in a model whose tokens differ much.
NOISE = 0.08

# A variant's name and a schedule's.
Key = tuple[str, str]


@dataclass(frozen=True)
class Contest:
    """The arms to compare, and the arm with every patch off, which gives the references."""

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


def add_traces(pool: Pool, plan: Plan, series: Series, contest: Contest, idle: Set[str]) -> None:
    """Each variant launches the kernels that it should here, and the legacy arm launches none that it turns off."""

    def launched(arm: Arm, variants: Sequence[Variant]) -> set[str]:
        runs = [_run(variant, TRACED) for variant in variants]
        return patches_launched(decode.command(arm, device(arm.build), runs), arm, series)

    def in_patched(variant: Variant) -> Outcome:
        found = launched(contest.patched, [variant])
        missing = [patch.name for patch in series.patches if patch.name in set(variant.expect) - idle - found]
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
        self._exact = {
            variant.name: self._start(contest.pin, "CPU", [variant], {}, self._dequantized(variant))
            for variant in self._variants
        }
        pool.drain()  # The op checks share the GPU well with each other, but not with a decode.
        self._patched = self._start_on_device(contest.patched)
        self._pin = self._start_on_device(contest.pin)

    def add_checks(self) -> None:
        arm = self._contest.patched.name
        self._pool.check(f"flipped sign {self._plan.sensitivity}", arm, self._flipped_sign)
        for variant in self._plan.variants:
            self._pool.check(f"logits {variant.name}", arm, partial(self._compare, variant))

    def _start_on_device(self, arm: Arm) -> dict[str, Batch[Key]]:
        return {mode: self._start(arm, device(arm.build), self._variants, env) for mode, env in GRAPH_MODES.items()}

    def _dequantized(self, variant: Variant) -> Path:
        arm, model, copy = self._contest.pin, synth.ensure(variant.model), self._scratch / f"{variant.name}.f32.gguf"
        command: process.Command = [arm.build.bin / "llama-quantize", "--allow-requantize", model, copy, "F32", "1"]
        process.output(command, f"write {variant.model} in F32", env=arm.env(CUDA_VISIBLE_DEVICES=""))
        return copy

    def _start(
        self, arm: Arm, device_name: str, variants: Sequence[Variant], env: dict[str, str], model: Path | None = None
    ) -> Batch[Key]:
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        runs = {}
        for variant, (name, schedule) in itertools.product(variants, self._plan.schedules.items()):
            run = _run(variant, schedule)
            runs[variant.name, name] = replace(run, model=model or run.model, out=folder / f"{variant.name}.{name}")
        return Batch(self._pool, arm, device_name, runs, env)

    def _judge(self, actual: Decoded, variant: str, schedule: str, mode: str) -> Outcome:
        """Whether logits are as close to the exact ones as those of the pin's CUDA backend."""
        pin, exact = self._pin[mode][variant, schedule], self._exact[variant][variant, schedule]
        label = f"{schedule}/{mode}"
        if broken := not_finite({"patched": actual, "legacy": pin, "exact": exact}):
            return Outcome(actual.tokens, [f"{label}: {problem}" for problem in broken])
        ours, theirs = decode.distance(actual, exact), decode.distance(pin, exact)
        summary = f"{label}: patched to exact {ours:.3g}, legacy to exact {theirs:.3g}"
        figures = {f"{label}/patched_to_exact": ours, f"{label}/legacy_to_exact": theirs}
        if ours <= self._plan.allowance * (1 + NOISE) * theirs:
            return Outcome(actual.tokens, [], summary, figures)
        return Outcome(actual.tokens, [f"{summary}; {decode.locate(actual, exact)}"], summary, figures)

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
