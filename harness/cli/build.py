"""`harness build`, `harness bundle` and `harness doctor`."""

from typing import Annotated

import typer

from harness import paths
from harness.build import builds
from harness.console import note
from harness.source import tree

Arch = Annotated[
    str | None, typer.Option(metavar="SM", help="GPU architecture, such as 90. The default is this machine's.")
]
Cpu = Annotated[bool, typer.Option("--cpu", help="Leave CUDA out, even if there is a GPU.")]


def build(
    cpu: Cpu = False,
    base: Annotated[bool, typer.Option("--base", help="Build the stock pin instead of the patched tree.")] = False,
    arch: Arch = None,
) -> None:
    """Build llama.cpp's tools and libraries, and print their folder."""
    only = None if base or paths.bundle_root() else tree.selection()
    if only:
        note(f"building {only} and its dependencies alone, as last applied; `harness apply` restores the whole series")
    made = builds.ensure(base=base, cpu=cpu, arch=arch, only=only, server=True)
    if not made.cuda and not cpu:
        note("found no NVIDIA GPU, so this is a CPU build; --arch builds for another machine's GPU")
    print(made.bin)


def register(app: typer.Typer) -> None:
    """Add the commands to `app`."""
    app.command()(build)
