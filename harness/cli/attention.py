"""`harness eval`, `harness capture` and `harness quality`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from harness import paths
from harness.attention import build, config, evaluate, quality, result
from harness.attention.model import Model, Text
from harness.build import gpu
from harness.cli.measure import dated
from harness.cli.report import draw, show
from harness.console import note
from harness.errors import UserError
from harness.models import inspect
from harness.source import tree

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
) -> None:
    """Compare transformed with exact attention: error, latency, memory and score. With no GPU, a CPU precheck."""
    data = config.evaluation()
    precheck = not full and (cpu or gpu.detect() is None)
    extent = data.precheck if precheck else data
    shapes = list(map(evaluate.parse_shape, shape)) if shape else extent.shapes
    jobs = evaluate.plan(shapes, type or data.types, inputs or data.inputs, trials or extent.trials, queries)
    evaluate.validate(data.setting)
    if not resume:
        path, earlier = _new_file(output, "eval", "Pass --resume to add to it, or name another file."), None
    elif output:
        path, earlier = output, result.load(output)
    else:
        raise UserError("--resume needs the result to add to. Name it with -o.")
    with paths.cache_lock():
        outcome = evaluate.run(build.ensure(cpu=cpu), jobs, data, path, precheck=precheck, earlier=earlier)
    note(f"wrote {path}")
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
    """Save Q, K and V of one head in each layer of a model, as inputs for `harness eval`."""
    info, path = inspect.validate(model), _new_file(output, "capture")
    prompt = Text.read(text) if text else _upstream_text(config.quality().texts[0])
    source = f"{model.name}{', random weights,' if info.random_weights else ''} on {prompt.name}"
    with paths.cache_lock():
        made = build.ensure(cpu=cpu)
        build.add_driver(made)
        captured = Model(made, model, threads).capture(prompt, tokens, source)
    captured.save(path)
    note(f"{len(captured.heads)} heads, for --shape {tokens},{captured.heads.shape[-1]}")
    print(path)


def quality_command(
    models: Annotated[list[Path], typer.Argument(metavar="MODEL.gguf...")],
    text: Annotated[list[Path] | None, typer.Option(metavar="FILE", help="Instead of upstream's. Repeatable.")] = None,
    tokens: Annotated[int | None, typer.Option(min=3, metavar="N", help="The length of the context.")] = None,
    steps: Annotated[int | None, typer.Option(min=2, metavar="N", help="How many of those are decoded.")] = None,
    cpu: Cpu = False,
    threads: Threads = None,
    output: Output = None,
    cache: Annotated[str | None, typer.Option(metavar="f16|q8_0", help="The type of the KV cache.")] = None,
) -> None:
    """Measure a model's KL divergence from exact attention at each budget, and its retrieval of several keys."""
    for model in models:
        inspect.validate(model)
    data = config.quality()
    own = [Text.read(file, str(file)) for file in dict.fromkeys(text or ())]
    texts = own or list(map(_upstream_text, data.texts))
    filler = own[0] if own else _upstream_text(data.retrieval.text)
    data = replace(data, tokens=tokens or data.tokens, steps=steps or data.steps, cache=cache or data.cache)
    data = replace(data, texts=[each.name for each in texts], retrieval=replace(data.retrieval, text=filler.name))
    path = _new_file(output, "quality")
    with paths.cache_lock():
        made = build.ensure(cpu=cpu)
        build.add_driver(made)
        outcome = quality.run([Model(made, model, threads) for model in models], texts, filler, data, path)
    note(f"wrote {path}")
    show(outcome)


def _upstream_text(name: str) -> Text:
    if paths.bundle_root():
        raise UserError("a bundle does not carry the default texts. Name one with --text.")
    return Text.read(tree.stock_tree() / name, name)


def _new_file(output: Path | None, kind: str, remedy: str = "Name another file.") -> Path:
    path = output or dated(kind, ".json")
    if path.exists():
        raise UserError(f"{path} exists. {remedy}")
    return path


def register(app: typer.Typer) -> None:
    """Add the `eval`, `capture` and `quality` commands."""
    app.command("eval")(eval_command)
    app.command("capture")(capture_command)
    app.command("quality")(quality_command)
