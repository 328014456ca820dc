"""The A/B: check the arms, prove which kernels each runs, then time them in alternating order."""

import hashlib
import statistics
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path

from harness.check import runner
from harness.console import note
from harness.errors import CheckFailed
from harness.execute.arms import LEGACY, PATCHED, Arm
from harness.execute.conditions import Conditions
from harness.measure import limits, monitor, proof, serving, stats
from harness.measure.budget import Budget
from harness.measure.model_source import ModelFile, ModelSource
from harness.measure.plan import Job, Lineup
from harness.measure.programs import Programs
from harness.measure.result import FORMAT, STOCK, ArmRecord, Check, Model, Result, Row, Run, Sample
from harness.measure.stats import Speedup
from harness.measure.suites import ModelRow, OpRow
from harness.source.series import Series

MAX_SAMPLES = 15
"""A doubtful row is sampled again until it has so many in each arm."""

_MAX_TRACES_AT_ONCE = 10
# The GPU memory that a traced process may need besides its model.
_TRACE_BYTES = 6 << 30
# More than the KV cache of a 13B model takes for a token, even if its query heads share no KV head.
_CACHE_BYTES_A_TOKEN = 1 << 20


def new_result(lineup: Lineup, series: Series, only: Sequence[str], flags: list[str]) -> Result:
    """A result with this run's conditions, and no rows yet."""
    off = lineup.legacy.patches_off(series) & {patch.name for patch in series.patches if patch.toggle or patch.kernels}
    named = ",".join(patch.name for patch in series.patches if patch.name in only) or None
    return Result(
        FORMAT,
        Conditions.of(lineup.patched.build, named),
        flipped={patch.name: list(patch.kernels) for patch in series.patches if patch.name in off},
        steps=[arm.name for arm in lineup.steps],
        arms={arm.name: ArmRecord(arm.toggles, arm.build.info) for arm in lineup.all},
        runs=[Run(datetime.now(UTC).isoformat(), monitor.snapshot(), flags=flags)],
    )


def samples_wanted(speedup: Speedup | None, taken: int, most: int) -> int:
    """A doubtful row gets two more rounds, in which each arm runs first once."""
    return max(taken, min(taken + 2, most)) if speedup and speedup.is_doubtful else taken


class Experiment:
    """Adds to `result` whatever the jobs ask for and it lacks, and saves it to `path` after every step."""

    def __init__(self, result: Result, path: Path, lineup: Lineup, series: Series, timeout: float) -> None:
        self._result = result
        self._path = path
        self._lineup = lineup
        self._series = series
        self._timeout = timeout
        self._run = result.runs[-1]
        self._models: dict[ModelSource, ModelFile] = {}
        self._records: dict[str, Row] = {}

    def run(self, jobs: list[Job], *, check: bool, max_samples: int) -> None:
        self._result.save(self._path)
        with self._phase("checks and models"):
            self._prepare(jobs, check)
        if not all(outcome.passed for outcome in self._result.checks):
            return
        for job in jobs:
            self._records |= {row.name: self._record(job, row) for row in job.rows}
        if self._lineup.patched.build.cuda:
            with self._phase("traces"):
                self._prove(jobs)
        with self._phase("limits"):
            self._measure_limits(jobs)
        for job in jobs:
            with self._phase(f"{job.suite}: {job.name}"):
                self._sample(job, self._lineup.all, dict.fromkeys((row.name for row in job.rows), job.samples))
        while self._lineup.patched.build.cuda and (wanted := self._doubtful(max_samples)):
            with self._phase("doubtful rows"):
                for job in jobs:
                    self._sample(job.keeping(set(wanted)), [self._lineup.legacy, self._lineup.patched], wanted)

    @contextmanager
    def _phase(self, name: str) -> Iterator[None]:
        note(f"{name} ...")
        start = time.monotonic()
        yield
        elapsed = time.monotonic() - start
        self._run.phase_seconds[name] = round(self._run.phase_seconds.get(name, 0) + elapsed, 1)
        self._result.save(self._path)
        note(f"{name}: {elapsed:.1f} s")

    def _prepare(self, jobs: list[Job], check: bool) -> None:
        sources = list(dict.fromkeys(row.model for job in jobs for row in job.tests))
        with _threads(max(1, len(sources))) as pool:
            files = pool.map(ModelSource.fetch, sources)
            if check and not self._result.checks:
                # Several patches get the checks of the whole series.
                named = self._result.conditions.only
                only = None if named and "," in named else named
                outcomes = runner.run(self._lineup.patched.build, self._series, only=only, level="quick")
                self._result.checks = list(map(Check.of, outcomes))
            self._models = dict(zip(sources, files, strict=True))

    def _record(self, job: Job, row: OpRow | ModelRow) -> Row:
        if isinstance(row, OpRow):
            record = Row(row.name, job.suite, _digest(asdict(row.case, dict_factory=_what_runs)), job.samples)
        else:
            file = self._models[row.model]
            served = [row.test.serving] if row.test.serving else []
            copied = [row.test.context.prompt] if row.test.context and row.test.context.prompt else []
            definition = _digest([file.path.name, file.path.stat().st_size, row.test.name, *served, *copied])
            model = Model(
                row.model.name, row.test.name, file.random_weights, file.arch, sorted(file.types), file.sha256
            )
            # The weights are what limits one sequence with an empty cache, and no other test.
            nbytes = (
                None
                if row.test.prompt or row.test.sequences or row.test.draft or row.test.context
                else file.bytes_a_token
            )
            record = Row(row.name, job.suite, definition, job.samples, model, nbytes)
        record.samples = {arm.name: [] for arm in self._lineup.of(row)}
        record = self._result.include(record)
        record.error = None
        return record

    def _prove(self, jobs: list[Job]) -> None:
        """Trace every row in every arm but the stock one, which holds none of our kernels."""
        tasks: list[tuple[Job, Arm]] = []
        for arm in (arm for arm in self._lineup.all if arm.name != STOCK):
            for job in jobs:
                names = [row.name for row in job.rows if self._lacks_proof(row, arm)]
                groups = [{name} for name in names] if job.tests else [set(names)]
                tasks += [(job.keeping(group), arm) for group in groups if group]
        memory = Budget(0 if self._run.gpu.exclusive else self._run.gpu.free_memory or 0)
        with _threads(_MAX_TRACES_AT_ONCE) as pool:
            started = []
            for job, arm in sorted(tasks, key=lambda task: -self._trace_bytes(task[0])):
                give_back = memory.take(self._trace_bytes(job))
                started.append(pool.submit(self._trace, job, arm))
                started[-1].add_done_callback(give_back)
            for trace in started:
                trace.result()

    def _lacks_proof(self, row: OpRow | ModelRow, arm: Arm) -> bool:
        return arm in self._lineup.of(row) and self._records[row.name].unproven.get(arm.name) != []

    def _trace_bytes(self, job: Job) -> int:
        models = sum(self._models[row.model].nbytes for row in job.tests)
        depth = sum(row.test.context.depth for row in job.tests if row.test.context)
        if any(row.test.serving and row.test.serving.flags == "" for row in job.tests):
            return self._run.gpu.free_memory or 0  # Such a server fits its context to all that is free.
        return _TRACE_BYTES + models + depth * _CACHE_BYTES_A_TOKEN

    def _trace(self, job: Job, arm: Arm) -> None:
        programs = Programs(arm, self._timeout)
        try:
            if job.ops:
                traces = programs.trace_ops([row.case for row in job.ops])
            else:
                traces = [programs.trace_model(self._models[row.model].path, row.test) for row in job.tests]
        except CheckFailed as error:
            note(f"the trace of {job.name} failed in the {arm.name} arm: {error}")
            for row in job.rows:
                self._records[row.name].unproven[arm.name] = [f"the trace failed in the {arm.name} arm: {error}"]
            return
        for row, launches in zip(job.rows, traces, strict=True):
            record = self._records[row.name]
            record.kernels[arm.name] = launched = proof.count_kernels(launches)
            record.unproven[arm.name] = proof.violations(row.expectation, arm, self._series, launched)
            for violation in record.unproven[arm.name]:
                note(f"{row.name}: {violation}")

    def _measure_limits(self, jobs: list[Job]) -> None:
        programs = Programs(self._lineup.legacy, self._timeout)
        try:
            self._run.copy_bandwidth, self._run.launch_ns = limits.measure(programs)
        except CheckFailed as error:
            self._run.limits_error = str(error)
        cases = [row.case for job in jobs for row in job.ops if self._records[row.name].torch_ns is None]
        for name, ns in limits.pytorch(programs, cases).items():
            self._records[name].torch_ns = ns

    def _doubtful(self, max_samples: int) -> dict[str, int]:
        """How many samples each of this run's rows should have, if that is more than it has."""
        rows = self._result.rows
        wanted = {}
        for row, speedup in zip(rows, stats.speedups([(r.times(LEGACY), r.times(PATCHED)) for r in rows]), strict=True):
            taken = len(row.times(PATCHED))
            if (
                row.name in self._records
                and not row.error
                and (more := samples_wanted(speedup, taken, max_samples)) > taken
            ):
                wanted[row.name] = more
        return wanted

    def _sample(self, job: Job, arms: list[Arm], wanted: dict[str, int]) -> None:
        """Every other round runs the arms backwards, so that a drift favours none. A failure ends the job."""
        rounds = max((wanted[row.name] for row in job.rows), default=0)
        for turn in range(rounds):
            for arm in arms[:: -1 if turn % 2 else 1]:
                rows = (row for row in job.rows if arm in self._lineup.of(row) and turn < wanted[row.name])
                due = job.keeping({r.name for r in rows if len(self._records[r.name].samples[arm.name]) <= turn})
                if not due.rows:
                    continue
                try:
                    self._take(due, arm)
                except CheckFailed as error:
                    note(f"  the {arm.name} arm failed: {error}")
                    for row in job.rows:
                        self._records[row.name].error = f"the {arm.name} arm failed: {error}"
                    return
                self._result.save(self._path)
                note(f"  sample {turn + 1}/{rounds}, {arm.name}{self._progress(due, arm)}")

    def _take(self, job: Job, arm: Arm) -> None:
        programs = Programs(arm, self._timeout)
        served: list[list[serving.Round]] = []
        with monitor.watch() if arm.build.cuda and job.tests else nullcontext(monitor.Peaks()) as peaks:
            if job.tests and job.tests[0].test.serving:
                served = programs.time_server(self._models[job.tests[0].model].path, [row.test for row in job.tests])
                times = [[each.ns for each in rounds] for rounds in served]
            elif job.tests:
                times = programs.time_model(self._models[job.tests[0].model].path, [row.test for row in job.tests])
            else:
                timings = programs.time_ops([row.case for row in job.ops])
                times = [timing.ns for timing in timings]
                for timing in timings:
                    self._records[timing.name].bytes = timing.bytes
        for index, (row, ns) in enumerate(zip(job.rows, times, strict=True)):
            waits = serving.latencies(served[index]) if served else ()
            sample = Sample(len(self._result.runs) - 1, [round(t, 1) for t in ns], peaks.memory, peaks.sm_clock, *waits)
            self._records[row.name].samples[arm.name].append(sample)

    def _progress(self, job: Job, arm: Arm) -> str:
        latest = ((row.test.name, self._records[row.name].samples[arm.name][-1]) for row in job.tests)
        return "".join(f", {test} {1e9 / statistics.median(sample.ns):.1f} t/s" for test, sample in latest)


@contextmanager
def _threads(count: int) -> Iterator[ThreadPoolExecutor]:
    """A pool that starts nothing more once its block is left, as by Ctrl-C."""
    pool = ThreadPoolExecutor(count)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def _what_runs(items: list[tuple[str, object]]) -> dict[str, object]:
    """A row's definition, without `read`, which only counts bytes, and without `values` that it does not have."""
    return {key: value for key, value in items if key != "read" and (key, value) != ("values", [])}


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]
