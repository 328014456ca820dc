"""`harness build`, `harness bundle` and `harness doctor`."""

from pathlib import Path
from typing import Annotated

import typer
from tabulate import tabulate

from harness.build import builds, gpu, strict
from harness.build import bundle as bundling
from harness.build.doctor import examine
from harness.errors import CheckFailed
from harness.pr.lint import compile_fixes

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
    print(builds.as_applied(base=base, cpu=cpu, arch=arch).bin)


def bundle(
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="FILE", dir_okay=False, help="The default is dist/ggml-kernels-ARCH.tar.xz."
        ),
    ] = None,
    arch: Arch = None,
    base: Annotated[bool, typer.Option("--base", help="Carry the stock build too, for `ab --base`.")] = False,
    cpu: Cpu = False,
    as_ampere: Annotated[
        bool, typer.Option("--as-ampere", help="Make a later GPU run the kernels that sm_86 and sm_89 would.")
    ] = False,
) -> None:
    """Pack the builds and the harness for a GPU box with no network, git or compiler, and print the archive's path."""
    print(bundling.make(output, arch=arch, base=base, cpu=cpu, as_ampere=as_ampere))


def lint(
    arch: Annotated[
        list[str] | None, typer.Option(metavar="SM", help="Repeat it for several. The default is 75 and 90.")
    ] = None,
    only: Annotated[
        str | None, typer.Option(metavar="PATCH", help="Compile this patch with its dependencies alone.")
    ] = None,
    fixes: Annotated[bool, typer.Option("--fixes", help="Compile each fix of patches/fixes/ instead.")] = False,
) -> None:
    """Compile the files that the series adds or touches, with warnings as errors. Needs no GPU."""
    archs = [gpu.parse_arch(each) for each in arch or ("75", "90")]
    files = compile_fixes(archs, only) if fixes else strict.compile_all(archs, only)
    cuda = sum(file.suffix == ".cu" for file in files)
    print(f"no warning in {cuda} CUDA files for sm_{', sm_'.join(archs)}, nor in {len(files) - cuda} host files")


def doctor() -> None:
    """Show what this machine has and lacks, with the command that mends each gap."""
    findings = examine()
    rows = [(each.subject, each.status, f"{each.detail}\n{each.remedy}".strip()) for each in findings]
    print(tabulate(rows, tablefmt="plain", disable_numparse=True))
    if missing := [each.subject for each in findings if each.status == "missing"]:
        raise CheckFailed(f"this machine is not ready: {', '.join(missing)}. The remedies are above.")


def register(app: typer.Typer) -> None:
    """Add the commands to `app`."""
    app.command()(doctor)
    app.command()(build)
    app.command()(lint)
    app.command()(bundle)
