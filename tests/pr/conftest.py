"""The miniature project with a small `test-backend-ops`, an op with a fault, and a way to run `harness pr` on it."""

import re
from dataclasses import dataclass
from pathlib import Path

import pytest

from harness import paths
from harness.build import gpu
from harness.cli.main import main
from harness.source import series, tree

TOOL = r"""#include <stdio.h>
#include <string.h>
int half(int);
static int failed;
static const char * params = "";
static void test(const char * name, int input, int expected) {
    if (!strstr(name, params)) return;
    const int passed = half(input) == expected;
    failed |= !passed;
    printf("%sINSERT INTO test_backend_ops (op_name, op_params, supported, passed, error_message) "
           "VALUES ('HALF', '%s', '1', '%d', '');\n", passed ? "" : "ERR = 1 ", name, passed);
}
int main(int argc, char ** argv) {
    if (argc > 9) params = argv[9];
    test("n=4", 4, 2);
    // more cases
    return failed;
}
"""
OP = "#include <stdlib.h>\nint half(int n) {\n    if (n > 99) abort();\n    return n >> 1;\n}\n"
UPSTREAM_FILES = {
    "tests/ops.c": TOOL,
    "src/half.c": OP,
    "ggml/include/ggml.h": "enum ggml_op {\n    GGML_OP_HALF,\n};\n",
    "ggml/src/ggml-cuda/half.cu": "int half;\n",
    "docs/ops.md": "| HALF |\n",
    "docs/ops/CUDA.csv": '"HALF"\n',
}
TARGET = "add_executable(test-backend-ops tests/ops.c src/half.c)\n"
TARGET += "set_target_properties(test-backend-ops PROPERTIES RUNTIME_OUTPUT_DIRECTORY bin)\n"


@dataclass
class Outcome:
    status: int
    out: str
    err: str
    folder: Path

    def of(self, item: str) -> str:
        """The status that the summary gives an item."""
        return re.search(rf"^{re.escape(item)}  +(.*?)(  |$)", self.out, re.M)[1]

    def page(self, name: str = "evidence.md") -> str:
        return re.sub(" +", " ", (self.folder / name).read_text())


@pytest.fixture
def project(miniature, monkeypatch):
    upstream, old = miniature.upstream, miniature.series().pin.commit
    for name, text in UPSTREAM_FILES.items():
        paths.write_if_changed(upstream / name, text.encode())
    miniature.edit(upstream / "CMakeLists.txt", "file(GLOB", f"{TARGET}file(GLOB")
    miniature.git("add", ".", cwd=upstream)
    miniature.git("commit", "-qm", "an op and its test", cwd=upstream)
    toml = miniature.root / "patches/series.toml"
    miniature.edit(toml, old, miniature.git("rev-parse", "HEAD", cwd=upstream))
    miniature.edit(toml, 'files = ["c/two.c"]', 'files = ["c/two.c"]\nops = ["TWO"]\nkernels = ["two_rows"]')
    load = series.load
    monkeypatch.setattr(series, "load", lambda root=miniature.root: load(root))
    monkeypatch.setattr(gpu, "detect", lambda: None)
    tree.apply(miniature.series(), upstream=str(upstream))
    return miniature


@pytest.fixture
def pr(project, tmp_path, capsys):
    def run(*args) -> Outcome:
        folder = tmp_path / f"pack é {len(list(tmp_path.iterdir()))}"
        capsys.readouterr()
        with pytest.raises(SystemExit) as ending:
            main(["pr", "-o", str(folder), *map(str, args)])
        return Outcome(ending.value.code, *capsys.readouterr(), folder)

    return run


@pytest.fixture
def add_fix(project):
    """Writes the fix `odd` from edits to the miniature upstream, each a path, a text and its replacement."""

    def add(*edits, params="n="):
        for path, old, new in edits:
            project.edit(project.upstream / path, old, new)
        diff = project.git("diff", cwd=project.upstream)
        project.git("checkout", "-q", ".", cwd=project.upstream)
        files = {
            "odd.patch": f"Subject: round towards zero\n\n{diff}\n",
            "fixes.toml": f'[[patch]]\nname = "odd"\ntests = [{{ op = "HALF", params = "{params}" }}]\n',
        }
        for name, text in files.items():
            paths.write_if_changed(
                project.root / "patches/fixes" / name, text.replace("\n", "\r\n").encode("utf-8-sig")
            )

    return add
