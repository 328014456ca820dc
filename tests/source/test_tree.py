import codecs
import hashlib
import os
import shutil
import tarfile

import pytest

from harness import paths
from harness.errors import UserError
from harness.source import commits, gguf_py, series, tree


def mtimes(folder):
    return {path.name: path.stat().st_mtime_ns for path in folder.glob("src/*")}


def test_one_commit_a_patch(applied):
    assert applied.git("log", "--format=%s").splitlines() == ["add two", "add one", "add what is shared", "the pin"]
    assert applied.git("show", "--format=", "--name-only", "HEAD~1").split() == ["src/core.c", "src/one.c"]
    assert "int line_10;\nint hook_one;\n" in (applied.tree / "src/core.c").read_text()


def test_hashes_depend_on_neither_the_cache_nor_the_users_git(applied, tmp_path, monkeypatch):
    config = tmp_path / "gitconfig"
    config.write_text("[core]\nautocrlf = true\n[commit]\ngpgsign = true\n[i18n]\ncommitEncoding = latin1\n")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(config))
    monkeypatch.setenv("GIT_AUTHOR_NAME", "Someone Else")
    monkeypatch.setenv("GGML_KERNELS_HOME", str(tmp_path / "other"))
    other = tree.apply(applied.series(), upstream=applied.upstream.as_uri())
    assert other.head == applied.git("rev-parse", "HEAD")
    assert (other.path / "src/core.c").read_bytes() == (applied.tree / "src/core.c").read_bytes()


@pytest.mark.parametrize("setting", ["protocol", "hash", "old git"])
def test_the_pin_is_fetched_as_on_a_clean_machine(applied, tmp_path, monkeypatch, setting):
    (tmp_path / ".gitconfig").write_text('[core]\nautocrlf = true\n[protocol "file"]\nallow = never\n')
    if setting == "protocol":
        monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / ".gitconfig"))
    elif setting == "hash":
        monkeypatch.setenv("GIT_DEFAULT_HASH", "sha256")
    else:
        (tmp_path / "git").write_text(f'#!/bin/sh\nunset GIT_CONFIG_GLOBAL\nexec {shutil.which("git")} "$@"\n')
        (tmp_path / "git").chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
        monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("GGML_KERNELS_HOME", str(tmp_path / "other"))
    other = tree.apply(applied.series(), upstream=str(applied.upstream))
    assert other.head == applied.git("rev-parse", "HEAD")
    assert (other.path / "src/core.c").read_bytes() == (applied.tree / "src/core.c").read_bytes()


def test_crlf_and_a_byte_order_mark_change_nothing(applied):
    head, digest = applied.git("rev-parse", "HEAD"), applied.series().digest()
    for path, content in applied.files().items():
        path.write_bytes(codecs.BOM_UTF8 + content.replace(b"\n", b"\r\n"))
    assert tree.apply(applied.series()).head == head
    assert applied.series().digest() == digest


def test_an_edit_touches_that_file_alone(applied):
    before = mtimes(applied.tree)
    applied.edit(applied.root / "ggml_kernels/c/one.c", "SHARED;", "SHARED + 1;")
    tree.apply(applied.series())
    assert {name for name, time in mtimes(applied.tree).items() if time != before[name]} == {"one.c"}


def test_only_takes_a_patch_and_its_dependencies(applied):
    tree.apply(applied.series(), only="two")
    assert set(mtimes(applied.tree)) == {"core.c", "shared.h", "two.c"}
    assert "hook_one" not in (applied.tree / "src/core.c").read_text()
    assert tree.selection() == "two"
    tree.apply(applied.series())
    assert tree.selection() is None


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("two.patch", " int line_30;", " int gone;", r"(?s)patch 'two' does not apply.*src/core.c"),
        ("two.patch", " int line_33;\n", "", "patch 'two' does not apply"),
        ("two.patch", "Subject: ", "", "must start with"),
        ("base.patch", "shared\n", "shared\n\ndiff --git a/n b/n\nnew file mode 100644\n", "not upstream's"),
        ("series.toml", "c/two.c", "c/three.c", "three.c is missing"),
        ("series.toml", "c/two.c", "c/core.c", "would replace upstream's src/core.c"),
    ],
)
def test_a_bad_patch_leaves_the_tree_alone(applied, file, old, new, message):
    head, before = applied.git("rev-parse", "HEAD"), mtimes(applied.tree)
    applied.edit(applied.root / "patches" / file, old, new)
    with pytest.raises(UserError, match=message):
        tree.apply(applied.series())
    assert (applied.git("rev-parse", "HEAD"), mtimes(applied.tree)) == (head, before)


@pytest.mark.parametrize("name", ["one.c", "untracked.c"])
@pytest.mark.parametrize("committed", [False, True])
def test_edits_in_the_tree_are_never_overwritten(applied, name, committed):
    (applied.tree / "src" / name).write_text("an hour's work")
    if committed:
        applied.git("add", ".")
        applied.git("commit", "-qm", "work")
    applied.edit(applied.root / "ggml_kernels/c/one.c", "SHARED;", "2;")
    with pytest.raises(UserError, match="unexported commits" if committed else f"(?s)uncommitted edits.*{name}"):
        tree.apply(applied.series())
    assert (applied.tree / "src" / name).read_text() == "an hour's work"


def test_an_edited_stock_tree_is_refused(applied):
    (tree.location(base=True) / "src/core.c").write_text("not upstream's")
    with pytest.raises(UserError, match="uncommitted edits"):
        tree.stock(applied.series().pin)


def test_both_trees_follow_a_new_pin(applied):
    old = applied.series().pin.commit
    applied.edit(applied.upstream / "src/core.c", "int line_1;\n", "int line_0;\nint line_1;\n")
    applied.git("commit", "-qam", "the next pin", cwd=applied.upstream)
    new = applied.git("rev-parse", "HEAD", cwd=applied.upstream)
    applied.edit(applied.root / "patches/series.toml", old, new)
    assert tree.apply(applied.series(), upstream=str(applied.upstream)).pin == new
    assert tree.stock(applied.series().pin).head == new


@pytest.mark.parametrize("cached", [False, True])
def test_an_upstream_without_the_pin_is_refused(miniature, tmp_path, cached):
    if cached:
        tree.apply(miniature.series(), upstream=str(miniature.upstream))
    other = tmp_path / "other"
    miniature.git("init", "-q", other, cwd=tmp_path)
    miniature.git("commit", "-q", "--allow-empty", "-m", "something else", cwd=other)
    for wrong in (other, tmp_path / "nowhere"):
        with pytest.raises(UserError, match=f"cannot get the pinned commit {miniature.series().pin.commit}"):
            tree.apply(miniature.series(), upstream=str(wrong))
    assert [path.name for path in tree.location(base=True).parent.iterdir()] == (["llama.cpp"] if cached else [])


@pytest.fixture
def package(miniature):
    """The miniature upstream as a downloaded source package."""
    path = miniature.home / "downloads" / "miniature-1.0.tar.gz"
    path.parent.mkdir(parents=True)
    with tarfile.open(path, "w:gz") as tar:
        tar.add(miniature.upstream, "miniature-1.0/vendor/llama.cpp")
    shutil.rmtree(miniature.upstream)
    miniature.edit(miniature.root / "patches/series.toml", "0" * 64, hashlib.sha256(path.read_bytes()).hexdigest())
    return path


def test_the_package_is_the_default_source(miniature, package):
    assert tree.apply(miniature.series()).pin == miniature.series().pin.commit
    assert list(package.parent.iterdir()) == [package]


def test_a_package_with_the_wrong_hash_is_not_opened(miniature, package):
    package.write_bytes(package.read_bytes()[:-1])
    with pytest.raises(UserError, match="wrong hash"):
        tree.apply(miniature.series())
    assert not tree.location(base=True).exists()


def test_a_download_with_the_wrong_hash_is_not_kept(miniature, package, tmp_path, monkeypatch):
    (tmp_path / package.name).write_bytes(package.read_bytes() + b"\0")
    package.unlink()
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    with pytest.raises(UserError, match=r"(?s)could not download.*DO NOT MATCH THE HASHES"):
        tree.apply(miniature.series())
    assert list(package.parent.iterdir()) == []


def test_the_real_series_applies_to_the_real_pin_whole_and_patch_by_patch():
    real = series.load()
    with paths.cache_lock():
        checkout = tree.apply(real)
        assert checkout.pin == real.pin.commit
        assert commits.join(checkout, real, real.patches)[-1] == checkout.head
        for patch in real.patches:
            alone = commits.join(checkout, real, real.with_dependencies(patch.name))[-1]
            assert set(map(real.tree_path, patch.files)) <= commits.changed_files(checkout, f"{alone}^", alone)


def test_the_pins_gguf_package_knows_the_two_bit_type():
    assert "Q2_0" in gguf_py.load().GGMLQuantizationType.__members__
