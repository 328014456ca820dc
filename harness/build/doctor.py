"""What this machine has, what it lacks, and the command that mends it."""

import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from packaging.version import Version

from harness import paths, process
from harness.build import builds, cmake, conda, cuda_releases, extras, gpu, native, toolkit, toolkit_setup
from harness.errors import UserError
from harness.source.checkout import OLDEST_GIT


@dataclass(frozen=True)
class Finding:
    """A "warning" limits what the harness can do. With anything "missing" it cannot work."""

    subject: str
    status: Literal["ok", "warning", "missing"]
    detail: str
    remedy: str = ""


def examine() -> list[Finding]:
    """Look at the machine, and change nothing. A bundle needs no build tools."""
    try:
        cards = gpu.visible()
    except UserError as error:
        return [Finding("GPU", "missing", str(error)), *([] if paths.bundle_root() else _programs()), _disk()]
    if paths.bundle_root():
        return [*_gpus(cards), _bundle(), _disk()]
    return [*_gpus(cards), *_cuda(cards), *_programs(), *_extras(), _disk()]


def _gpus(cards: list[gpu.Gpu]) -> Iterator[Finding]:
    if not cards:
        remedy = "Install NVIDIA's driver, or pack for another machine: harness bundle --arch SM"
        yield Finding("GPU", "warning", "no NVIDIA GPU or driver, so no CUDA patch can run here", remedy)
    for card in cards:
        memory = f"{card.memory / 2**30:.0f} GiB, " if card.memory else ""
        yield Finding("GPU", "ok", f"{card.name}, sm_{card.arch}, {memory}driver {card.driver}")


def _bundle() -> Finding:
    try:
        build = builds.ensure()
    except UserError as error:
        return Finding("bundle", "missing", "its build cannot run here", str(error))
    return Finding("bundle", "ok", f"arch {build.info['arch']}, tree {build.info['tree'][:12]}")


def _cuda(cards: list[gpu.Gpu]) -> Iterator[Finding]:
    archs = sorted({card.arch for card in cards})
    driver = cards[0].driver if cards else None
    for each in toolkit.every():
        if not (objection := each.objection(archs, driver)):
            yield Finding("toolkit", "ok", f"CUDA {each.version()}, CCCL {each.cccl_version()}, in {each.root}")
            return
        yield Finding("toolkit", "warning", f"{each.root} is passed over: {objection}")
    try:
        version = cuda_releases.choose(archs, driver).version
        toolkit_setup.require_client(root := toolkit.managed(version).root, version)
        if toolkit_setup.is_there(root, version):
            raise UserError(f"Mend what stops {root}, or set CUDA_HOME to another toolkit.")
    except UserError as error:
        yield Finding("toolkit", "missing", "no CUDA toolkit that suits", str(error))
    else:
        remedy = f"harness build{'' if cards else ' --arch SM'} (sets up CUDA {version} in the cache)"
        yield Finding("toolkit", "warning", "no CUDA toolkit that suits", remedy)


def _program(subject: str, name: str, remedy: str, absent: Literal["warning", "missing"] = "missing") -> Finding:
    if not (path := shutil.which(name, path=cmake.search_path())):
        return Finding(subject, absent, f"{name} is not on PATH", remedy)
    answer = process.run([path, "--version"])
    if answer.returncode != 0:
        return Finding(subject, absent, process.describe_failure(answer), remedy)
    return Finding(subject, "ok", answer.stdout.partition("\n")[0])


def _git() -> Finding:
    found = _program("git", "git", "sudo apt install git")
    if found.status == "ok" and Version(re.findall(r"\d+\.\d+", found.detail)[0]) < Version(OLDEST_GIT):
        return Finding("git", "missing", found.detail, f"Install git {OLDEST_GIT} or later")
    return found


def _programs() -> Iterator[Finding]:
    yield _program("C compiler", os.environ.get("CC", "cc"), "sudo apt install build-essential")
    yield _program("C++ compiler", native.compiler(), "sudo apt install build-essential")
    yield _git()
    yield _program("CMake", "cmake", "pip install cmake")
    yield _program("Ninja", "ninja", "pip install ninja")
    can_set_up = conda.can_give(conda.location("ccache"))
    remedy = "The first CUDA build sets it up" if can_set_up else f"sudo apt install ccache, or install {conda.CLIENT}"
    yield _program("ccache", "ccache", f"{remedy} (no file is then compiled twice)", "warning")


def _extras() -> Iterator[Finding]:
    """Only `install` and `package` build these. Without a compiler there is no telling, and that has its own line."""
    if shutil.which(native.compiler()):
        for gap in filter(None, (extras.https_gap(), extras.chat_page_gap())):
            yield Finding("install", "warning", f"no {gap.part}: {gap.cause}", gap.remedy)


def _disk() -> Finding:
    free = paths.free_space(paths.home())
    detail = f"{free / 1e9:.0f} GB free for {paths.home()}"
    if free < builds.CUDA_BUILD_BYTES:
        return Finding("disk", "missing", detail, "Free some, or set GGML_KERNELS_HOME to a folder on another disk")
    return Finding("disk", "ok", detail)
