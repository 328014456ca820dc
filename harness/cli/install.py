"""`harness install` and `harness wheel`."""

from pathlib import Path
from typing import Annotated

import typer

from harness.build import install as installing
from harness.build import wheel as wheels
from harness.cli.build import Arch, Cpu
from harness.source import series


def install(
    prefix: Annotated[Path, typer.Option(metavar="DIR", help="The tools go to DIR/bin. ~/.local suits most.")],
    cpu: Cpu = False,
    arch: Arch = None,
) -> None:
    """Install the patched llama-server, llama-cli and llama-bench, and print their paths."""
    print(*installing.install(prefix.expanduser().absolute(), cpu=cpu, arch=arch), sep="\n")


def wheel(
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="The wheel's folder.")] = Path("dist"),
    cpu: Cpu = False,
    arch: Arch = None,
) -> None:
    """Build llama-cpp-python with the patches in it, and print the wheel's path."""
    print(wheels.make(series.load().pin, output.expanduser(), cpu=cpu, arch=arch))


def register(app: typer.Typer) -> None:
    """Add the commands to `app`."""
    app.command()(install)
    app.command()(wheel)
