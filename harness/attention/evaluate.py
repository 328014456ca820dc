"""`harness eval`: which problems to run, running them, and whether the result is acceptable."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime
from itertools import product
from pathlib import Path

from harness import process
from harness.attention import inputs, op
from harness.attention.config import Evaluation, Setting
from harness.attention.inputs import Capture
from harness.attention.result import EXACT, FORMAT, KIND, Problem, Result, Row, Shape
from harness.attention.worker import Request
from harness.build.builds import Build
from harness.console import note
from harness.errors import CheckFailed, UserError
from harness.execute import arms, workers
from harness.execute.conditions import Conditions
from harness.records import structure

MAX_VALUES = 1 << 28
MAX_SCORES = 1 << 36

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


def plan(
    shapes: Sequence[Shape], types: Sequence[str], names: Sequence[str], trials: int, queries: int | None
) -> list[Job]:
    """One job for each shape, input and type. A capture joins the shapes that it fits."""
    for shape in shapes:
        for letter, size, reduced in (("n", shape.n, shape.n2), ("d", shape.d, shape.d2)):
            if reduced is not None and (reduced < 1 or size % reduced):
                raise UserError(f"in the shape {shape}, {letter}' = {reduced} does not divide {letter} = {size}.")
        if shape.n * shape.d > MAX_VALUES or (queries or shape.n) * shape.n > MAX_SCORES:
            raise UserError(
                f"the shape {shape} is past the limits: n x d may be {MAX_VALUES:,}, and queries x n {MAX_SCORES:,}. "
                "Pass a smaller one, or fewer --queries."
            )
        if queries and queries > shape.n:
            raise UserError(f"the shape {shape} has fewer rows than {queries} queries. Pass a smaller --queries.")
    if unknown := set(types) - inputs.TYPES.keys():
        raise UserError(f"unknown type {min(unknown)!r}. The types are: {', '.join(inputs.TYPES)}.")
    names = list(dict.fromkeys(names))
    captures = {name: _capture(name, shapes) for name in names if name not in inputs.DISTRIBUTIONS}
    if len({Path(name).name for name in names}) < len(names):
        raise UserError("two inputs have the same name, which is all that a result keeps of them. Rename one file.")

    jobs = []
    for shape, name, type in product(dict.fromkeys(shapes), names, dict.fromkeys(types)):
        problem = Problem(shape, queries or shape.n, type, Path(name).name)
        if name not in captures:
            jobs.append(Job(problem, trials))
        elif (capture := captures[name]).fits(shape):
            jobs.append(Job(problem, min(trials, len(capture.heads)), Path(name), capture.source))
    return jobs


def _capture(name: str, shapes: Sequence[Shape]) -> Capture:
    if not Path(name).is_file():
        known = ", ".join(inputs.DISTRIBUTIONS)
        raise UserError(f"unknown inputs {name!r}. Name one of {known}, or a file that `harness capture` wrote.")
    capture = Capture.load(Path(name))
    if not any(map(capture.fits, shapes)):
        n, d = capture.heads.shape[2:]
        raise UserError(f"{name} has {n} rows of {d} channels, and fits none of the shapes. Pass --shape {n},{d}.")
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
    return [structure(Row, json.loads(line)) for line in completed.stdout.splitlines() if line.startswith("{")]


def failures(result: Result, config: Evaluation) -> Iterator[str]:
    """What makes a run fail. A setting that is merely inaccurate does not."""
    if not result.rows:
        yield "the result holds no trial"
    for problem, rows in result.rankings():
        passing = {row.version for row in rows if result.passes(row)}
        if EXACT not in passing:
            yield f"{problem}: upstream's flash attention differs from NumPy, so the other errors mean nothing"
        if not any(row.trials for row in rows if row.version != EXACT):
            yield f"{problem}: no setting ran ({rows[-1].declined})"
        for row in rows:
            if any(trial.error is None for trial in row.trials):
                yield f"{row.name}: the output is not finite"
        for needed in config.must_pass:
            if (needed.shape, needed.inputs) == (problem.shape, problem.inputs) and needed.version not in passing:
                yield f"{problem}: no setting of {needed.version} reaches an accuracy of {result.threshold:g}"
