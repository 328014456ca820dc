"""`harness eval`, `harness capture` and `harness quality`."""

from pathlib import Path
from typing import Annotated

import typer

from harness.attention import command
from harness.report.command import draw, show

Cpu = Annotated[bool, typer.Option("--cpu", help="Run on the CPU even if there is a GPU.")]
Output = Annotated[Path | None, typer.Option("--output", "-o", help="The result file, if not in results/.")]
Threads = Annotated[int | None, typer.Option(min=1, max=512, metavar="N", help="The default is one a core.")]


def eval_command(
    shape: Annotated[list[str] | None, typer.Option(metavar="N,D,N2,D2", help="Or N,D alone. Repeatable.")] = None,
    type: Annotated[list[str] | None, typer.Option(metavar="f16|f32", help="Of K and V. Repeatable.")] = None,
    inputs: Annotated[
        list[str] | None, typer.Option(metavar="uniform|normal|FILE", help="FILE is a capture. Repeatable.")
    ] = None,
    queries: Annotated[int | None, typer.Option(min=1, metavar="N", help="Only the last N queries.")] = None,
    trials: Annotated[int | None, typer.Option(min=1, metavar="N", help="Seeded trials of each setting.")] = None,
    cpu: Cpu = False,
    full: Annotated[bool, typer.Option("--full", help="On the CPU, run all of it, not the precheck.")] = False,
    output: Output = None,
    resume: Annotated[bool, typer.Option("--resume", help="Add the problems that the file of -o lacks.")] = False,
    plots: Annotated[Path | None, typer.Option(metavar="DIR", help="Draw error against latency here.")] = None,
    heads: Annotated[str | None, typer.Option(metavar="Q/KV", help="Such as 32/8. The default is one.")] = None,
    causal: Annotated[bool, typer.Option("--causal", help="Hide the rows after each query's own.")] = False,
) -> None:
    """Compare transformed with exact attention: error, latency, memory and score. With no GPU, a CPU precheck."""
    problems = command.Problems(shape, type, inputs, queries, trials, heads, causal)
    outcome = command.run_evaluation(problems, cpu=cpu, full=full, output=output, resume=resume)
    if plots:
        draw(outcome, plots)
    show(outcome)


def capture_command(
    model: Annotated[Path, typer.Argument(metavar="MODEL.gguf")],
    output: Annotated[Path, typer.Argument(metavar="OUT.npz")],
    text: Annotated[Path | None, typer.Option(metavar="FILE", help="The default is a page of upstream's.")] = None,
    tokens: Annotated[int, typer.Option(min=1, metavar="N", help="How many rows to capture.")] = 4096,
    cpu: Cpu = False,
    threads: Threads = None,
) -> None:
    """Save Q, K, V and the mask of one head in each layer of a model, as inputs for `harness eval`."""
    command.capture(model, output, text, tokens, cpu=cpu, threads=threads)
    print(output)


def quality_command(
    models: Annotated[list[Path], typer.Argument(metavar="MODEL.gguf...")],
    text: Annotated[list[Path] | None, typer.Option(metavar="FILE", help="Instead of upstream's. Repeatable.")] = None,
    tokens: Annotated[int | None, typer.Option(min=3, metavar="N", help="The length of the context.")] = None,
    steps: Annotated[int | None, typer.Option(min=2, metavar="N", help="How many of those are decoded.")] = None,
    cpu: Cpu = False,
    threads: Threads = None,
    output: Output = None,
    cache: Annotated[str | None, typer.Option(metavar="f16|q8_0", help="The type of the KV cache.")] = None,
    budget: Annotated[
        list[str] | None, typer.Option(metavar="SHARE", help="Such as 1/16, instead of 1/8 and 1/4. Repeatable.")
    ] = None,
    prompt: Annotated[bool, typer.Option("--prompt", help="Also measure --attn-transform-prompt.")] = False,
) -> None:
    """Measure a model's KL divergence from exact attention at each budget, and its retrieval of several keys."""
    decoding = command.Decoding(text or [], tokens, steps, cache, budget or [], prompt)
    show(command.run_quality(models, decoding, cpu=cpu, threads=threads, output=output))


def register(app: typer.Typer) -> None:
    """Add the `eval`, `capture` and `quality` commands."""
    app.command("eval")(eval_command)
    app.command("capture")(capture_command)
    app.command("quality")(quality_command)
