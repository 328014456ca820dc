"""Which release of CUDA suits a driver, a set of GPUs and a C library."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from packaging.version import Version

from harness.build import gpu
from harness.errors import UserError

OLDEST = "12.0"
"""Earlier compilers lack some of the kernels' instructions, and earlier CUPTIs the tracer's records."""


@dataclass(frozen=True)
class Release:
    """One that the harness can set up. Its headers clash with those of `glibc_below` and later."""

    version: str
    archs: range
    glibc_below: str = ""


RELEASES = (
    Release("13.0", range(75, 122), "2.42"),
    Release("13.2", range(75, 122)),
    Release("12.9", range(50, 122), "2.41"),
    Release("12.6", range(50, 91), "2.41"),
)


def oldest_driver(version: str) -> int:
    """The first driver that runs a release's machine code. From 12.8 on upstream compresses it in a newer way."""
    return 580 if Version(version) >= Version("13") else 550 if Version(version) >= Version("12.8") else 525


def too_old(driver: str | None, version: str) -> bool:
    """Whether `driver`, if the build is for this machine, cannot run it."""
    return driver is not None and Version(driver).major < oldest_driver(version)


def glibc() -> str:
    """The version of this machine's C library."""
    return (os.confstr("CS_GNU_LIBC_VERSION") or "").rpartition(" ")[2]


def choose(archs: Sequence[str], driver: str | None) -> Release:
    """The first release that suits."""
    cards = ", ".join(f"sm_{arch}" for arch in archs)
    able = [each for each in RELEASES if all(gpu.number(arch) in each.archs for arch in archs)]
    if not able:
        raise UserError(
            f"no CUDA toolkit that the harness can set up compiles for {cards}. "
            "Set CUDA_HOME to one that does, or name other GPUs with --arch."
        )
    buildable = [each for each in able if not each.glibc_below or Version(glibc()) < Version(each.glibc_below)]
    if found := next((each for each in buildable if not too_old(driver, each.version)), None):
        return found
    needed = min((oldest_driver(each.version) for each in buildable), default=None)
    raise UserError(
        f"no CUDA toolkit that the harness can set up suits {cards} with "
        f"{f'driver {driver} and ' if driver else ''}glibc {glibc()}. "
        f"Install {f'driver {needed} or later, or ' if needed else ''}your distribution's CUDA toolkit."
    )
