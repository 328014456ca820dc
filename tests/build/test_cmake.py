import itertools
import re
import shutil
from types import SimpleNamespace

import pytest

from harness import paths
from harness.build import builds, cmake
from harness.errors import UserError
from harness.source import export, tree


def build(project, *, base=False):
    """Build the miniature's backend, and return the log of what that took."""
    checkout = tree.stock(project.series().pin) if base else tree.apply(project.series())
    folder = builds.configured(checkout, None, None)
    folder.build(["ggml-cpu"])
    return folder.log.read_text()


def compiled(log):
    return set(re.findall(r"Building C object .*/(\w+\.c)\.o", log))


def test_only_what_changed_is_configured_and_compiled(applied):
    assert compiled(build(applied)) == {"core.c", "one.c", "two.c"}
    assert "no work to do" in build(applied)

    applied.edit(applied.root / "ggml_kernels/c/shared.h", "1", "2")
    log = build(applied)
    assert compiled(log) == {"one.c"}
    assert "$ cmake" not in log

    (applied.root / "ggml_kernels/c/new.c").write_text("int fresh;\n")
    applied.edit(applied.root / "patches/series.toml", '"c/two.c"', '"c/two.c", "c/new.c"')
    assert compiled(build(applied)) == {"new.c"}


def test_the_first_compiler_error_is_quoted_and_the_next_build_recovers(applied):
    source = applied.root / "ggml_kernels/c/two.c"
    applied.edit(source, "2", "undeclared")
    with pytest.raises(UserError, match=r"(?s)^the build failed:\n\S.*two\.c:1:\d+: error: .*undeclared.*build\.log$"):
        build(applied)
    applied.edit(source, "undeclared", "2")
    assert "two.c" in compiled(build(applied))


@pytest.mark.skipif(not shutil.which("ccache"), reason="needs ccache")
def test_the_stock_build_shares_the_compile_cache(applied, tmp_path, monkeypatch):
    monkeypatch.delenv("CCACHE_DIR", raising=False)
    monkeypatch.setenv("CMAKE_C_COMPILER_LAUNCHER", "ccache")
    for name in ("one", "two"):
        (applied.root / f"patches/{name}.patch").write_text(f"Subject: add {name}, with no hook\n")
    build(applied)
    monkeypatch.setenv("CCACHE_STATSLOG", str(tmp_path / "stats"))
    assert compiled(build(applied, base=True)) == {"core.c"}
    assert re.search(r"core\.c\n\w+_cache_hit", (tmp_path / "stats").read_text())


@pytest.mark.skipif(not shutil.which("ccache"), reason="needs ccache")
def test_an_edit_that_only_one_target_sees_is_compiled(applied, tmp_path, monkeypatch):
    """nvcc preprocesses for one of its targets, and compiles for all."""
    compiler = tmp_path / "cc"
    compiler.write_text('#!/bin/sh\ncase " $* " in *" -E "*) exec cc "$@";; esac\nexec cc -DOTHER_TARGET "$@"\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CC", str(compiler))
    monkeypatch.setenv("CMAKE_C_COMPILER_LAUNCHER", "ccache")
    monkeypatch.delenv("CCACHE_DIR", raising=False)
    for text in ("first text", "other text"):
        (applied.root / "ggml_kernels/c/two.c").write_text(f'#ifdef OTHER_TARGET\nchar two[] = "{text}";\n#endif\n')
        build(applied)
        (made,) = paths.home().rglob("two.c.o")
        assert text.encode() in made.read_bytes()


@pytest.mark.parametrize(
    "error",
    [
        'fwht.cu(12): error: identifier "n" is undefined',
        'fwht.cu(12): error #177-D: variable "n" was declared but never referenced',
        "ptxas error   : Entry function 'f' uses too much shared data",
        "nvcc fatal   : Unsupported gpu architecture 'compute_10'",
        "main.cpp:(.text+0x5): undefined reference to `f()'",
        "CMake Error at CMakeLists.txt:3 (add_library):",
    ],
)
def test_each_tools_error_is_found(error):
    noise = ["[1/9] Building CXX object error.cpp.o", "FAILED: a.o", "nvcc -Werror=implicit-int -c a.cu"]
    assert (
        cmake.first_error([*noise, error, "  detail", "[3/9] Building", "b.c:1:1: error: later"])
        == f"{error}\n  detail"
    )


def test_a_backend_that_could_not_be_loaded_fails_the_build(applied):
    applied.edit(applied.tree / "CMakeLists.txt", "STATIC", "MODULE")
    applied.git("commit", "-qa", "--fixup", "HEAD")
    export.export(applied.series())
    build(applied)
    (applied.root / "ggml_kernels/c/two.c").write_text(
        "int never_written(void);\nint two(void) { return never_written(); }\n"
    )
    with pytest.raises(UserError, match=r"undefined reference to .never_written"):
        build(applied)


def test_progress_says_how_long_is_left_at_the_pace_so_far(applied, monkeypatch, capsys):
    folder = builds.configured(tree.apply(applied.series()), None, None)
    clock = itertools.count(step=300)
    monkeypatch.setattr(cmake, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    folder.run(["echo", "[10/130] Building"])
    assert "[10/130] Building (about 60 min left)" in capsys.readouterr().err


def test_an_interrupted_build_goes_on_where_it_was(applied, tmp_path, monkeypatch):
    launcher = tmp_path / "launcher"
    launcher.write_text(f'#!/bin/sh\ncase $* in *two.c) rm "{tmp_path}/once" && kill -INT $PPID $$;; esac\nexec "$@"\n')
    launcher.chmod(0o755)
    (tmp_path / "once").touch()
    monkeypatch.setenv("CMAKE_C_COMPILER_LAUNCHER", str(launcher))
    monkeypatch.setenv("CMAKE_BUILD_PARALLEL_LEVEL", "1")
    with pytest.raises(UserError, match="interrupted"):
        build(applied)
    assert compiled(build(applied)) == {"two.c"}
