"""`harness build`, `harness bundle` and `harness doctor`."""

from pathlib import Path
from typing import Annotated

import typer
from tabulate import tabulate

from harness import outputs, paths
from harness.build import builds, gpu, strict
from harness.build import bundle as bundling
from harness.build.doctor import examine
from harness.console import note
from harness.errors import CheckFailed, UserError
from harness.pr.lint import compile_fixes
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
        note(builds.NO_GPU)
    print(made.bin)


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
) -> None:
    """Pack the builds and the harness for a GPU box with no network, git or compiler, and print the archive's path."""
    if paths.bundle_root():
        raise UserError("a bundle cannot make another. Run this command in a checkout of ggml-kernels.")
    arch = builds.choose_arch(cpu=cpu, arch=arch)
    if arch is None and not cpu:
        raise UserError("this machine has no NVIDIA GPU. Name the box's with --arch, such as --arch 90 for an H100.")
    output = output or Path("dist", f"ggml-kernels-{'cpu' if cpu else f'sm{arch}'}.tar.xz")
    outputs.require_replaceable(output, outputs.is_tar_of(f"{bundling.FOLDER}/builds/"), "a bundle")
    output.parent.mkdir(parents=True, exist_ok=True)
    with paths.cache_lock():
        carried = {"patched": builds.ensure(cpu=cpu, arch=arch)}
        if base:
            carried["base"] = builds.ensure(base=True, cpu=cpu, arch=arch)
        note("packing")
        bundling.write(output, carried)
    note(
        f"{output.stat().st_size / 2**20:.1f} MiB. On the box: unpack it with tar, then {bundling.FOLDER}/run.sh --help"
    )
    print(output)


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
