"""A stand-in for GPUs before Hopper: a later card's CUDA backend, with the series' own files built for compute_80."""

import re
from pathlib import Path

from harness import paths
from harness.build.cmake import BuildFolder, jobs
from harness.source import commits

ARCH = "80"
BACKEND = "bin/libggml-cuda.so"
VARIABLES = {"GGML_CUDA_PORTABLE": "1", "GGML_CUDA_PDL": "0"}
"""With these the kernels have the shared memory of sm_86, and no launch overlaps another."""

_FOLDER = "ampere"
_RULES = f"""\
builddir = {_FOLDER}
rule compile
  command = $line
  description = Compiling $out
  depfile = $out.d
  deps = gcc
rule link
  command = $line
  description = Linking $out
"""


def backend(folder: BuildFolder) -> Path:
    """Link it beside the folder's own, which has to be built. Upstream's files are not compiled again."""
    checkout = folder.checkout
    own = commits.files_in(checkout, checkout.head) - commits.files_in(checkout, checkout.pin)
    objects = [
        str((folder.path / entry["output"]).relative_to(folder.path))
        for entry in folder.compile_commands()
        if entry["file"] in {str(checkout.path / name) for name in own if name.endswith(".cu")}
    ]
    moved = re.compile("|".join(map(re.escape, [*objects, BACKEND])))

    def step(rule: str, target: str, inputs: list[str]) -> str:
        line = moved.sub(rf"{_FOLDER}/\g<0>", folder.command(target))
        # The driver would prefer code for sm_90a.
        line = re.sub(r"arch=compute_\d+,", f"arch=compute_{ARCH},", re.sub(r" -gencode=\S+", "", line))
        return f"build {_FOLDER}/{target}: {rule} {' '.join(inputs)}\n  line = {line.replace('$', '$$')}\n"

    steps = [step("compile", name, []) for name in objects]
    steps.append(step("link", BACKEND, [BACKEND, *(f"{_FOLDER}/{name}" for name in objects)]))
    paths.write_if_changed(folder.path / f"{_FOLDER}.ninja", (_RULES + "".join(steps)).encode())
    folder.run(["ninja", "-f", f"{_FOLDER}.ninja", f"-j{jobs()}"])
    return folder.path / _FOLDER / BACKEND
