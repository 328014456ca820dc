"""The harness's own C++ helpers, compiled into a build's folder of binaries."""

import hashlib
import os

from harness import paths
from harness.build.cmake import BuildFolder
from harness.build.toolkit import Toolkit
from harness.console import note

DECODE_LOGITS = "decode-logits"
DECODE_TEXT = "decode-text"
TRACE_LIBRARY = "libggml-kernels-trace.so"

_LLAMA_LIBRARIES = ["-Lbin", "-lllama", "-lggml", "-lggml-base", "-Wl,-rpath,$ORIGIN"]


def compiler() -> str:
    """The C++ compiler, as CMake chooses it."""
    return os.environ.get("CXX", "c++")


def build_decoder(folder: BuildFolder) -> None:
    """Compile the driver of decode steps, if it is out of date. It links the build's libraries."""
    tree = folder.checkout.path
    includes = [f"-I{tree / 'include'}", f"-I{tree / 'ggml' / 'include'}"]
    _compile(folder, "decode-logits.cpp", DECODE_LOGITS, includes + _LLAMA_LIBRARIES)


def build_text_decoder(folder: BuildFolder) -> None:
    """Compile the driver that runs a model on a text, if it is out of date. It needs the attention patches."""
    includes = [f"-I{folder.checkout.path / name}" for name in ("include", "ggml/include", "src")]
    _compile(folder, "decode-text.cpp", DECODE_TEXT, includes + _LLAMA_LIBRARIES)


def build_tracer(folder: BuildFolder, toolkit: Toolkit) -> None:
    """Compile the library that records kernel launches, if it is out of date."""
    # Debian's toolkit is in /usr/include, and -isystem would move that folder in front of the C++ library's own.
    includes = [f"-I{toolkit.header_folder(name)}" for name in ("cupti.h", "cuda_runtime.h")]
    libraries = [f"-L{toolkit.library_folder('libcupti.so')}", "-lcupti"]
    _compile(folder, "trace.cpp", TRACE_LIBRARY, ["-shared", "-fPIC", *includes, *libraries])


def _compile(folder: BuildFolder, name: str, product: str, flags: list[str]) -> None:
    source = paths.PACKAGE / "native" / name
    target = folder.path / "bin" / product
    stamp = folder.path / f"{product}.stamp"
    public_headers = folder.checkout.git("ls-files", "-s", "include", "ggml/include", "src/llama-ext.h")
    code = source.read_bytes() + source.with_name("driver.h").read_bytes()
    inputs = hashlib.sha256(code + repr([compiler(), flags, public_headers]).encode()).digest()
    if target.exists() and stamp.exists() and stamp.read_bytes() == inputs:
        return
    note(f"compiling {product}")
    with paths.atomic_write(target) as partial:
        folder.run([compiler(), "-std=c++17", "-O2", "-Wall", "-Wextra", "-pthread", "-o", partial, source, *flags])
    paths.write_if_changed(stamp, inputs)
