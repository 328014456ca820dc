"""`harness explain`, from its options to its table."""

import shlex

from tabulate import tabulate

from harness.build import builds
from harness.console import printable
from harness.errors import UserError
from harness.explain import published
from harness.measure.model_source import ModelSource
from harness.models import conditions
from harness.models.conditions import Conditions
from harness.models.facts import Facts
from harness.source import series


def _verdict(needs: Conditions | None, model: Facts, arch: str) -> tuple[str, str]:
    if needs is None:
        return "unknown", "patches/conditions/ has no file for it"
    if objection := needs.objection(model, arch):
        return "no", objection
    return (f"with {needs.only_with}" if needs.only_with else "yes"), needs.helps


def _coverage(applying: list[Conditions], model: Facts) -> str:
    read, total = model.read_by_a_token(), model.bytes_a_token()
    ours = {weights for needs in applying if needs.takes(1) for weights in needs.weights(model)}
    share = sum(read[weights] for weights in ours) / total if total else 0
    rest = sorted({weights.type for weights in read.keys() - ours if weights.dims > 1})
    return f"A token reads {total / 1e6:,.0f} MB of weights, and our products would read {share:.1%} of them." + (
        f" The other matrices are in {', '.join(rest)}." if rest else ""
    )


def run(text: str, arch: str | None) -> None:
    """Print whether each patch that a user can notice applies, and what to expect of those that do."""
    if (arch := builds.choose_arch(cpu=False, arch=arch)) is None:
        raise UserError("this machine has no NVIDIA GPU. Name a card with --arch, such as --arch 89 for an RTX 4090.")
    source, patches = ModelSource.parse(text), series.load()
    model = Facts.of_file(source.path) if source.path else Facts.of_shape(source.name)
    needs = {each.name: conditions.load(patches, each.name) for each in patches.patches if each.toggle or each.kernels}

    print(
        printable(f"{source.name} ({model.arch}, mostly {model.main_type()}) on sm_{arch}, with all layers on the GPU")
    )
    rows = [(name, *_verdict(each, model, arch)) for name, each in needs.items()]
    print(f"\n{tabulate(rows, ['Patch', 'Applies', 'To what, or why not'])}\n")
    print(_coverage([each for each in needs.values() if each and not each.objection(model, arch)], model))
    print(published.nearest(model))
    print(printable(f"To measure this model on your card: {shlex.join(['harness', 'ab', '--legacy', '-m', text])}"))
