"""The build that has the attention op, and the driver that runs a model on a text in it."""

from pathlib import PurePosixPath

from harness import paths
from harness.build import builds, native
from harness.build.builds import Build
from harness.build.cmake import BuildFolder
from harness.errors import UserError
from harness.source import series
from harness.source.checkout import Checkout

_HEADER = "ggml-attn.h"


def has_op() -> bool:
    """Whether the series declares the op."""
    return any(PurePosixPath(file).name == _HEADER for patch in series.load().patches for file in patch.files)


def ensure(*, cpu: bool) -> Build:
    """Refuses before it builds, if the series lacks the op."""
    if not has_op():
        raise UserError("this series lacks the attention op. Put the patch attn-op back in patches/series.toml.")
    return builds.ensure(cpu=cpu, targets=["llama"])


def add_driver(build: Build) -> None:
    """Compile `decode-text` into the build's binaries, if it is out of date. A bundle carries it."""
    if paths.bundle_root():
        return
    place = build.bin.parent
    with paths.cache_lock():
        native.build_text_decoder(BuildFolder(Checkout(place.with_name("llama.cpp")), place.name))
