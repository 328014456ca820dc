"""What a process launched on the GPU, as harness/native/trace.cpp records it."""

import re
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path

from harness import process
from harness.build.native import TRACE_LIBRARY
from harness.errors import CheckFailed, UserError
from harness.execute.arms import Arm

_DOWNLOAD = "[download]"


@dataclass(frozen=True)
class Launch:
    """A kernel, or a transfer with a name in brackets. Times are in nanoseconds."""

    signature: str
    start: int
    end: int
    grid: tuple[int, int, int]
    block: int
    bytes: int

    @property
    def name(self) -> str:
        """The function's own name, with no namespace or template arguments."""
        return self.instance.partition("<")[0].rpartition("::")[2]

    @property
    def instance(self) -> str:
        """The function with its template arguments."""
        return _instance(self.signature)

    @property
    def duration(self) -> int:
        return self.end - self.start

    @property
    def is_kernel(self) -> bool:
        return not self.signature.startswith("[")


@cache
def _instance(signature: str) -> str:
    # Casts such as `(ggml_type)42` go first, so that the next parenthesis opens the parameters.
    plain = re.sub(r"\(anonymous namespace\)::|\([\w: ]+\)(?=-?\d)", "", signature.removeprefix("void "))
    depth = 0
    for index, character in enumerate(plain):
        depth += (character == "<") - (character == ">")
        if character == "(" and depth == 0:
            return plain[:index]
    return plain


def kernels(
    cmd: process.Command,
    arm: Arm,
    *,
    env: dict[str, str] | None = None,
    input: str | None = None,
    timeout: float | None = None,
) -> list[Launch]:
    """Run `cmd` in an arm under CUPTI, and return its launches in the order in which they started."""

    def run(variables: dict[str, str]) -> None:
        completed = process.run(cmd, env=variables, input=input, timeout=timeout)
        if completed.returncode != 0:
            raise CheckFailed(process.describe_failure(completed))

    return record(run, arm, env)


def record(run: Callable[[dict[str, str]], object], arm: Arm, env: dict[str, str] | None = None) -> list[Launch]:
    """The launches of the process that `run` starts, with the environment that it is given, and sees to its end."""
    library = arm.build.bin / TRACE_LIBRARY
    if not library.is_file():
        raise UserError(f"{library} is missing, so no kernel can be traced. `harness build` makes it.")
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch) / "trace.tsv"
        run(arm.env(**env or {}, CUDA_INJECTION64_PATH=str(library), GGML_KERNELS_TRACE=str(path)))
        if not path.exists():
            raise CheckFailed(f"CUDA did not load {library}. `harness doctor` shows whether CUPTI is installed.")
        return parse(path.read_text(encoding="utf-8"))


def parse(text: str) -> list[Launch]:
    lines = text.splitlines()
    if lines[-1:] != ["end\t0"]:
        raise CheckFailed("the trace is cut short, or CUPTI lost records")
    launches = []
    for line in lines[:-1]:
        *numbers, signature = line.split("\t")
        start, end, x, y, z, block, nbytes = map(int, numbers)
        launches.append(Launch(signature, start, end, (x, y, z), block, nbytes))
    return sorted(launches, key=lambda launch: launch.start)


def last_steps(launches: list[Launch], count: int) -> list[list[Launch]]:
    """The last `count` decode steps of a trace. A step ends with the download of its logits."""
    downloads = [index for index, launch in enumerate(launches) if launch.signature == _DOWNLOAD]
    ends = [index + 1 for index in downloads if launches[index].bytes == launches[downloads[-1]].bytes]
    steps = [launches[start:end] for start, end in pairwise(ends)]
    steps = [step for step in steps if any(launch.is_kernel for launch in step)]
    if len(steps) < count:
        raise CheckFailed(f"the trace holds {len(steps)} whole decode steps, and {count} are needed")
    return steps[-count:]


def ran(kernel: str, launched: Iterable[str]) -> bool:
    """A kernel's name also stands for its variants: `fattn_split` for `fattn_split_long`."""
    return any(f"{name}_".startswith(f"{kernel}_") for name in launched)
