"""Builds of the patched and the stock tree."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from harness import paths, process
from harness.build import ampere, cmake, gpu, identity, native, runtime, toolkit
from harness.build.cmake import BuildFolder
from harness.build.toolkit import Toolkit
from harness.console import note
from harness.errors import CheckFailed, UserError
from harness.source import series, tree
from harness.source.checkout import Checkout
from harness.source.series import Series

TOOLS = ("llama-bench", "test-backend-ops", "llama-perplexity", "llama-quantize", "llama-completion")
UPSTREAM_TESTS = ("test-llama-archs", "test-thread-safety")
"""What the full check runs on a GPU, beside TOOLS."""
CUDA_BUILD_BYTES = 2_000_000_000
NO_GPU = "found no NVIDIA GPU, so this is a CPU build; --arch builds for another machine's GPU"
QUICK = "GGML_KERNELS_QUICK_BUILD"
KERNELS_ARCH = "kernels_arch"
"""The key of `info` that a stand-in for Ampere has."""

_CASES = "test-backend-ops"
_CPU_BUILD_BYTES = 500_000_000
_OPTIONS = (
    "-DCMAKE_BUILD_TYPE=Release",
    # These two let the binaries run on another machine, with or without a GPU.
    "-DGGML_NATIVE=OFF",
    "-DGGML_BACKEND_DL=ON",
    # CMake's own library path for a build folder leaves the toolkit out, and takes the working directory in.
    "-DCMAKE_BUILD_WITH_INSTALL_RPATH=ON",
    # ggml passes over a backend that does not load, in silence.
    "-DCMAKE_MODULE_LINKER_FLAGS_RELEASE=-Wl,--no-undefined",
    "-DLLAMA_OPENSSL=OFF",
    "-DLLAMA_USE_PREBUILT_UI=OFF",
    "-DLLAMA_BUILD_EXAMPLES=OFF",
    "-DLLAMA_BUILD_APP=OFF",
)
_QUICK_OPTIONS = (
    "-DCMAKE_CXX_FLAGS_RELEASE=-Og -DNDEBUG",
    f"-DCMAKE_PROJECT_ggml_INCLUDE={Path(__file__).with_name('quick.cmake')}",
)


@dataclass(frozen=True)
class Build:
    """A folder of binaries, and what they were made from. `card` has the variable that holds them to one GPU."""

    bin: Path
    cuda: bool
    info: dict[str, str]
    library_dirs: tuple[Path, ...] = ()
    card: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, folder: BuildFolder, cuda: Toolkit | None, info: dict[str, str]) -> Self:
        """That in a build folder."""
        if cuda is None:
            return cls(folder.path / "bin", False, info)
        return cls(folder.path / "bin", True, info, cuda.runtime_folders(), gpu.holding())

    @property
    def kernels_arch(self) -> str:
        """The SM number that the series' own files are built for."""
        return self.info.get(KERNELS_ARCH, self.info["arch"])

    def folder(self) -> BuildFolder:
        """Where it was built, unless a bundle carries it."""
        return BuildFolder(Checkout(self.bin.parent.with_name("llama.cpp")), self.bin.parent.name)

    def env(self) -> dict[str, str]:
        """The variables with which the binaries find their own libraries, CUDA's, and the GPU."""
        folders = [self.bin, *self.library_dirs, os.environ.get("LD_LIBRARY_PATH")]
        found = {"LD_LIBRARY_PATH": os.pathsep.join(str(folder) for folder in folders if folder)}
        return found | self.card | (ampere.VARIABLES if KERNELS_ARCH in self.info else {})


def choose_arch(*, cpu: bool, arch: str | None) -> str | None:
    """The SM number to build for: the one named, or else this machine's. None means the CPU."""
    if arch is None:
        return found.arch if not cpu and (found := gpu.detect()) else None
    if cpu:
        raise UserError("--cpu and --arch do not go together. Pass one of them.")
    return gpu.parse_arch(arch)


def choose_archs(*, cpu: bool, archs: Sequence[str]) -> str | None:
    """The same for several GPUs, such as "86-120": those named, or else all of this machine's."""
    named = {str(choose_arch(cpu=cpu, arch=arch)) for arch in archs}
    chosen = named if named or cpu else {card.arch for card in gpu.visible()}
    if not chosen and not cpu:
        note(NO_GPU)
    return "-".join(sorted(chosen, key=lambda arch: (gpu.number(arch), arch))) or None


def common_options(checkout: Checkout, library_dirs: Sequence[Path] = ()) -> list[str]:
    """CMake's options for any build. Its binaries look for libraries beside themselves, then in `library_dirs`."""
    search = ";".join(["$ORIGIN", *map(str, library_dirs)])
    # Both trees report the pin as their version, so that a new patch commit recompiles and relinks nothing by itself.
    version = [f"-DLLAMA_BUILD_COMMIT={checkout.pin[:7]}", "-DLLAMA_BUILD_NUMBER=1", "-DGIT_EXE=OFF"]
    return [*_OPTIONS, f"-DCMAKE_INSTALL_RPATH={search}", *version]


def _is_quick() -> bool:
    """Whether a CPU build optimizes ggml alone, which halves its compile time."""
    return os.environ.get(QUICK) == "1"


def host_folder(checkout: Checkout, name: str, options: Sequence[str] = ()) -> BuildFolder:
    """A build folder without CUDA, ready for Ninja. `options` override the common ones."""
    folder = BuildFolder(checkout, f"{name}-quick" if _is_quick() else name)
    if not folder.path.exists():
        paths.require_space(folder.path, _CPU_BUILD_BYTES)
    folder.configure([*common_options(checkout), *(_QUICK_OPTIONS if _is_quick() else ()), *options])
    return folder


def configured(checkout: Checkout, cuda: Toolkit | None, arch: str | None) -> BuildFolder:
    """The checkout's build folder for `arch`, or for the CPU, ready for Ninja."""
    if cuda is None:
        return host_folder(checkout, "build-cpu")
    folder = BuildFolder(checkout, f"build-sm{arch}")
    if not folder.path.exists():
        paths.require_space(folder.path, CUDA_BUILD_BYTES)
    cmake.add_ccache()
    options = [
        "-DGGML_CUDA=ON",
        "-DGGML_CUDA_NCCL=OFF",
        "-DCMAKE_CUDA_ARCHITECTURES=" + ";".join(f"{each}-real" for each in str(arch).split("-")),
        f"-DCUDAToolkit_ROOT={cuda.root}",
        f"-DCMAKE_CUDA_COMPILER={cuda.nvcc}",
    ]
    folder.configure([*common_options(checkout, cuda.runtime_folders()), *options])
    return folder


def describe(checkout: Checkout, digest: str, cuda: Toolkit | None, arch: str | None) -> dict[str, str]:
    """The `info` of a build of the series with this digest."""
    info = {
        "upstream": checkout.pin,
        "tree": checkout.head,
        "series": digest,
        "arch": arch or "cpu",
        "compiler": process.output([native.compiler(), "--version"], "run the C++ compiler").splitlines()[0],
    }
    if cuda:
        return info | {"cuda": cuda.version(), "cccl": cuda.cccl_version()}
    return info | ({"optimized": "ggml alone"} if _is_quick() else {})


def ensure(
    *,
    base: bool = False,
    cpu: bool = False,
    arch: str | None = None,
    only: str | None = None,
    server: bool = False,
    targets: Sequence[str] = TOOLS,
) -> Build:
    """Apply and build whatever is lacking. In a bundle, return the build that it carries.

    `base` is the stock pin, `only` narrows the series as in `apply`, and `server` adds llama-server to `targets`.
    """
    arch = choose_arch(cpu=cpu, arch=arch)
    if root := paths.bundle_root():
        return _carried(root, base=base, arch=arch)
    patches = series.load()
    with paths.cache_lock():
        checkout = tree.stock(patches.pin) if base else tree.apply(patches, only=only)
        cuda = toolkit.ensure([arch]) if arch else None
        info = describe(checkout, "none" if base else patches.digest(), cuda, arch)
        if cuda and not base and targets == TOOLS:
            targets = (*TOOLS, *UPSTREAM_TESTS)
        folder = configured(checkout, cuda, arch)
        identity.write(folder, patches)
        if cuda:
            native.build_tracer(folder, cuda)  # If it cannot be compiled, that shows before the long build.
        folder.build(["ggml-cpu", *(["ggml-cuda"] if cuda else []), *targets, *(["llama-server"] if server else [])])
        if not base and _CASES in targets:
            _require_cases_compiled(folder, patches, only)
        native.build_decoder(folder)
    return Build.of(folder, cuda, info)


def _require_cases_compiled(folder: BuildFolder, patches: Series, only: str | None) -> None:
    """Otherwise upstream's cases of the same op would pass in their name."""
    applied = patches.patches if only is None else patches.with_dependencies(only)
    read = folder.inputs(f"{_CASES}.cpp")
    for patch in applied:
        for file in patch.test_files:
            if (folder.checkout.path / patches.tree_path(file)).resolve() not in read:
                raise CheckFailed(
                    f"nothing compiled ggml_kernels/{file}, so its cases cannot run. "
                    f"Give the patch {patch.name!r} a hook that includes it in tests/{_CASES}.cpp."
                )


def as_applied(*, base: bool, cpu: bool, arch: str | None) -> Build:
    """All the tools, with the patches that `apply` last chose."""
    only = None if base or paths.bundle_root() else tree.selection()
    if only:
        note(f"building {only} and its dependencies alone, as last applied; `harness apply` restores the whole series")
    made = ensure(base=base, cpu=cpu, arch=arch, only=only, server=True)
    if not made.cuda and not cpu:
        note(NO_GPU)
    return made


def add_text_decoder(build: Build) -> Build:
    """Compile `decode-text` into a patched build's binaries, if it is out of date. A bundle carries it."""
    if not paths.bundle_root():
        with paths.cache_lock():
            native.build_text_decoder(build.folder())
    return build


def _carried(root: Path, *, base: bool, arch: str | None) -> Build:
    name = "base" if base else "patched"
    info = json.loads((root / paths.BUNDLE_MANIFEST).read_text(encoding="utf-8")).get(name)
    if info is None:
        raise UserError("this bundle carries no stock build. Make one with `harness bundle --base`.")
    folder = root / "builds" / name
    if arch is None:
        note(f"no GPU is in use, so the bundle's {name} build runs on the CPU")
        return Build(folder, False, info)
    if not gpu.runs(built_for=info["arch"], on=arch):
        raise UserError(f"this bundle was built for {info['arch']}. Make one with `harness bundle --arch {arch}`.")
    return Build(folder, True, info, runtime.library_folders(info["cuda"]), gpu.holding())
