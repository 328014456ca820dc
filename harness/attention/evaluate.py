"""`harness eval`: which problems to run, running them, and whether the result is acceptable."""

import importlib.util
import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from itertools import product
from pathlib import Path

from harness import process
from harness.attention import inputs, op
from harness.attention.config import Evaluation, Layout, Setting
from harness.attention.inputs import Capture
from harness.attention.result import EXACT, FORMAT, KIND, TORCH, Problem, Result, Row, Shape
from harness.attention.worker import Request
from harness.build.builds import Build
from harness.console import note
from harness.errors import CheckFailed, UserError
from harness.execute import arms, workers
from harness.execute.conditions import Conditions
from harness.records import structure

MAX_VALUES = 1 << 28
MAX_SCORES = 1 << 36

_TORCH_WORKER = "harness.attention.torch_worker"

# One thread, so that the processor time of a run on the CPU is its latency on an idle core.
_ONE_THREAD = {"OMP_THREAD_LIMIT": "1", "OPENBLAS_NUM_THREADS": "1"}


@dataclass(frozen=True)
class Job:
    """`capture` is the file of captured inputs, and `source` what that says of itself."""

    problem: Problem
    trials: int
    capture: Path | None = None
    source: str = ""


def parse_shape(text: str) -> Shape:
    sizes = [size.strip() for size in text.split(",")]
    if len(sizes) not in (2, 4) or not all(re.fullmatch("[1-9][0-9]{0,7}", size) for size in sizes):
        raise UserError(f"{text!r} is not a shape. Give N,D,N2,D2 such as 4096,256,1024,64, or N,D for the defaults.")
    return Shape(*map(int, sizes))


def parse_heads(text: str) -> tuple[int, int]:
    if not (found := re.fullmatch("([1-9][0-9]{0,3})(?:/([1-9][0-9]{0,3}))?", text)):
        raise UserError(f"{text!r} is no count of heads. Give those of Q and of K and V, such as 32/8.")
    return int(found[1]), int(found[2] or found[1])


def _require_fit(layout: Layout) -> None:
    shape, queries = layout.shape, layout.queries or layout.shape.n
    for letter, size, reduced in (("n", shape.n, shape.n2), ("d", shape.d, shape.d2)):
        if reduced is not None and (reduced < 1 or size % reduced):
            raise UserError(f"in the shape {shape}, {letter}' = {reduced} does not divide {letter} = {size}.")
    if not 1 <= layout.kv_heads <= layout.heads or layout.heads % layout.kv_heads:
        raise UserError(f"{layout.kv_heads} heads of K and V cannot serve {layout.heads} of Q. Give a divisor.")
    values = shape.d * max(layout.kv_heads * shape.n, layout.heads * queries)
    if max(values, layout.causal * queries * shape.n) > MAX_VALUES or layout.heads * queries * shape.n > MAX_SCORES:
        raise UserError(
            f"the shape {shape} is past the limits: an operand or a mask may have {MAX_VALUES:,} values, "
            f"and heads x queries x n be {MAX_SCORES:,}. Pass a smaller one, or fewer --queries."
        )
    if queries > shape.n:
        raise UserError(f"the shape {shape} has fewer rows than {queries} queries. Pass a smaller --queries.")


def plan(layouts: Sequence[Layout], types: Sequence[str], names: Sequence[str], trials: int) -> list[Job]:
    """One job for each layout, input and type. A capture joins those of one head that it fits, and adds its mask."""
    for layout in layouts:
        _require_fit(layout)
    shapes = [layout.shape for layout in layouts if layout.heads == 1]
    if unknown := set(types) - inputs.TYPES.keys():
        raise UserError(f"unknown type {min(unknown)!r}. The types are: {', '.join(inputs.TYPES)}.")
    names = list(dict.fromkeys(names))
    captures = {name: _capture(name, shapes) for name in names if name not in inputs.DISTRIBUTIONS}
    if len({Path(name).name for name in names}) < len(names):
        raise UserError("two inputs have the same name, which is all that a result keeps of them. Rename one file.")

    jobs = []
    for layout, name, type in product(layouts, names, types):
        shape, queries = layout.shape, layout.queries or layout.shape.n
        problem = Problem(shape, queries, type, Path(name).name, layout.heads, layout.kv_heads, layout.causal)
        if name not in captures:
            jobs.append(Job(problem, trials))
        elif layout.heads == 1 and (capture := captures[name]).fits(shape):
            jobs += [
                Job(replace(problem, masked=masked), min(trials, len(capture.heads)), Path(name), capture.source)
                for masked in (layout.causal, layout.causal or capture.spans is not None)
            ]
    return list(dict.fromkeys(jobs))


def _capture(name: str, shapes: Sequence[Shape]) -> Capture:
    if not Path(name).is_file():
        known = ", ".join(inputs.DISTRIBUTIONS)
        raise UserError(f"unknown inputs {name!r}. Name one of {known}, or a file that `harness capture` wrote.")
    capture = Capture.load(Path(name))
    if not any(map(capture.fits, shapes)):
        n, d = capture.heads.shape[2:]
        raise UserError(f"{name} has {n} rows of {d} channels, and fits no shape of one head. Pass --shape {n},{d}.")
    return capture


def validate(settings: Sequence[Setting]) -> None:
    """Refuse options that `ggml_attn_params` does not have, or cannot hold."""
    for setting in settings:
        for name, value in setting.options.items():
            try:
                op.OPTIONS[name](value)
            except (KeyError, TypeError):
                raise UserError(
                    f"the setting {setting.name!r} cannot have {name} = {value}. ggml-attn.h lists the options."
                ) from None


def run(
    build: Build, jobs: Sequence[Job], config: Evaluation, path: Path, *, precheck: bool, earlier: Result | None = None
) -> Result:
    """Saves the result to `path` after each job. It keeps the problems of an `earlier` one, and skips them."""
    captures = {job.problem.inputs: job.source for job in jobs if job.capture}
    started = datetime.now(UTC).isoformat()
    result = Result(KIND, FORMAT, started, Conditions.of(build), precheck, config.threshold, captures)
    if earlier:
        if (earlier.conditions, earlier.precheck, earlier.threshold) != (result.conditions, precheck, config.threshold):
            raise UserError(f"{path} comes from another device, build, threshold or extent. Name a new file with -o.")
        result = replace(earlier, captures=captures | earlier.captures)
        jobs = [job for job in jobs if all(row.problem != job.problem for row in earlier.rows)]
    result.save(path)
    for number, job in enumerate(jobs, 1):
        note(f"[{number}/{len(jobs)}] {job.problem}")
        result.rows += _rows(build, job, config.setting)
        result.save(path)
    return result


def _rows(build: Build, job: Job, settings: list[Setting]) -> list[Row]:
    capture = str(job.capture) if job.capture else None
    request = Request(str(build.bin), arms.device(build), job.problem, capture, job.trials, settings)
    env = arms.patched(build).env(**workers.python_path(), **({} if build.cuda else _ONE_THREAD))
    completed = process.run(workers.command(Request.__module__), env=env, input=json.dumps(asdict(request)))
    if completed.returncode != 0:
        raise CheckFailed(f"{job.problem}: {process.describe_failure(completed)}")
    return _parse(completed.stdout) + (_torch_rows(build, request) if build.cuda else [])


def _torch_rows(build: Build, request: Request) -> list[Row]:
    """PyTorch brings its own CUDA libraries, so it has a process of its own."""
    if not importlib.util.find_spec("torch"):
        return []
    env = os.environ | build.card | workers.python_path()
    completed = process.run(workers.command(_TORCH_WORKER), env=env, input=json.dumps(asdict(request)))
    if completed.returncode != 0:
        return [Row(request.problem, TORCH, TORCH, declined=process.describe_failure(completed).splitlines()[-1])]
    return _parse(completed.stdout)


def _parse(output: str) -> list[Row]:
    return [structure(Row, json.loads(line)) for line in output.splitlines() if line.startswith("{")]


def failures(result: Result, config: Evaluation) -> Iterator[str]:
    """What makes a run fail. A setting that is merely inaccurate does not."""
    if not result.rows:
        yield "the result holds no trial"
    for problem, rows in result.rankings():
        passing = {row.version for row in rows if result.passes(row)}
        if EXACT not in passing:
            yield f"{problem}: flash attention differs from NumPy, so the other errors mean nothing"
        if not any(row.trials for row in rows if not row.is_exact):
            yield f"{problem}: no setting ran ({rows[-1].declined})"
        for row in rows:
            if any(trial.error is None for trial in row.trials):
                yield f"{row.name}: the output is not finite"
        for needed in config.must_pass:
            applies = (needed.shape, needed.inputs) == (problem.shape, problem.inputs) and not problem.masked
            if applies and problem.heads == 1 and needed.version not in passing:
                yield f"{problem}: no setting of {needed.version} reaches an accuracy of {result.threshold:g}"
