"""Builds what users get: all that upstream's release has, around the CUDA backend that `check` and `ab` prove.

The host's part has a build folder of its own, so that HTTPS and the chat page cost a kernel's author no time.
"""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from harness.build import builds, cpu_variant, extras, identity, payload, toolkit
from harness.build.builds import Build
from harness.build.cmake import BuildFolder
from harness.build.extras import Gap
from harness.build.payload import Payload
from harness.console import note
from harness.errors import UserError
from harness.source import series, tree

_OPTIONS = (
    "-DLLAMA_BUILD_APP=ON",
    "-DLLAMA_BUILD_TESTS=OFF",
    "-DGGML_RPC=ON",
    "-DGGML_RPC_RDMA=OFF",  # It would link whatever the build machine happens to have.
    # The CMake package then finds the libraries in the one folder that holds everything.
    "-DCMAKE_INSTALL_BINDIR=.",
    "-DCMAKE_INSTALL_LIBDIR=.",
)
_LINKED = ("libllama.so.", "libggml.so.", "libggml-base.so.", "libmtmd.so.")


class Release:
    """The builds for the GPUs `arch`, or for the CPU. Making one refuses what cannot work, and compiles nothing yet.

    The caller holds the cache's lock.
    """

    def __init__(self, arch: str | None) -> None:
        patches = series.load()
        self._checkout = tree.apply(patches)
        self._cuda = toolkit.ensure(arch.split("-")) if arch else None
        self._info = builds.describe(self._checkout, patches.digest(), self._cuda, arch)
        self._backend = builds.configured(self._checkout, self._cuda, arch) if arch else None
        self._https_gap, self._page_gap = extras.https_gap(), extras.chat_page_gap()
        switches = {"LLAMA_OPENSSL": not self._https_gap, "LLAMA_BUILD_UI": not self._page_gap}
        options = [*_OPTIONS, *(f"-D{name}={'ON' if on else 'OFF'}" for name, on in switches.items())]
        self._host = builds.host_folder(self._checkout, "build-release", options)
        identity.write(self._host, patches, exact=True)

    def libraries(self, targets: Sequence[str], names: Sequence[str], *, every_cpu: bool = False) -> Payload:
        """Build the `targets`, and gather the binaries `names` with the backends and the licence."""
        self._host.build(targets)
        files = {file.name: file for file in cpu_variant.build(self._checkout, every=every_cpu)}
        if self._backend:
            self._backend.build(["ggml-cuda"])
            files |= payload.gather(Build.of(self._backend, self._cuda, self._info), ["libggml-cuda.so"]).files
        files |= payload.gather(Build.of(self._host, None, self._info), names).files
        return Payload(files | {"LICENSE-llama.cpp": self._checkout.path / "LICENSE"}, self._info)

    def tools(self, *, whole: bool) -> tuple[Payload, list[Gap]]:
        """Every tool, with the headers and the CMake package, and the parts that had to be left out.

        A `whole` release lacks no part, and has the backends of all CPUs.
        """
        gaps = [gap for gap in (self._https_gap, self._page_gap or extras.build_chat_page(self._host)) if gap]
        if whole and gaps:
            raise UserError("\n  ".join(["a package has to be whole, and this one would have:", *map(str, gaps)]))
        for gap in gaps:
            note(f"warning: there will be {gap}")
        made = [Path(name) for name in self._host.targets() if Path(name).parent == Path("bin")]
        names = [file.name for file in made if ".so" not in file.name]
        carried = self.libraries(["all"], [*names, "libggml-cpu.so", "libggml-rpc.so"], every_cpu=whole)
        # The linker looks for a library under its name without a version.
        links = {name.rpartition(".")[0]: name for name in carried.files if name.startswith(_LINKED)}
        return replace(carried, files=carried.files | _for_programmers(self._host), links=links), gaps


def _for_programmers(folder: BuildFolder) -> dict[str, Path]:
    stage = folder.path / "stage"
    shutil.rmtree(stage, ignore_errors=True)
    folder.run(["cmake", "--install", ".", "--prefix", stage])
    files = (file for part in ("include", "cmake") for file in sorted((stage / part).rglob("*")) if file.is_file())
    return {file.relative_to(stage).as_posix(): file for file in files}
