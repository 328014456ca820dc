"""The patched build on the CPU, in the emulator and on a GPU, and a llama.cpp context in it."""

import json
import subprocess
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pytest

from harness import process
from harness.build import builds, native
from harness.check.pool import FEW_THREADS
from harness.execute import arms
from harness.models import synth
from harness.source import series

from ..emulated import library

MODEL = "tiny-tied"
TAIL = [*library.PLAN, library.CUDA / "rows/sample-tail.cu"]
# With 32 lanes TOP_K is the patch's kernel, which gives the best first. With 64 it is the CPU's, which does not.
EMULATORS = {"emulated-32": (32, TAIL + library.ROWS), "emulated-64": (64, TAIL)}


@dataclass(frozen=True)
class Target:
    """Where the graphs run. An emulated one logs its launches."""

    build: builds.Build
    emulator: Path | None
    log: Path

    def env(self, *legacy):
        """The environment in which these patches are off."""
        arm = arms.legacy(self.build, series.load(), *legacy) if legacy else arms.patched(self.build)
        emulation = {"LD_PRELOAD": str(self.emulator), "EMULATED_LAUNCHES": str(self.log)} if self.emulator else {}
        return arm.env(**FEW_THREADS | {"OMP_THREAD_LIMIT": "1"}, **emulation)

    def launches(self):
        """For each graph that ran since the last call, what followed its last matrix product."""
        lines = self.log.read_text().splitlines()
        self.log.unlink()
        return [line.rpartition("MUL_MAT")[2].split() for line in lines]


@pytest.fixture(scope="session")
def emulators(cpu_build, tmp_path_factory):
    return cache(lambda name: library.build(cpu_build, tmp_path_factory.mktemp(name), *EMULATORS[name]))


@pytest.fixture(params=["cpu", *EMULATORS, pytest.param("gpu", marks=pytest.mark.gpu)])
def target(request, cpu_build, emulators, tmp_path):
    build = _gpu_build() if request.param == "gpu" else cpu_build
    return Target(build, emulators(request.param) if request.param in EMULATORS else None, tmp_path / "launches")


@cache
def _gpu_build():
    return builds.ensure(server=True)


@pytest.fixture(scope="session")
def driver(cpu_build, tmp_path_factory):
    """Needs only llama.h, so it runs against the libraries of either build."""
    tree, program = cpu_build.bin.parents[1] / "llama.cpp", tmp_path_factory.mktemp("sampling") / "driver"
    includes = [f"-I{tree / 'include'}", f"-I{tree / 'ggml' / 'include'}"]
    libraries = [f"-L{cpu_build.bin}", "-lllama", "-lggml", "-lggml-base"]
    source = Path(__file__).with_name("driver.cpp")
    command = [native.compiler(), "-std=c++17", "-w", "-o", program, source, *includes, *libraries]
    process.output(command, "compile the driver")
    return program


@dataclass
class Context:
    """The commands of driver.cpp. A chain is a dict of stages, in order, each with a number or a list of them."""

    child: subprocess.Popen

    def ask(self, *words):
        print(*words, file=self.child.stdin, flush=True)
        answer = self.child.stdout.readline()
        assert answer.endswith("\n"), self.child.stderr.read()
        return json.loads(answer)

    def chain(self, seq, stages, place="backend"):
        words = []
        for name, value in (stages or {}).items():
            numbers = value if isinstance(value, list) else [value]
            words += [name, len(numbers), *numbers]
        self.ask("chain", seq, place if stages else "none", *words)

    def decode(self, tokens):
        """The rows of a batch of (sequence, token, whether it is an output)."""
        return self.ask("decode", *(int(word) for token in tokens for word in token))

    def generate(self, seqs, steps):
        """For each step, the rows of the sequences. Each starts with a token of its own."""
        tokens, history = [300 + seq for seq in seqs], []
        for _ in range(steps):
            history.append(self.decode((seq, token, True) for seq, token in zip(seqs, tokens, strict=True)))
            tokens = [max(row["token"], 0) for row in history[-1]]
        return history


@pytest.fixture
def context(target, driver):
    """Opens a context whose first sequences have these chains."""
    with ExitStack() as cleanup:

        def open_context(chains, place="backend", *, outputs=1, ubatch=64, legacy=(), env=None):
            command = [driver, synth.ensure(MODEL), arms.device(target.build), len(chains), outputs, ubatch]
            variables = target.env(*legacy) | {"BACKENDS": str(target.build.bin)} | (env or {})
            opened = Context(cleanup.enter_context(process.spawn(command, env=variables, stdin=subprocess.PIPE)))
            for seq, stages in enumerate(chains):
                opened.chain(seq, stages, place)
            return opened

        yield open_context
