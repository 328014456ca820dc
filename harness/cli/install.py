"""`harness install`, `harness package` and `harness wheel`."""

from pathlib import Path
from typing import Annotated

import typer

from harness.build import install as installing
from harness.build import package as packages
from harness.build import wheel as wheels
from harness.cli.build import Cpu
from harness.source import series

Archs = Annotated[
    list[str] | None,
    typer.Option(metavar="SM", help="GPU architecture, such as 90. Repeatable. The default is all of this machine's."),
]
Folder = Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="The folder to write to.")]


def install(
    prefix: Annotated[Path, typer.Option(metavar="DIR", help="The tools go to DIR/bin. ~/.local suits most.")],
    cpu: Cpu = False,
    arch: Archs = None,
) -> None:
    """Install the patched llama-server and all other tools, with the headers, and print the tools' paths."""
    print(*installing.install(prefix.expanduser().absolute(), cpu=cpu, archs=arch or []), sep="\n")


def package(output: Folder = Path("dist"), cpu: Cpu = False, arch: Archs = None) -> None:
    """Pack an install for other machines, with its checksum, and print the archive's path."""
    print(packages.make(output.expanduser(), cpu=cpu, archs=arch or []))


def wheel(output: Folder = Path("dist"), cpu: Cpu = False, arch: Archs = None) -> None:
    """Build llama-cpp-python with the patches in it, and print the wheel's path."""
    print(wheels.make(series.load().pin, output.expanduser(), cpu=cpu, archs=arch or []))


def register(app: typer.Typer) -> None:
    """Add the commands to `app`."""
    app.command()(install)
    app.command()(package)
    app.command()(wheel)
