"""`harness explain`."""

from typing import Annotated

import typer

from harness.cli.build import Arch
from harness.explain import command


def explain(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A GGUF file, or a shape such as llama-8b-q4_k_m.")],
    arch: Arch = None,
) -> None:
    """Say which patches apply to a model on a card, and what to expect. Needs no build and no GPU."""
    command.run(model, arch)


def register(app: typer.Typer) -> None:
    """Add the `explain` command."""
    app.command()(explain)
