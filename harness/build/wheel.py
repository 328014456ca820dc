"""A wheel of llama-cpp-python that carries the harness's own build, so that nothing is compiled twice."""

import shutil
import sys
import zipfile
from collections.abc import Sequence
from pathlib import Path

from harness import outputs, paths, process
from harness.build import builds
from harness.build.payload import Payload
from harness.build.release import Release
from harness.console import note
from harness.errors import UserError
from harness.source import download
from harness.source.series import Pin

TARGETS = ("llama", "mtmd", "ggml", "ggml-cpu")
LIBRARIES = tuple(f"lib{target}.so" for target in TARGETS)

_LOAD_BACKENDS = """

# Added by ggml-kernels. These functions look for the backends beside the interpreter, but they are in lib/.
def _with_backends(function):
    def load_then_call():
        if not _lib.ggml_backend_reg_count():
            _lib.ggml_backend_load_all_from_path(os.fsencode(_base_path))
        return function()

    return load_then_call


llama_backend_init = _with_backends(llama_backend_init)
llama_supports_gpu_offload = _with_backends(llama_supports_gpu_offload)
llama_supports_rpc = _with_backends(llama_supports_rpc)
"""


def pack(pin: Pin, carried: Payload, folder: Path) -> Path:
    """Write the wheel to `folder`, and return its path."""
    version, arch = pin.package.partition("==")[2], carried.info["arch"]
    # pip replaces an installed package only if the versions differ.
    label = f"{version}+kernels.{arch if arch == 'cpu' else 'sm' + arch.replace('-', '.')}.g{carried.info['tree'][:8]}"
    for place in (paths.home(), folder):
        paths.require_space(place, 2 * carried.size)
    # The package's .gitignore would keep the libraries out of the wheel.
    with download.unpacked(pin, lambda path: not {"vendor", ".git", ".gitignore"} & set(path.parts)) as top:
        package = top / "llama_cpp"
        (package / "lib").mkdir(exist_ok=True)
        for name, source in carried.files.items():
            shutil.copy(source, package / "lib" / name)
        with (package / "llama_cpp.py").open("a", encoding="utf-8") as file:
            file.write(_LOAD_BACKENDS)
        init = package / "__init__.py"
        init.write_bytes(init.read_bytes().replace(f'"{version}"'.encode(), f'"{label}"'.encode()))

        note("packing")
        options = ["--no-deps", "--config-settings=wheel.cmake=false", "--config-settings=wheel.platlib=true"]
        process.output([sys.executable, "-m", "pip", "wheel", *options, "-w", top / "dist", top], "pack the wheel")
        (made,) = (top / "dist").iterdir()
        outputs.require_replaceable(folder / made.name, zipfile.is_zipfile, "a wheel")
        with paths.atomic_write(folder / made.name) as partial:
            shutil.move(made, partial)
    return folder / made.name


def make(pin: Pin, folder: Path, *, cpu: bool, archs: Sequence[str]) -> Path:
    """Build the libraries and pack them."""
    if not pin.package:
        raise UserError(
            "no release of llama-cpp-python is known to carry this pin, and its bindings fit one commit alone. "
            "Move to a release's commit first: harness rebase --upstream llama-cpp-python==VERSION"
        )
    folder.mkdir(parents=True, exist_ok=True)
    arch = builds.choose_archs(cpu=cpu, archs=archs)
    with paths.cache_lock():
        return pack(pin, Release(arch).libraries(TARGETS, LIBRARIES), folder)
