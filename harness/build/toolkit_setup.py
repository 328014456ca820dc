"""Sets up CUDA in the cache: from NVIDIA's Python packages, or before CUDA 13, whose packages lack nvcc, from conda."""

import os
import re
import sys
from pathlib import Path

from harness import paths, process
from harness.build import conda
from harness.console import note
from harness.errors import UserError

_PACKAGE = "cuda-toolkit[nvcc,cudart,cublas,cccl,nvml,cupti,crt,nvvm]"
_CONDA_PARTS = (
    *("cuda-nvcc-impl", "cuda-cudart-dev", "cuda-driver-dev", "cuda-cccl", "libcublas-dev"),
    *("cuda-nvml-dev", "cuda-cupti-dev"),
)
_BYTES = 3_000_000_000


def _from_conda(version: str) -> bool:
    return version.startswith("12.")


def is_there(root: Path, version: str) -> bool:
    """Whether a toolkit's set-up came to its end."""
    return conda.is_complete(root) if _from_conda(version) else root.exists()


def require_client(root: Path, version: str) -> None:
    """Refuse a release that this machine has no means to download."""
    if _from_conda(version) and not conda.can_give(root):
        raise UserError(
            "this driver or GPU needs CUDA 12, and no such toolkit here can be used. Install your distribution's "
            f"(sudo apt install nvidia-cuda-toolkit), or {conda.CLIENT}, with which the harness sets up {version}."
        )


def toolkit(root: Path, version: str) -> None:
    """Set up all that a build needs."""
    require_client(root, version)
    paths.require_space(root, _BYTES)
    if _from_conda(version):
        conda.ensure(root, [f"cuda-version={version}", *_CONDA_PARTS])
        return
    note(f"found no CUDA toolkit that suits; setting up CUDA {version} in {root}")
    with paths.cache_lock(), paths.atomic_write(root) as partial:
        packages = partial.with_name("packages")
        pip: process.Command = [sys.executable, "-m", "pip", "install", "--disable-pip-version-check", "--no-user"]
        process.output([*pip, "--target", packages, f"{_PACKAGE}=={version}.*"], "download the CUDA toolkit")
        (packages / "nvidia" / f"cu{version.partition('.')[0]}").rename(partial)
        _add_link_names(partial)
        _add_driver_stub(partial)


def sanitizer(major: int) -> Path | None:
    """compute-sanitizer, if it can be had. NVIDIA's Python package lacks the helpers with which it starts a program."""
    prefix = conda.location(f"sanitizer-{major}")
    if not conda.can_give(prefix):
        return None
    return conda.ensure(prefix, ["cuda-sanitizer-api", f"cuda-version={major}"]) / "compute-sanitizer"


def _add_link_names(root: Path) -> None:
    """Wheels cannot hold the symbolic links that nvcc and the linker look for."""
    (root / "lib64").symlink_to("lib")
    for library in sorted((root / "lib").glob("*.so.*")):
        link = library.with_name(library.name.partition(".so.")[0] + ".so")
        if not link.exists():
            link.symlink_to(library.name)


def _add_driver_stub(root: Path) -> None:
    """No wheel has the stand-in for the driver's library that lets a machine with no GPU link against it."""
    purpose = "make the driver's link stub"
    compiler = os.environ.get("CC", "cc")
    header = process.output([compiler, "-E", "-P", root / "include" / "cuda.h"], purpose)
    source = root / "lib" / "stubs" / "libcuda.c"
    source.parent.mkdir(exist_ok=True)
    functions = sorted(set(re.findall(r"\bCUresult\s+(cu\w+)\s*\(", header)))
    source.write_text(
        "".join(f"int {name}(void) {{ return 34; /* CUDA_ERROR_STUB_LIBRARY */ }}\n" for name in functions)
    )
    process.output(
        [compiler, "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", source.with_suffix(".so"), source], purpose
    )
