"""Compiles the files that the series adds or touches, with warnings as errors, and none of the others."""

import re
import shlex
import tempfile
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import paths, process
from harness.build import builds, cmake, native, toolkit
from harness.console import note
from harness.errors import CheckFailed
from harness.source import commits, series, tree
from harness.source.checkout import Checkout

# What upstream's GGML_FATAL_WARNINGS adds.
_FATAL_WARNINGS = ("-Werror", "all-warnings", "-Xcompiler=-Werror")
_SOURCES = (".c", ".cpp", ".cu")


def affected_sources(changed: set[Path], built: Collection[Path]) -> list[Path]:
    """The changed sources, and for each other changed file one of the `built` sources that includes it, if any does."""
    sources = {file for file in changed if file.suffix in _SOURCES and file.exists()}
    texts = {file: file.read_bytes() for file in built if file.exists()}
    for header in sorted(changed - sources):
        include = re.compile(rb'#include "(\S*/)?%s"' % re.escape(header.name.encode()))
        if users := [file for file, text in texts.items() if include.search(text)]:
            sources.add(min(users, key=lambda file: (file.stem != header.stem, file not in sources, file)))
    return sorted(sources)


def _compile(source: Path, words: list[str], where: str) -> None:
    note(f"compiling {source.name} for {where}")
    with tempfile.TemporaryDirectory(prefix="ggml-kernels-") as scratch:
        words[words.index("-o") + 1] = "object.o"
        compiled = process.run(words, cwd=Path(scratch))
    if compiled.returncode != 0:
        raise CheckFailed(f"{source.name} fails for {where}:\n{cmake.first_error(compiled.stderr.splitlines())}")


def compile_one(source: Path, command: str, archs: list[str]) -> None:
    """Run the build's `command` for `source`, but for `archs` and with warnings as errors."""
    words = [word for word in shlex.split(command) if not word.startswith("--generate-code")]
    words += [f"--generate-code=arch=compute_{arch},code=sm_{arch}" for arch in archs]
    _compile(source, [*words, *_FATAL_WARNINGS], ", ".join(f"sm_{arch}" for arch in archs))


def check_syntax(source: Path, command: str) -> None:
    """Run the build's `command` for a host file, with warnings as errors and no code made."""
    _compile(source, [*shlex.split(command), "-fsyntax-only", "-Werror"], "the host")


def compile_changed(checkout: Checkout, folder: cmake.BuildFolder, archs: list[str]) -> list[Path]:
    """Compile each affected file with the folder's own flags, CUDA for each architecture, and return the files."""
    commands = {Path(entry["file"]): entry["command"] for entry in folder.compile_commands()}
    changed = commits.changed_files(checkout, checkout.pin, checkout.head)
    sources = affected_sources({checkout.path / name for name in changed}, commands)
    upstreams = {checkout.path / name for name in commits.files_in(checkout, checkout.pin)}
    for unbuilt in [source for source in sources if source not in commands]:
        if unbuilt not in upstreams:
            raise CheckFailed(f"{unbuilt} is no part of the build. Move it, or hook it into a CMakeLists.txt.")
        note(f"not compiling {unbuilt.name}, which belongs to a part of upstream that this build leaves out")
        sources.remove(unbuilt)
    if not sources:
        raise CheckFailed("the patches touch no C, C++ or CUDA file of the build, so nothing was compiled.")
    if generated := [name for name in folder.targets() if name.endswith(".h")]:
        folder.build(generated)
    pool = ThreadPoolExecutor(cmake.jobs())
    try:
        host = [pool.submit(check_syntax, file, commands[file]) for file in sources if file.suffix != ".cu"]
        cuda = [file for file in sources if file.suffix == ".cu"]
        for job in host + [pool.submit(compile_one, file, commands[file], archs) for file in cuda]:
            job.result()
    finally:
        pool.shutdown(cancel_futures=True)
    return sources


def _configured(checkout: Checkout, archs: list[str]) -> cmake.BuildFolder:
    return builds.configured(checkout, toolkit.ensure(archs), archs[-1])


def compile_head(checkout: Checkout, archs: list[str]) -> list[Path]:
    """Compile what the checkout's commits change in the pin."""
    return compile_changed(checkout, _configured(checkout, archs), archs)


def compile_all(archs: list[str], only: str | None = None) -> list[Path]:
    """Compile the series, or the patch `only` with its dependencies. Either way the whole series ends up applied."""
    patches = series.load()
    with paths.cache_lock():
        checkout = tree.apply(patches, only=only)
        try:
            folder = _configured(checkout, archs)
            native.build_tracer(folder, toolkit.ensure(archs))
            return compile_changed(checkout, folder, archs)
        finally:
            if only:
                tree.apply(patches)
