"""`harness eval`, `harness capture` and `harness quality`, from their options to their results."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from harness import outputs, paths
from harness.attention import config, evaluate, quality, quality_result, result
from harness.attention.model import Model, Text
from harness.build import builds, gpu
from harness.build.builds import Build
from harness.console import note
from harness.errors import UserError, resumable
from harness.models import inspect
from harness.source import tree


@dataclass(frozen=True)
class Problems:
    """What takes the place of eval/eval.toml."""

    shapes: list[str] | None
    types: list[str] | None
    inputs: list[str] | None
    queries: int | None
    trials: int | None
    heads: str | None = None
    causal: bool = False

    def layouts(self, extent: config.Extent) -> list[config.Layout]:
        shapes = list(map(evaluate.parse_shape, self.shapes)) if self.shapes else extent.shapes
        heads, kv_heads = evaluate.parse_heads("1" if self.heads is None else self.heads)
        own = [config.Layout(shape, heads, kv_heads, self.causal, self.queries) for shape in shapes]
        return own if self.shapes or self.queries or self.heads or self.causal else own + extent.prompts


@dataclass(frozen=True)
class Decoding:
    """What takes the place of eval/quality.toml."""

    texts: list[Path]
    tokens: int | None
    steps: int | None
    cache: str | None
    budgets: list[str]
    prompt: bool = False


def run_evaluation(chosen: Problems, *, cpu: bool, full: bool, output: Path | None, resume: bool) -> result.Result:
    data = config.evaluation()
    precheck = not full and (cpu or gpu.detect() is None)
    extent = data.precheck if precheck else data
    trials = chosen.trials or extent.trials
    jobs = evaluate.plan(chosen.layouts(extent), chosen.types or data.types, chosen.inputs or data.inputs, trials)
    evaluate.validate(data.setting)
    if resume and not output:
        raise UserError("--resume needs the result to add to. Name it with -o.")
    path = output or outputs.dated("eval", ".json")
    if not resume:
        outputs.require_new(path, "Pass --resume to add to it, or name another file.")
    earlier = result.load(path) if resume else None
    with paths.cache_lock(), resumable(path):
        outcome = evaluate.run(_build(cpu), jobs, data, path, precheck=precheck, earlier=earlier)
    note(f"wrote {path}")
    return outcome


def capture(model: Path, output: Path, text: Path | None, tokens: int, *, cpu: bool, threads: int | None) -> None:
    info = inspect.validate(model)
    outputs.require_new(output)
    prompt = Text.read(text) if text else _upstream_text(config.quality().texts[0])
    source = f"{model.name}{', random weights,' if info.random_weights else ''} on {prompt.name}"
    with paths.cache_lock():
        captured = Model(builds.add_text_decoder(_build(cpu)), model, threads).capture(prompt, tokens, source)
    captured.save(output)
    note(f"{len(captured.heads)} heads, for --shape {tokens},{captured.heads.shape[-1]}")


def run_quality(
    models: Sequence[Path], chosen: Decoding, *, cpu: bool, threads: int | None, output: Path | None
) -> quality_result.Result:
    for model in models:
        inspect.validate(model)
    data = config.quality()
    own = [Text.read(file, str(file)) for file in dict.fromkeys(chosen.texts)]
    texts = own or list(map(_upstream_text, data.texts))
    filler = own[0] if own else _upstream_text(data.retrieval.text)
    data = replace(
        data,
        tokens=chosen.tokens or data.tokens,
        steps=chosen.steps or data.steps,
        cache=chosen.cache or data.cache,
        prompt=chosen.prompt or data.prompt,
        texts=[each.name for each in texts],
        retrieval=replace(data.retrieval, text=filler.name),
    )
    data = replace(data, max_kl=data.targets(chosen.budgets) or data.max_kl)
    path = output or outputs.dated("quality", ".json")
    outputs.require_replaceable(
        path, lambda old: not quality_result.load(old).finished, "an unfinished test of quality"
    )
    with paths.cache_lock():
        build = builds.add_text_decoder(_build(cpu))
        outcome = quality.run([Model(build, model, threads) for model in models], texts, filler, data, path)
    note(f"wrote {path}")
    return outcome


def _build(cpu: bool) -> Build:
    return builds.ensure(cpu=cpu, targets=["llama"])


def _upstream_text(name: str) -> Text:
    if paths.bundle_root():
        raise UserError("a bundle does not carry the default texts. Name one with --text.")
    return Text.read(tree.stock_tree() / name, name)
