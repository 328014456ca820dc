"""Upstream's backends for particular CPUs: all of them, or the one that suits this machine best."""

import ctypes
import tempfile
from pathlib import Path

from harness import process
from harness.build import builds, native
from harness.build.cmake import BuildFolder
from harness.source.checkout import Checkout

_DETECTOR = "-feats"


def _score(detector: Path) -> int:
    with tempfile.TemporaryDirectory(prefix="ggml-kernels-") as scratch:
        library = Path(scratch) / "detector.so"
        process.output([native.compiler(), "-shared", "-o", library, detector], "link the CPU feature test")
        return int(ctypes.CDLL(str(library)).ggml_backend_score())


def build(checkout: Checkout, *, every: bool = False) -> list[Path]:
    """Build `every` variant, or else the one that ggml would choose here, if it knows one for this CPU.

    Each variant takes long to compile, but its test for the CPU's features is a small target of its own.
    """
    folder = BuildFolder(checkout, "build-cpu-variant")
    folder.configure([*builds.common_options(checkout), "-DGGML_CPU_ALL_VARIANTS=ON"])
    detectors = {
        part.removesuffix(f"{_DETECTOR}.dir"): folder.path / name
        for name in folder.targets()
        for part in Path(name).parts
        if part.endswith(f"{_DETECTOR}.dir") and name.endswith(".o")
    }
    if not detectors:
        return []
    folder.build([variant + _DETECTOR for variant in detectors])
    chosen = list(detectors) if every else [max(detectors, key=lambda variant: _score(detectors[variant]))]
    folder.build(chosen)
    return [folder.path / "bin" / f"lib{variant}.so" for variant in chosen]
