"""What this machine has, what it lacks, and the command that mends it."""

import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from harness import paths, process
from harness.build import builds, cmake, gpu, native, toolkit
from harness.errors import UserError


@dataclass(frozen=True)
class Finding:
    """A "warning" limits what the harness can do. With anything "missing" it cannot work."""

    subject: str
    status: Literal["ok", "warning", "missing"]
    detail: str
    remedy: str = ""


def examine() -> list[Finding]:
    """Look at the machine, and change nothing. A bundle needs no build tools."""
    card = gpu.detect()
    if paths.bundle_root():
        return [_gpu(card), _bundle(), _disk()]
    return [_gpu(card), *_cuda(card), *_programs(), _disk()]


def _gpu(card: gpu.Gpu | None) -> Finding:
    if card is None:
        remedy = "Install NVIDIA's driver, or pack for another machine: harness bundle --arch SM"
        return Finding("GPU", "warning", "no NVIDIA GPU or driver, so no CUDA patch can run here", remedy)
    return Finding("GPU", "ok", f"{card.name}, sm_{card.arch}, {card.memory / 2**30:.0f} GiB, driver {card.driver}")


def _bundle() -> Finding:
    try:
        build = builds.ensure()
    except UserError as error:
        return Finding("bundle", "missing", "its build cannot run here", str(error))
    return Finding("bundle", "ok", f"arch {build.info['arch']}, tree {build.info['tree'][:12]}")


def _cuda(card: gpu.Gpu | None) -> Iterator[Finding]:
    chosen = toolkit.find()
    for own in toolkit.installed():
        if own == chosen:
            break
        yield Finding("toolkit", "warning", f"{own.root} is passed over: it lacks {', '.join(own.missing())}")
    if chosen:
        yield Finding("toolkit", "ok", f"CUDA {chosen.version()}, CCCL {chosen.cccl_version()}, in {chosen.root}")
    else:
        remedy = f"harness build{'' if card else ' --arch SM'} (sets up CUDA {toolkit.MANAGED_VERSION} in the cache)"
        yield Finding("toolkit", "warning", "no complete CUDA toolkit", remedy)
    if card and chosen in (None, toolkit.managed()) and int(card.driver.partition(".")[0]) < toolkit.MANAGED_DRIVER:
        remedy = f"Install driver {toolkit.MANAGED_DRIVER} or later, or set CUDA_HOME to an older, complete toolkit"
        yield Finding("driver", "missing", f"{card.driver} is too old for CUDA {toolkit.MANAGED_VERSION}", remedy)


def _program(subject: str, name: str, remedy: str, absent: Literal["warning", "missing"] = "missing") -> Finding:
    if not (path := shutil.which(name, path=cmake.search_path())):
        return Finding(subject, absent, f"{name} is not on PATH", remedy)
    answer = process.run([path, "--version"])
    if answer.returncode != 0:
        return Finding(subject, absent, process.describe_failure(answer), remedy)
    return Finding(subject, "ok", answer.stdout.partition("\n")[0])


def _programs() -> Iterator[Finding]:
    yield _program("C compiler", os.environ.get("CC", "cc"), "sudo apt install build-essential")
    yield _program("C++ compiler", native.compiler(), "sudo apt install build-essential")
    yield _program("git", "git", "sudo apt install git")
    yield _program("CMake", "cmake", "pip install cmake")
    yield _program("Ninja", "ninja", "pip install ninja")
    yield _program(
        "ccache", "ccache", "sudo apt install ccache (the stock build then costs no second compile)", "warning"
    )


def _disk() -> Finding:
    free = paths.free_space(paths.home())
    detail = f"{free / 1e9:.0f} GB free for {paths.home()}"
    if free < builds.CUDA_BUILD_BYTES:
        return Finding("disk", "missing", detail, "Free some, or set GGML_KERNELS_HOME to a folder on another disk")
    return Finding("disk", "ok", detail)
