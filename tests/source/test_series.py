import re

import pytest

from harness import paths
from harness.check import sanitizer
from harness.errors import UserError
from harness.source import series, tree


def names(patches):
    return [patch.name for patch in patches]


def test_dependencies_and_dependents_are_transitive(miniature):
    with (miniature.root / "patches/series.toml").open("a") as file:
        file.write('[[patch]]\nname = "three"\ndepends = ["one"]\ntests = [{ op = "MUL_MAT", params = "n=1" }]\n')
    loaded = miniature.series()
    assert names(loaded.with_dependencies("three")) == ["base", "one", "three"]
    assert names(loaded.with_dependents("one")) == ["one", "three"]
    assert names(loaded.with_dependents("base")) == ["base", "one", "two", "three"]
    assert loaded.get("three").tests == (series.Selection("MUL_MAT", "n=1"),)


def test_an_unknown_patch_lists_the_known_ones(miniature):
    with pytest.raises(UserError, match=r"unknown patch 'tree'.*base, one, two"):
        miniature.series().get("tree")


def test_the_digest_follows_every_file(miniature):
    digests = {miniature.series().digest()}
    for path, content in miniature.files().items():
        path.write_bytes(content + b"\n")
        digests.add(miniature.series().digest())
    assert len(digests) == len(miniature.files()) + 1


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[upstream]", "[upstream", "line 1"),
        ('toggle = "ONE', 'toggel = "ONE', "unknown key 'toggel'"),
        ('name = "two"', "", "lacks the key 'name'"),
        ('name = "two"', 'name = "one"', "patch 'one' is listed twice"),
        ('name = "two"', 'name = "../two"', "may hold only"),
        ("TWO_LEGACY", "ONE_LEGACY", "toggle 'ONE_LEGACY' is listed twice"),
        ("c/two.c", "c/one.c", "file 'c/one.c' is listed twice"),
        ("c/two.c", "cuda/two.c", "not inside one of"),
        ("c/two.c", "c/three*", "matches no file"),
        ("c/two.c", "c/*.c", "'c/one.c' is listed twice"),
        ("c/two.c", "c/../../two.c", "not inside one of"),
        ('["base"]', '["two"]', "does not come before it"),
        ('["base"]', '"base"', "must be a list"),
        ('"ONE_LEGACY"', "1", "must be a string"),
        ('commit = "', 'commit = "v', "full hash"),
        ('c = "src"', 'c = "/src"', "inside the upstream tree"),
    ],
)
def test_a_mistake_is_named(miniature, old, new, message):
    miniature.edit(miniature.root / "patches/series.toml", old, new)
    with pytest.raises(UserError, match=f"series.toml: .*{message}"):
        miniature.series()


def test_drafts_join_the_series_only_when_asked_for(miniature, monkeypatch):
    for name, text in {
        "a": '[folders]\nd = "docs"\n[[patch]]\nname = "three"\ndepends = ["one"]\nfiles = ["d/x.md"]\n',
        "b": '[[patch]]\nname = "four"\n',
    }.items():
        paths.write_if_changed(miniature.root / f"patches/drafts/{name}.toml", text.encode())
    plain = tree.location(base=False)
    assert names(miniature.series().patches) == ["base", "one", "two"]
    for chosen, added in {"b": ["four"], "b, a": ["three", "four"], "all": ["three", "four"]}.items():
        monkeypatch.setenv(series.DRAFTS, chosen)
        assert names(miniature.series().patches) == ["base", "one", "two", *added]
    assert miniature.series().tree_path("d/x.md") == "docs/x.md"
    assert tree.location(base=False) != plain

    miniature.edit(miniature.root / "patches/drafts/b.toml", "four", "two")
    with pytest.raises(UserError, match=r"b.toml: the patch 'two' is listed twice"):
        miniature.series()
    monkeypatch.setenv(series.DRAFTS, "c")
    with pytest.raises(UserError, match=r"unknown draft 'c'.*a, b, all"):
        miniature.series()


def test_every_file_of_the_real_series_has_an_owner():
    real = series.load(drafts="all")
    owned = {real.source_path(file) for patch in real.patches for file in patch.files}
    assert {path for path in paths.data("ggml_kernels").rglob("*") if path.is_file()} == owned
    assert set(paths.data("patches").glob("*.patch")) == set(map(real.patch_path, real.patches))


def test_every_kernel_of_the_real_series_is_named_for_the_sanitizers():
    named = sanitizer.instrumented(series.load(drafts="all"))
    sources = "".join(path.read_text(encoding="utf-8") for path in paths.data("ggml_kernels").glob("cuda/**/*.cu*"))
    defined = re.findall(r"__global__ void (\w+)", sources)
    assert len(defined) >= len(named)
    assert [kernel for kernel in defined if not kernel.startswith(named)] == []
