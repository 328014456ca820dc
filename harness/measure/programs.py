"""The command lines and the output of the programs that are timed and traced.

llama-bench has traps. It goes on with the CPU if CUDA fails to start, so its output's backend is checked. It warms up
with one token, so its first repetition holds the graph's capture and is dropped. Its stddev_ns can wrap around, so only
samples_ns is read. `test-backend-ops perf` keeps L2 hot and repeats only the last node, so op rows have a timer of
their own.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypeVar

from harness import process
from harness.build.native import DECODE_LOGITS
from harness.errors import CheckFailed
from harness.execute import server, trace, workers
from harness.execute.arms import Arm, device, offload_device
from harness.execute.trace import Launch
from harness.measure import serving
from harness.measure.graphs import OpCase
from harness.measure.suites import Context, Test
from harness.measure.timing import Mode, Request, Timing

T = TypeVar("T")

# Enough steps to run a graph directly, capture it and replay it.
WARM_UP_STEPS = 4
_DECLINED = "declined: "
_MARKER = "arange_f32"


@dataclass(frozen=True)
class Programs:
    """Runs the benchmark programs of one arm. A crash, a hang or output that makes no sense raises CheckFailed."""

    arm: Arm
    timeout: float

    def time_ops(self, cases: Sequence[OpCase], worker: str = "op_worker", mode: Mode = "time") -> list[Timing]:
        request = self._request(cases, mode)
        command = workers.command(f"harness.measure.{worker}")
        return self._run(command, lambda line: Timing(**line), len(cases), workers.python_path(), request)

    def trace_ops(self, cases: Sequence[OpCase]) -> list[list[Launch]]:
        request = self._request(cases, "trace")
        command = workers.command("harness.measure.op_worker")
        launches = trace.kernels(command, self.arm, env=workers.python_path(), input=request, timeout=self.timeout)
        cuts = [index for index, launch in enumerate(launches) if launch.name == _MARKER]
        if len(cuts) != len(cases):
            raise CheckFailed(f"the trace holds {len(cuts)} rows, not {len(cases)}")
        return [launches[start + 1 : end] for start, end in zip(cuts, [*cuts[1:], len(launches)], strict=True)]

    def time_model(self, model: Path, tests: Sequence[Test]) -> list[list[float]]:
        """Nanoseconds a token, in each repetition of each test. A stepped test comes alone."""
        repetitions = max(test.repetitions for test in tests)
        if tests[0].stepped:
            command = self._decode_logits(model, tests[0], WARM_UP_STEPS + tests[0].length)
            return self._run(command, _read_steps, 1, _variables(tests[0].context))
        prompts = [test.length for test in tests if test.prompt]
        generations = [test.length for test in tests if not test.prompt]
        command = self._llama_bench(model, prompts, generations, repetitions, tests[0].context)
        if all(test.is_long_prompt for test in tests):
            command.append("--no-warmup")  # It would read the whole prompt once more.
        found = dict(self._run(command, self._read_bench_line, len(tests), _variables(tests[0].context)))
        return [found[test.prompt, test.length] for test in tests]

    def time_server(self, model: Path, tests: Sequence[Test]) -> list[list[serving.Round]]:
        """The repetitions of each test, on one server. The tests have the same flags."""
        with server.running(serving.command(self.arm.build, model, tests[0]), self.arm.env(), self.timeout) as running:
            return [_rounds(running, test) for test in tests]

    def trace_model(
        self, model: Path, test: Test, steps: int = WARM_UP_STEPS, env: dict[str, str] | None = None
    ) -> list[Launch]:
        """The launches of a whole prompt, or of `steps` decode steps, or of the last step of a stepped test.

        A server's are those of its whole life.
        """
        if test.serving:
            return trace.record(lambda variables: self._serve(model, test, steps, variables), self.arm)
        if test.stepped:
            command = self._decode_logits(model, test, steps)
            launches = trace.kernels(command, self.arm, env=_variables(test.context), timeout=self.timeout)
            # The prompts that come first may launch kernels that the steps do not.
            return trace.last_steps(launches, 1)[0]
        prompts, generations = ([test.length], []) if test.prompt else ([], [steps])
        command = [*self._llama_bench(model, prompts, generations, 1, test.context), "--no-warmup"]
        return trace.kernels(command, self.arm, env=_variables(test.context) | (env or {}), timeout=self.timeout)

    def declined(self, model: Path) -> list[str]:
        """The kinds of node that the passes leave to upstream's kernels in a decode step, each with its reason."""
        command = [*self._llama_bench(model, [], [1], 1, None), "--no-warmup"]
        completed = process.run(command, env=self.arm.env(GGML_CUDA_LOG_DECLINED="1"), timeout=self.timeout)
        if completed.returncode != 0:
            raise CheckFailed(process.describe_failure(completed))
        return [line.removeprefix(_DECLINED) for line in completed.stderr.splitlines() if line.startswith(_DECLINED)]

    def _serve(self, model: Path, test: Test, tokens: int, env: dict[str, str]) -> None:
        with server.running(serving.command(self.arm.build, model, test), env, self.timeout) as running:
            _generate(running, test, tokens)

    def _request(self, cases: Sequence[OpCase], mode: Mode) -> str:
        return json.dumps(asdict(Request(str(self.arm.build.bin), device(self.arm.build), list(cases), mode)))

    def _llama_bench(
        self, model: Path, prompts: list[int], generations: list[int], repeats: int, context: Context | None
    ) -> list[str | Path]:
        return [
            self.arm.build.bin / "llama-bench",
            *("-m", model, "-dev", offload_device(self.arm.build), "-fa", "on", "-o", "jsonl"),
            *("-p", ",".join(map(str, prompts or [0])), "-n", ",".join(map(str, generations or [0]))),
            *("-r", str(repeats)),
            *(("-d", str(context.depth), "-ctk", context.cache, "-ctv", context.cache) if context else ()),
        ]

    def _read_bench_line(self, line: dict[str, Any]) -> tuple[tuple[bool, int], list[float]]:
        if self.arm.build.cuda and "CUDA" not in line["backends"].split(","):
            raise CheckFailed(f"llama-bench ran on {line['backends']}, not on CUDA. Run `harness doctor`.")
        tokens = line["n_prompt"] + line["n_gen"]
        return (line["n_prompt"] > 0, tokens), [ns / tokens for ns in line["samples_ns"][1:] or line["samples_ns"]]

    def _decode_logits(self, model: Path, test: Test, steps: int) -> list[str | Path]:
        at = test.context
        return [
            self.arm.build.bin / DECODE_LOGITS,
            *("--model", model, "--device", device(self.arm.build)),
            *("--seqs", str(test.sequences or 1), "--steps", str(steps), "--time"),
            *(("--draft", str(test.draft)) if test.draft else ()),
            *(("--depth", str(at.depth), "--prompt", str(at.prompt), "--cache", at.cache) if at else ()),
        ]

    def _run(
        self,
        command: process.Command,
        read: Callable[[dict[str, Any]], T],
        count: int,
        env: dict[str, str] | None = None,
        input: str | None = None,
    ) -> list[T]:
        completed = process.run(command, env=self.arm.env(**env or {}), input=input, timeout=self.timeout)
        if completed.returncode != 0:
            raise CheckFailed(process.describe_failure(completed))
        program = Path(command[0]).name
        try:
            results = [read(json.loads(line)) for line in completed.stdout.split("\n") if line.startswith("{")]
        except (ValueError, KeyError) as error:
            raise CheckFailed(f"cannot read the output of {program}: {error!r}") from None
        if len(results) != count:
            raise CheckFailed(f"{program} gave {len(results)} results, not {count}")
        return results


def _rounds(running: server.Server, test: Test) -> list[serving.Round]:
    """For streams, a short round captures the graphs and makes the server save earlier answers to its prompt cache."""
    assert test.serving
    lengths = [test.length] * test.repetitions if test.serving.flags is None else [WARM_UP_STEPS, test.length]
    return [_generate(running, test, tokens) for tokens in lengths][1:]


def _generate(running: server.Server, test: Test, tokens: int) -> serving.Round:
    assert test.serving and test.sequences
    return serving.generate(running, test.sequences, test.serving, tokens)


def _read_steps(line: dict[str, Any]) -> list[float]:
    if line["non_finite"]:
        raise CheckFailed(f"{DECODE_LOGITS} ended with {line['non_finite']} logits that are not finite")
    return [ns * line["steps"] / line["tokens"] for ns in line["step_ns"][WARM_UP_STEPS:]]


def _variables(context: Context | None) -> dict[str, str]:
    """Every arm gets these, and one without a patch ignores that patch's. It would refuse a flag."""
    variables: dict[str, str] = {}
    if context and context.attn_transform:
        variables |= {"LLAMA_ATTN_TRANSFORM": context.attn_transform, "LLAMA_ATTN_TRANSFORM_MIN": "1"}
    if context and context.attn_transform_prompt:
        variables |= {"LLAMA_ATTN_TRANSFORM_PROMPT": "on", "LLAMA_ATTN_TRANSFORM_MIN": "1"}
    if context and context.prompt and not context.unified:
        # The copies need a unified cache. Without its lists of rows, one sequence has the graph of a separate one.
        variables["LLAMA_KV_ROWS_DISABLE"] = "1"
    return variables
