"""The CUDA toolkit: the user's own when it is complete, and otherwise one made from NVIDIA's Python packages."""

import os
import re
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from harness import paths, process
from harness.console import note
from harness.errors import UserError

MANAGED_VERSION = "13.0"
MANAGED_DRIVER = 580
"""The oldest driver that runs what the managed toolkit compiles."""

_MANAGED_PACKAGE = f"cuda-toolkit[nvcc,cudart,cublas,cccl,nvml,cupti,crt,nvvm]=={MANAGED_VERSION}.*"
_MANAGED_BYTES = 3_000_000_000
_INCLUDE_FOLDERS = ("include", "include/cccl", "targets/*/include", "targets/*/include/cccl", "extras/CUPTI/include")
_LIBRARY_FOLDERS = ("lib64", "lib", "lib/*-linux-gnu", "targets/*/lib", "extras/CUPTI/lib64", "extras/CUPTI/lib")
_HEADERS = ("cuda_runtime.h", "cublas_v2.h", "cub/version.cuh", "nvml.h", "cupti.h")
_LIBRARIES = ("libcudart.so", "libcublas.so", "libcupti.so", "stubs/libcuda.so")


@dataclass(frozen=True)
class Toolkit:
    """A CUDA installation, complete or not."""

    root: Path

    @property
    def nvcc(self) -> Path:
        """The compiler."""
        return self.root / "bin" / "nvcc"

    def _folders(self, patterns: tuple[str, ...]) -> list[Path]:
        return [folder for pattern in patterns for folder in sorted(self.root.glob(pattern))]

    def header_folder(self, name: str) -> Path | None:
        """The include folder that holds a header."""
        return next((folder for folder in self._folders(_INCLUDE_FOLDERS) if (folder / name).exists()), None)

    def library_folder(self, name: str) -> Path | None:
        """The folder that holds a library."""
        return next((folder for folder in self._folders(_LIBRARY_FOLDERS) if (folder / name).exists()), None)

    def runtime_folders(self) -> tuple[Path, ...]:
        """The folders of the libraries that the binaries load, which never include the driver's stub."""
        return tuple(dict.fromkeys(folder for name in _LIBRARIES if (folder := self.library_folder(name))))

    def missing(self) -> list[str]:
        """What a build needs and this toolkit lacks."""
        return [
            *([] if self.nvcc.exists() else ["nvcc"]),
            *(name for name in _HEADERS if not self.header_folder(name)),
            *(name for name in _LIBRARIES if not self.library_folder(name)),
        ]

    def version(self) -> str:
        """The compiler's version, such as 13.0.88."""
        return str(re.findall(r"V(\d[\d.]+)", process.output([self.nvcc, "--version"], "run nvcc"))[0])

    def cccl_version(self) -> str:
        """The version of CCCL, which chooses some of the pin's code paths."""
        header = Path(str(self.header_folder("cub/version.cuh")), "cub/version.cuh").read_text(encoding="utf-8")
        number = int(re.findall(r"define\s+CUB_VERSION\s+(\d+)", header)[0])
        return f"{number // 100_000}.{number // 100 % 1000}.{number % 100}"

    def require_arch(self, arch: str) -> None:
        """Refuse an architecture that the compiler does not know."""
        known = re.findall(r"sm_(\d+)", process.output([self.nvcc, "--list-gpu-code"], "run nvcc"))
        if arch.rstrip("af") not in known:
            raise UserError(f"{self.nvcc} cannot compile for sm_{arch}. It knows: {', '.join(sorted(known, key=int))}.")


def installed() -> Iterator[Toolkit]:
    """The user's own toolkits, the most deliberately chosen first."""
    compilers = [shutil.which(name) for name in (os.environ.get("CUDACXX"), "nvcc") if name]
    roots = [
        *(Path(root) for name in ("CUDA_HOME", "CUDA_PATH") if (root := os.environ.get(name))),
        *(Path(nvcc).resolve().parent.parent for nvcc in compilers if nvcc),
        Path("/usr/local/cuda"),
    ]
    return (Toolkit(root) for root in dict.fromkeys(root.resolve() for root in roots) if root.is_dir())


def managed() -> Toolkit:
    """The toolkit in the cache, which may not be there yet."""
    return Toolkit(paths.home() / "toolkit" / f"cuda-{MANAGED_VERSION}")


def find() -> Toolkit | None:
    """The first complete toolkit."""
    return next((toolkit for toolkit in (*installed(), managed()) if not toolkit.missing()), None)


def ensure() -> Toolkit:
    """A complete toolkit, set up in the cache if need be."""
    if toolkit := find():
        return toolkit
    toolkit = managed()
    if toolkit.root.exists():
        raise UserError(f"{toolkit.root} lacks {', '.join(toolkit.missing())}. Delete it, and it is set up again.")
    paths.require_space(toolkit.root, _MANAGED_BYTES)
    note(f"found no complete CUDA toolkit; setting up CUDA {MANAGED_VERSION} in {toolkit.root}")
    with paths.cache_lock(), paths.atomic_write(toolkit.root) as partial:
        packages = partial.with_name("packages")
        process.output(
            [
                sys.executable,
                "-m",
                "pip",
                "install",
                "--disable-pip-version-check",
                "--target",
                packages,
                _MANAGED_PACKAGE,
            ],
            "download the CUDA toolkit",
        )
        (packages / "nvidia" / f"cu{MANAGED_VERSION.partition('.')[0]}").rename(partial)
        _add_link_names(partial)
        _add_driver_stub(partial)
    return toolkit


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
