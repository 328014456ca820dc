"""The harness's packages are layers."""

import ast
import graphlib
import re

from harness import paths
from harness.source import series


def modules():
    return {path.relative_to(paths.PACKAGE): path.read_text() for path in paths.PACKAGE.rglob("*.py")}


def imported(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_no_package_imports_one_that_imports_it():
    uses = {}
    for path, source in modules().items():
        package = path.parts[0].removesuffix(".py")
        others = {name.split(".")[1] for name in imported(source) if name.startswith("harness.")} - {package}
        uses.setdefault(package, set()).update(others)
    assert "check" in uses["measure"]
    graphlib.TopologicalSorter(uses).prepare()


def test_the_code_names_no_toggle_and_no_patch_that_is_not_also_an_op():
    patches = series.load().patches
    names = [patch.toggle for patch in patches if patch.toggle]
    names += [patch.name for patch in patches if "-" in patch.name and patch.name not in patch.references]
    pattern = re.compile("|".join(rf"(?<![\w-]){name}(?![\w-])" for name in names))
    assert [(path, found[0]) for path, source in modules().items() if (found := pattern.search(source))] == []
