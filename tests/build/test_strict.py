import re

import pytest

from harness.build import builds, strict
from harness.errors import CheckFailed
from harness.source import tree


def compile_alone(project, only):
    checkout = tree.apply(project.series(), only=only)
    return [file.name for file in strict.compile_changed(checkout, builds.configured(checkout, None, None), [])]


@pytest.fixture(autouse=True)
def _compile_commands(monkeypatch):
    monkeypatch.setenv("CMAKE_EXPORT_COMPILE_COMMANDS", "ON")  # Upstream's CMakeLists.txt sets this.


def test_a_patch_that_leans_on_one_that_it_does_not_name_fails_alone(applied):
    assert compile_alone(applied, "two") == ["core.c", "two.c"]
    applied.edit(applied.root / "patches/two.patch", "int hook_two;", "int *hook_two = &hook_one;")
    assert compile_alone(applied, None) == ["core.c", "one.c", "two.c"]
    with pytest.raises(CheckFailed, match=r"(?s)core\.c fails for the host.*hook_one"):
        compile_alone(applied, "two")


def test_a_warning_in_a_host_file_fails(applied):
    (applied.root / "ggml_kernels/c/two.c").write_text("char two = 1000;\n")
    with pytest.raises(CheckFailed, match=r"(?s)two\.c fails for the host.*overflow"):
        compile_alone(applied, "two")


def test_a_source_outside_the_build_is_left_out_only_if_it_is_upstreams(applied, capsys):
    checkout = tree.apply(applied.series(), only="two")

    def compile_only(name):
        text = (checkout.path / "CMakeLists.txt").read_text()
        (checkout.path / "CMakeLists.txt").write_text(re.sub(r"src/\S*\.c", f"src/{name}", text))
        checkout.git("add", "CMakeLists.txt")
        return [file.name for file in strict.compile_changed(checkout, builds.configured(checkout, None, None), [])]

    assert compile_only("two.c") == ["two.c"]
    assert "not compiling core.c" in capsys.readouterr().err
    with pytest.raises(CheckFailed, match=r"two\.c is no part of the build"):
        compile_only("core.c")


def test_compiling_nothing_is_no_pass(applied):
    with pytest.raises(CheckFailed, match="nothing was compiled"):
        compile_alone(applied, "base")


def test_a_changed_header_is_compiled_through_one_file_that_includes_it(tmp_path):
    texts = {
        "a.cpp": '#include "graph.h"\n#include "models/common.h"\n#include "ours/cases.inc"\n',
        "b.cpp": '#include "common.h"\n',
        "graph.cpp": '#include "graph.h"\n',
        "tests.cpp": '#include "ours/cases.inc"\n',
    }
    for name, text in texts.items():
        (tmp_path / name).write_text(text)

    def affected(*changed):
        found = strict.affected_sources({tmp_path / name for name in changed}, [tmp_path / name for name in texts])
        return [file.name for file in found]

    assert affected("graph.h") == ["graph.cpp"]
    assert affected("common.h") == ["a.cpp"]
    assert affected("tests.cpp", "ours/cases.inc", "README.md") == ["tests.cpp"]
