"""The CUDA toolkit: the user's own when it suits the machine, and otherwise one that is set up in the cache."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.version import Version

from harness import paths, process
from harness.build import cmake, conda, cuda_releases, gpu, toolkit_setup
from harness.errors import UserError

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

    def objection(self, archs: Sequence[str], driver: str | None) -> str | None:
        """Why it cannot build for these architectures, or why `driver` could not run the result."""
        if missing := self.missing():
            return f"it lacks {', '.join(missing)}"
        version = self.version()
        if Version(version) < Version(cuda_releases.OLDEST):
            return f"CUDA {version} is older than {cuda_releases.OLDEST}"
        if cuda_releases.too_old(driver, version):
            return f"CUDA {version} needs driver {cuda_releases.oldest_driver(version)}, and this one is {driver}"
        known = re.findall(r"sm_(\d+)", process.output([self.nvcc, "--list-gpu-code"], "run nvcc"))
        if unknown := [arch for arch in archs if str(gpu.number(arch)) not in known]:
            return f"it cannot compile for sm_{unknown[0]}, but for {', '.join(sorted(known, key=int))}"
        return self._clash()

    def _clash(self) -> str | None:
        """nvcc refuses a C++ compiler that is too new, and its headers may not fit a newer C library's."""
        host = ["-ccbin", chosen] if (chosen := os.environ.get("CUDAHOSTCXX")) else []
        with tempfile.TemporaryDirectory(prefix="ggml-kernels-") as scratch:
            Path(scratch, "empty.cu").touch()
            compiled = process.run([self.nvcc, *host, "--ptx", "empty.cu"], cwd=Path(scratch))
        if compiled.returncode == 0:
            return None
        error = cmake.first_error(compiled.stderr.splitlines()).partition("\n")[0]
        return f"it cannot compile with this C++ compiler, for which CUDAHOSTCXX names another, or C library: {error}"


def installed() -> Iterator[Toolkit]:
    """The user's own toolkits, the most deliberately chosen first."""
    compilers = [shutil.which(name) for name in (os.environ.get("CUDACXX"), "nvcc") if name]
    roots = [
        *(Path(root) for name in ("CUDA_HOME", "CUDA_PATH") if (root := os.environ.get(name))),
        *(Path(nvcc).resolve().parent.parent for nvcc in compilers if nvcc),
        Path("/usr/local/cuda"),
    ]
    return (Toolkit(root) for root in dict.fromkeys(root.resolve() for root in roots) if root.is_dir())


def managed(version: str) -> Toolkit:
    """A toolkit in the cache, which may not be there yet."""
    return Toolkit(paths.home() / "toolkit" / f"cuda-{version}")


def every() -> list[Toolkit]:
    """The user's toolkits, then those in the cache."""
    cached = [each.version for each in cuda_releases.RELEASES]
    return [*installed(), *(managed(each) for each in cached if toolkit_setup.is_there(managed(each).root, each))]


def driver_for(archs: Sequence[str]) -> str | None:
    """This machine's driver, if the build is for one of its GPUs."""
    return next(
        (card.driver for card in gpu.visible() if any(gpu.runs(built_for=a, on=card.arch) for a in archs)), None
    )


def find(archs: Sequence[str] = ()) -> Toolkit | None:
    """The first toolkit that suits."""
    driver = driver_for(archs)
    return next((toolkit for toolkit in every() if not toolkit.objection(archs, driver)), None)


def ensure(archs: Sequence[str]) -> Toolkit:
    """A toolkit that suits, set up in the cache if need be."""
    if toolkit := find(archs):
        return toolkit
    driver = driver_for(archs)
    version = cuda_releases.choose(archs, driver).version
    toolkit = managed(version)
    if not toolkit_setup.is_there(toolkit.root, version):
        toolkit_setup.toolkit(toolkit.root, version)
    if objection := toolkit.objection(archs, driver):
        remedy = " Delete it, and it is set up again." if toolkit.missing() else ""
        raise UserError(f"the toolkit in {toolkit.root} cannot be used: {objection}.{remedy}")
    return toolkit


def sanitizer() -> Path:
    """compute-sanitizer for this machine's GPU: the user's, or one that is set up in the cache."""
    name = "compute-sanitizer"
    folders = [os.environ.get("PATH", os.defpath), *(str(each.root / "bin") for each in installed())]
    if found := shutil.which(name, path=os.pathsep.join(folders)):
        return Path(found)
    if not paths.bundle_root():
        version = Version(ensure([card.arch for card in gpu.visible()[:1]]).version())
        if program := toolkit_setup.sanitizer(version.major):
            return program
    raise UserError(
        f"--sanitize needs {name}, which comes with NVIDIA's whole toolkit. "
        f"Put it on PATH, or install {conda.CLIENT}, with which the harness sets it up."
    )
