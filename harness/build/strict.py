"""Compiles the CUDA files that the series adds or touches, with warnings as errors, and none of the others."""

import json
import re
import shlex
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import paths, process
from harness.build import builds, cmake, native, toolkit
from harness.console import note
from harness.errors import CheckFailed
from harness.source import commits, series, tree

# What upstream's GGML_FATAL_WARNINGS adds.
_FATAL_WARNINGS = ("-Werror", "all-warnings", "-Xcompiler=-Werror")


def affected_sources(changed: set[Path]) -> list[Path]:
    """The changed .cu files, and the namesake of each changed header where it has one."""
    sources = {file.with_suffix(".cu") for file in changed if file.suffix in (".cu", ".cuh")}
    return sorted(file for file in sources if file.exists())


def compile_one(source: Path, command: str, arch: str) -> None:
    """Run the build's `command` for `source`, but for `arch` and with warnings as errors."""
    words = [
        re.sub(r"(compute|sm)_\d+[af]?", rf"\1_{arch}", word) if word.startswith("--generate-code") else word
        for word in shlex.split(command)
    ]
    note(f"compiling {source.name} for sm_{arch}")
    with tempfile.TemporaryDirectory(prefix="ggml-kernels-") as scratch:
        words[words.index("-o") + 1] = "object.o"
        compiled = process.run([*words, *_FATAL_WARNINGS], cwd=Path(scratch))
    if compiled.returncode != 0:
        raise CheckFailed(f"{source.name} fails for sm_{arch}:\n{cmake.first_error(compiled.stderr.splitlines())}")


def compile_all(archs: list[str]) -> list[Path]:
    """Compile each affected file with the build's own flags, for each architecture, and return the files."""
    with paths.cache_lock():
        checkout, cuda = tree.apply(series.load()), toolkit.ensure()
        for arch in archs:
            cuda.require_arch(arch)
        folder = builds.configured(checkout, cuda, archs[-1])
        known = json.loads((folder.path / "compile_commands.json").read_text(encoding="utf-8"))
        commands = {Path(entry["file"]): entry["command"] for entry in known}
        changed = commits.changed_files(checkout, checkout.pin, checkout.head)
        sources = affected_sources({checkout.path / name for name in changed})
        if not sources:
            raise CheckFailed("the series touches no CUDA file, so nothing was compiled.")
        if unbuilt := [source for source in sources if source not in commands]:
            raise CheckFailed(f"{unbuilt[0]} is not in a folder from which the CUDA backend takes its sources.")
        native.build_tracer(folder, cuda)
        pool = ThreadPoolExecutor(cmake.jobs())
        try:
            for job in [pool.submit(compile_one, file, commands[file], arch) for file in sources for arch in archs]:
                job.result()
        finally:
            pool.shutdown(cancel_futures=True)
    return sources
