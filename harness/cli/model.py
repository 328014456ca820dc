"""`harness model synth` and `harness model fold`."""

from pathlib import Path
from typing import Annotated

import typer

from harness.models import fold, shapes, synth


def synth_command(
    shape: Annotated[str, typer.Argument(help="A shape of models/*.toml, such as llama-8b-q4_k_m, 9b or tiny.")],
    folded: Annotated[bool, typer.Option("--folded", help="Make it a Hadamard-folded model.")] = False,
    lora: Annotated[bool, typer.Option("--lora", help="Write a LoRA adapter for the model instead.")] = False,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Write it here, not to the cache.")] = None,
) -> None:
    """Write a random-weight GGUF of a real shape, and print its path."""
    chosen = shapes.get(shape)
    if folded:
        chosen = shapes.get(chosen.name + shapes.FOLDED_SUFFIX)
    if output:
        synth.write_to(chosen, output, lora=lora)
    else:
        output = (synth.ensure_lora if lora else synth.ensure)(chosen.spec)
    print(output)


def fold_command(
    source: Annotated[Path, typer.Argument(metavar="IN.gguf", help="An F16, BF16 or F32 model.")],
    target: Annotated[Path, typer.Argument(metavar="OUT.gguf", help="The folded model to write.")],
    block: Annotated[
        int | None,
        typer.Option(help="The transform's width. By default the largest power of two up to 1024 that fits."),
    ] = None,
) -> None:
    """Fold signs and the Hadamard matrix into a model's weights, and print the new file's path."""
    fold.fold(source, target, block)
    print(target)


def register(app: typer.Typer) -> None:
    """Add the `model` commands."""
    model = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Make GGUF models.")
    model.command("synth")(synth_command)
    model.command("fold")(fold_command)
    app.add_typer(model, name="model")
