"""Drives CMake and Ninja in one build folder, with progress, a log, and the first error quoted."""

import json
import math
import os
import re
import shlex
import shutil
import subprocess
import sysconfig
import time
from collections.abc import Sequence
from pathlib import Path

from rich.progress import BarColumn, MofNCompleteColumn, Progress

from harness import console, paths, process
from harness.build import conda
from harness.errors import UserError
from harness.source.checkout import Checkout

_STEP = re.compile(r"\[(\d+)/(\d+)\] ")
_ERROR = re.compile(r"\berror\b[^:/]*:|CMake Error|undefined reference|\bfatal\s*:|No space left")
_QUOTED_LINES = 8
_SECONDS_BETWEEN_NOTES = 15


def search_path() -> str:
    """PATH, led by the folder in which pip put CMake and Ninja, and followed by the cache's ccache."""
    ccache = [str(prefix / "bin")] if conda.is_complete(prefix := conda.location("ccache")) else []
    return os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath), *ccache])


def add_ccache() -> None:
    """Set ccache up if the machine has none. A build needs none, so a failure is only reported."""
    if not shutil.which("ccache", path=search_path()) and conda.can_give(prefix := conda.location("ccache")):
        try:
            conda.ensure(prefix, ["ccache"])
        except UserError as error:
            console.note(f"building without ccache: {error}")


def time_left(done: int, total: int, seconds: float) -> str:
    """An estimate from the pace so far, once there is one."""
    if seconds < _SECONDS_BETWEEN_NOTES or not 0 < done < total:
        return ""
    return f"about {math.ceil(seconds / done * (total - done) / 60)} min left"


def jobs() -> int:
    """How many compilers run at once. Ninja's default of two more than the cores can exhaust memory with nvcc."""
    chosen = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL", "")
    return int(chosen) if chosen.isdecimal() and int(chosen) > 0 else len(os.sched_getaffinity(0))


def first_error(lines: Sequence[str]) -> str:
    """The first compiler, linker or CMake error with the lines that explain it, or else the end of the log."""
    start = next((n for n, line in enumerate(lines) if _ERROR.search(line)), max(len(lines) - _QUOTED_LINES, 0))
    quoted: list[str] = []
    for line in lines[start : start + _QUOTED_LINES]:
        if quoted and (_STEP.match(line) or line.startswith("ninja: ")):
            break
        quoted.append(line.rstrip())
    return "\n".join(quoted).rstrip()


class BuildFolder:
    """The folder `name` beside a checkout."""

    def __init__(self, checkout: Checkout, name: str) -> None:
        self.checkout = checkout
        self.path = checkout.path.with_name(name)
        self.log = self.path / "build.log"
        self._log_mode = "w"
        self._env = {
            "CCACHE_DIR": str(paths.home() / "ccache"),
            **os.environ,
            "PATH": search_path(),
            # Paths below this one are hashed as relative, so the stock and the patched tree share compiled files.
            "CCACHE_BASEDIR": str(checkout.path.parent),
            # ccache would otherwise hash what nvcc preprocesses for one target, and miss an edit of another's code.
            # The namespace keeps out whatever was cached in that way.
            "CCACHE_DEPEND": "1",
            "CCACHE_NAMESPACE": "ggml-kernels",
            "NINJA_STATUS": "[%f/%t] ",
        }

    def configure(self, options: Sequence[str]) -> None:
        """Run CMake if the options, the tools, the CMake files or the set of files changed since it last ran.

        CMake's own check is off: it misses a new source file, which upstream finds by a glob, and fires at each commit.
        """
        setup = {
            "options": list(options),
            "folder": str(self.path),
            "tools": [shutil.which(tool, path=search_path()) for tool in ("cmake", "ninja", "ccache")],
            "compilers": [os.environ.get(name) for name in ("CC", "CXX")],
        }
        files = self.checkout.git("ls-files") + self.checkout.git(
            "ls-files", "-s", "*CMakeLists.txt", "*.cmake", "*.in"
        )
        stamps = {self.path / "setup.stamp": json.dumps(setup), self.path / "files.stamp": files}
        same_setup, same_files = (
            path.is_file() and path.read_bytes() == text.encode() for path, text in stamps.items()
        )
        if same_setup and same_files:
            return
        console.note(f"configuring {self.path}")
        for path in stamps:
            path.unlink(missing_ok=True)
        fresh = [] if same_setup else ["--fresh"]
        command = ["cmake", *fresh, "-S", str(self.checkout.path), "-B", str(self.path), "-G", "Ninja"]
        self.run([*command, "-DCMAKE_SUPPRESS_REGENERATION=ON", *options])
        for path, text in stamps.items():
            paths.write_if_changed(path, text.encode())

    def compile_commands(self) -> list[dict[str, str]]:
        """The `file`, `command` and `output` of each compile."""
        return list(json.loads((self.path / "compile_commands.json").read_text(encoding="utf-8")))

    def targets(self) -> list[str]:
        """The name of everything that Ninja can make here."""
        listing = process.output(["ninja", "-t", "targets", "all"], "run Ninja", env=self._env, cwd=self.path)
        return [line.rpartition(": ")[0] for line in listing.splitlines()]

    def inputs(self, name: str) -> set[Path]:
        """Every file that the compiler read for the source file `name`, when it last compiled it."""
        objects = [entry["output"] for entry in self.compile_commands() if Path(entry["file"]).name == name]
        command = ["ninja", "-t", "deps", *(os.path.relpath(self.path / output, self.path) for output in objects)]
        listing = process.output(command, "run Ninja", env=self._env, cwd=self.path) if objects else ""
        return {(self.path / line.strip()).resolve() for line in listing.splitlines() if line.startswith(" ")}

    def command(self, target: str) -> str:
        """The shell command that makes a target from its inputs."""
        command = ["ninja", "-t", "commands", "-s", target]
        return process.output(command, "run Ninja", env=self._env, cwd=self.path).strip()

    def build(self, targets: Sequence[str]) -> None:
        """Bring the targets up to date."""
        self.run(["ninja", f"-j{jobs()}", *targets])

    def prefer(self, programs: Path) -> None:
        """Have the steps that follow look in this folder first."""
        self._env["PATH"] = os.pathsep.join([str(programs), self._env["PATH"]])

    def run(self, command: process.Command) -> None:
        """Run one step of the build in this folder, and log its output."""
        self.path.mkdir(exist_ok=True)
        label = f"building {self.path.parent.name}/{self.path.name}"
        lines = []
        start = next_note = time.monotonic()
        columns = ("{task.description}", BarColumn(), MofNCompleteColumn(), "{task.fields[left]}")
        with (
            self.log.open(self._log_mode, encoding="utf-8", buffering=1) as log,
            Progress(*columns, console=console.stderr, transient=True, disable=not console.stderr.is_terminal) as bar,
            process.spawn(command, env=self._env, cwd=self.path, stderr=subprocess.STDOUT) as child,
        ):
            self._log_mode = "a"
            log.write(f"$ {shlex.join(map(str, command))}\n")
            task = bar.add_task(label, total=None, left="")
            for line in child.stdout or ():
                log.write(line)
                lines.append(line)
                if step := _STEP.match(line):
                    left = time_left(int(step[1]), int(step[2]), time.monotonic() - start)
                    bar.update(task, completed=int(step[1]), total=int(step[2]), left=left)
                    if bar.disable and time.monotonic() >= next_note:
                        console.note(f"{label}: {line.rstrip()}{f' ({left})' if left else ''}")
                        next_note = time.monotonic() + _SECONDS_BETWEEN_NOTES
            status = child.wait()
        if status != 0:
            raise UserError(f"the build failed:\n{first_error(lines)}\nThe whole log is {self.log}")
