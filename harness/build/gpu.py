"""The GPU that the tools will use as CUDA0, as NVML describes it."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pynvml

from harness.errors import UserError


@dataclass(frozen=True)
class Gpu:
    """`arch` is the SM number, such as "90", and `memory` is in bytes."""

    name: str
    arch: str
    driver: str
    memory: int


@contextmanager
def nvml_device() -> Iterator[Any]:
    """NVML's handle of the first visible GPU. Raises `pynvml.NVMLError` when there is none."""
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0].strip()
    pynvml.nvmlInit()
    try:
        if first.isdecimal():
            yield pynvml.nvmlDeviceGetHandleByIndex(int(first))
        else:
            yield pynvml.nvmlDeviceGetHandleByUUID(first)
    finally:
        pynvml.nvmlShutdown()


def detect() -> Gpu | None:
    """The first visible GPU, or None on a machine with no NVIDIA GPU or driver."""
    try:
        with nvml_device() as device:
            major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(device)
            return Gpu(
                name=pynvml.nvmlDeviceGetName(device),
                arch=f"{major}{minor}",
                driver=pynvml.nvmlSystemGetDriverVersion(),
                memory=pynvml.nvmlDeviceGetMemoryInfo(device).total,
            )
    except pynvml.NVMLError:
        return None


def parse_arch(arch: str) -> str:
    """The SM number in a user's 90, 9.0 or sm_90."""
    if not (named := re.fullmatch(r"(?:sm_?)?([1-9]\d?)\.?(\d[af]?)", arch)):
        raise UserError(f"{arch!r} is not a GPU architecture. Name one by its SM number, such as 90 for an H100.")
    return named[1] + named[2]


def runs(*, built_for: str, on: str) -> bool:
    """Whether machine code runs on a GPU: within one major version, and not on an older minor one."""
    built, actual = built_for.rstrip("af"), on.rstrip("af")
    return built[:-1] == actual[:-1] and built[-1] <= actual[-1]
