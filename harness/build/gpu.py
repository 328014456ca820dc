"""This machine's GPUs, as NVML describes them."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import pynvml

from harness.errors import UserError

VISIBLE = "CUDA_VISIBLE_DEVICES"

_NO_DRIVER = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
_BYTES_A_PROCESS = 4_000_000_000


@dataclass(frozen=True)
class Gpu:
    """`arch` is the SM number, such as "90". `memory` is in bytes, or 0 where NVML does not tell it."""

    name: str
    arch: str
    driver: str
    memory: int


@contextmanager
def _nvml() -> Iterator[None]:
    pynvml.nvmlInit()
    try:
        yield
    finally:
        pynvml.nvmlShutdown()


def _memory(device: Any) -> int:
    with suppress(pynvml.NVMLError):  # As with MIG, or where the GPU shares the host's memory.
        return int(pynvml.nvmlDeviceGetMemoryInfo(device).total)
    return 0


def _devices() -> list[Any]:
    """The handles of the visible GPUs: in the user's order, numbered as by nvidia-smi, or else the largest first."""
    every = [pynvml.nvmlDeviceGetHandleByIndex(n) for n in range(pynvml.nvmlDeviceGetCount())]
    if VISIBLE not in os.environ:
        return sorted(every, key=lambda each: (_memory(each), _capability(each)), reverse=True)
    chosen = []
    for word in map(str.strip, os.environ[VISIBLE].split(",")):
        if word.startswith("MIG-"):
            named = [pynvml.nvmlDeviceGetHandleByUUID(word)]
        elif word.startswith("GPU-"):
            named = [each for each in every if pynvml.nvmlDeviceGetUUID(each).startswith(word)]
        else:
            named = every[int(word) :][:1] if word.isdecimal() else []
        if len(named) != 1:  # CUDA ends the list there, too.
            break
        chosen += named
    return chosen


def _capability(device: Any) -> tuple[int, int]:
    is_instance = pynvml.nvmlDeviceGetUUID(device).startswith("MIG-")
    card = pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(device) if is_instance else device
    major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(card)
    return major, minor


@contextmanager
def nvml_device() -> Iterator[Any]:
    """NVML's handle of the GPU that the harness uses. Raises `pynvml.NVMLError` when there is none."""
    with _nvml():
        if not (devices := _devices()):
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        yield devices[0]


def visible() -> list[Gpu]:
    """The visible GPUs, of which the harness uses the first. A machine with no NVIDIA driver has none."""
    try:
        with _nvml():
            driver = pynvml.nvmlSystemGetDriverVersion()
            return [
                Gpu(pynvml.nvmlDeviceGetName(device), "{}{}".format(*_capability(device)), driver, _memory(device))
                for device in _devices()
            ]
    except pynvml.NVMLError as error:
        if error.value in _NO_DRIVER:
            return []
        raise UserError(
            f"NVIDIA's driver does not answer: {error}. `nvidia-smi` should fail too; after an update, a reboot helps."
        ) from None


def detect() -> Gpu | None:
    """The GPU that the harness uses, if there is one."""
    return next(iter(visible()), None)


def holding() -> dict[str, str]:
    """The variable that makes this GPU CUDA0 and hides the others. CUDA and NVML number several differently."""
    with suppress(pynvml.NVMLError), nvml_device() as device:
        if pynvml.nvmlDeviceGetCount() > 1:
            return {VISIBLE: pynvml.nvmlDeviceGetUUID(device)}
    return {}


def processes_at_once() -> int:
    """One for each core, or as many as the GPU admits and has memory for."""
    count = len(os.sched_getaffinity(0))
    with suppress(pynvml.NVMLError), nvml_device() as device:
        with suppress(pynvml.NVMLError):
            if pynvml.nvmlDeviceGetComputeMode(device) != pynvml.NVML_COMPUTEMODE_DEFAULT:
                return 1
        count = min(count, pynvml.nvmlDeviceGetMemoryInfo(device).free // _BYTES_A_PROCESS)
    return max(count, 1)


def parse_arch(arch: str) -> str:
    """The SM number in a user's 90, 9.0 or sm_90."""
    if not (named := re.fullmatch(r"(?:sm_?)?([1-9]\d?)\.?(\d[af]?)", arch)):
        raise UserError(f"{arch!r} is not a GPU architecture. Name one by its SM number, such as 90 for an H100.")
    return named[1] + named[2]


def number(arch: str) -> int:
    """An architecture without its suffix."""
    return int(arch.rstrip("af"))


def runs(*, built_for: str, on: str) -> bool:
    """Whether the machine code of a build, which may be for several architectures such as "86-90", runs on a GPU.

    Code runs on later minor versions, but not code for one GPU alone: 100a, or any 12x, to which upstream adds the a.
    """

    def fits(built: str) -> bool:
        if re.fullmatch(r"\d+a|12\d", built):
            return number(built) == number(on)
        return number(built) // 10 == number(on) // 10 and number(built) <= number(on)

    return built_for != "cpu" and any(map(fits, built_for.split("-")))
