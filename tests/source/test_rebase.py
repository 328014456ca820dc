import codecs
import hashlib
import shlex
import shutil
import signal
import subprocess
import tarfile

import pytest

from harness import paths
from harness.cli.main import create_app
from harness.errors import UserError
from harness.source import export, rebase, series, tree


@pytest.fixture
def project(applied):
    """The miniature, with the means to move its upstream on."""

    def advance(*edits):
        for old, new in edits:
            applied.edit(applied.upstream / "src/core.c", old, new)
        applied.git("add", ".", cwd=applied.upstream)
        applied.git("commit", "-qm", "progress", "--allow-empty", cwd=applied.upstream)
        return applied.git("rev-parse", "HEAD", cwd=applied.upstream)

    applied.advance = advance
    applied.work = applied.home / "rebase/llama.cpp"
    applied.start = lambda ref=None: rebase.start(str(applied.upstream), ref, applied.root)
    return applied


FAR = ("int line_1;\n", "int line_0;\nint line_1;\n")
NEAR_ONE = ("int line_8;", "long line_8;")
ON_ONE = ("int line_10;\n", "int line_10;\nint theirs;\n")
ON_TWO = ("int line_30;\n", "int line_30;\nint theirs_too;\n")


def statuses(report):
    return {each.patch.name: (each.status, *each.detail) for each in report.outcomes}


def snapshot(project):
    files = [*project.root.glob("patches/**/*"), *project.root.glob("ggml_kernels/**/*")]
    return {path: path.read_bytes() for path in files if path.is_file()}


def keep_both_sides(project):
    core = project.work / "src/core.c"
    lines = core.read_text().splitlines(keepends=True)
    core.write_text("".join(line for line in lines if not line.startswith(("<<<", "|||", "===", ">>>"))))
    project.git("add", "--all", cwd=project.work)


def add_hook(project, path, after):
    """Write a patch like `two`, at another line."""
    core = (project.upstream / "src/core.c").read_text().splitlines(keepends=True)
    context = [f" {line}" for line in core[after - 3 : after + 3]]
    hunk = [f"@@ -{after - 2},6 +{after - 2},7 @@\n", *context[:3], f"+int hook_{after};\n", *context[3:]]
    text = "".join(["Subject: more\n\n--- a/src/core.c\n+++ b/src/core.c\n", *hunk])
    paths.write_if_changed(project.root / "patches" / path, text.encode())


def test_moved_and_merged_hooks_work_in_a_fresh_clone(project, tmp_path, monkeypatch):
    toml = project.root / "patches/series.toml"
    toml.write_bytes(codecs.BOM_UTF8 + b"# a comment\r\n" + toml.read_bytes().replace(b"\n", b"\r\n"))
    new = project.advance(FAR, NEAR_ONE)
    assert statuses(project.start()) == {
        "base": ("clean",),
        "one": ("merged three-way", "src/core.c"),
        "two": ("clean",),
    }
    assert project.series().pin == series.Pin(new, url=str(project.upstream))
    assert toml.read_text().startswith("# a comment\n")
    assert "long line_8;\nint line_9;\nint line_10;\nint hook_one;\n" in (project.tree / "src/core.c").read_text()
    assert "déjà vu" in (project.root / "patches/one.patch").read_text()
    assert export.export(project.series(), dry_run=True) == export.Drift({}, [], [])
    assert not project.work.parent.exists()

    head = project.git("rev-parse", "HEAD")
    monkeypatch.setenv("GGML_KERNELS_HOME", str(tmp_path / "empty cache"))
    assert tree.apply(project.series()).head == head


def test_the_command_stops_at_each_conflict_and_changes_nothing_until_the_end(project):
    before, head = snapshot(project), project.git("rev-parse", "HEAD")
    new = project.advance(ON_ONE, ON_TWO)
    dry = project.harness("rebase", "--upstream", str(project.upstream), "--dry-run")
    assert (dry.returncode, dry.stdout.split()) == (
        1,
        ["base", "clean", "one", "conflict", "src/core.c", "two", "conflict", "src/core.c"],
    )
    assert not project.work.parent.exists()

    first = project.harness("rebase", "--upstream", str(project.upstream))
    assert (first.returncode, first.stdout) == (1, dry.stdout)
    add, go_on = (shlex.split(line) for line in first.stderr.splitlines() if line.startswith("  "))
    assert (add, go_on) == (["git", "-C", str(project.work), "add", "--all"], ["harness", "rebase", "--continue"])
    keep_both_sides(project)
    assert statuses(rebase.resume(project.root))["two"] == ("conflict", "src/core.c")
    assert (snapshot(project), tree.apply(project.series()).head) == (before, head)

    keep_both_sides(project)
    project.git("commit", "-qm", "out of habit", cwd=project.work)
    last = project.harness("rebase", "--continue")
    assert (last.returncode, last.stdout.count("resolved")) == (0, 2)
    assert project.series().pin.commit == new
    core = (project.tree / "src/core.c").read_text()
    assert "int theirs;\nint hook_one;\n" in core
    assert "int theirs_too;\nint hook_two;\n" in core


@pytest.mark.parametrize(("edits", "status"), [([ON_ONE], "clean"), ([ON_ONE, ON_TWO], "conflict"), ([], "conflict")])
def test_a_conflict_does_not_hide_the_patches_that_depend_on_it(project, edits, status):
    project.edit(project.root / "patches/series.toml", '["base"]\ntoggle = "TWO', '["one"]\ntoggle = "TWO')
    if not edits:
        (project.upstream / "src/core.c").unlink()
    project.advance(*edits)
    found = statuses(rebase.preview(str(project.upstream), None, project.root))
    assert (found["one"][0], found["two"][0]) == ("conflict", status)


def test_an_unfinished_resolution_is_refused_and_kept(project):
    project.advance(ON_ONE)
    project.start()

    def refused(message, call=lambda: rebase.resume(project.root)):
        with pytest.raises(UserError, match=message):
            call()

    refused("under way", project.start)
    refused("of the project in", lambda: rebase.resume(project.upstream))
    refused(r"not marked as resolved: src/core\.c\.")
    project.git("add", "--all", cwd=project.work)
    refused("still has conflict markers")
    (project.work / "src/new.c").write_text("int fresh;\n")
    keep_both_sides(project)
    refused("new.c is not upstream's")
    project.git("rm", "-qf", "src/new.c", cwd=project.work)
    project.edit(project.root / "patches/one.patch", "hook_one", "hook_uno")
    refused("one.patch changed during the rebase")
    project.edit(project.root / "patches/one.patch", "hook_uno", "hook_one")
    assert statuses(rebase.resume(project.root))["one"] == ("resolved", "src/core.c")


@pytest.mark.parametrize("state", [None, '{"format": 2}', "half a fi"])
def test_abort_leaves_all_as_it_was(project, state):
    before = snapshot(project)
    project.advance(ON_ONE)
    project.start()
    if state:
        project.work.with_name("state.json").write_text(state)
        with pytest.raises(UserError, match="damaged"):
            rebase.resume(project.root)
    rebase.abort()
    assert snapshot(project) == before
    assert not project.work.parent.exists()
    with pytest.raises(UserError, match="no rebase is under way"):
        rebase.resume(project.root)


def test_patches_that_upstream_took_leave_the_series(project, tmp_path):
    project.edit(project.root / "patches/series.toml", '["base"]\ntoggle = "TWO', '["one"]\ntoggle = "TWO')
    base, one, _ = export.standalone(project.series(), tmp_path / "mail")
    project.git("am", "-q", one, cwd=project.upstream)
    assert statuses(project.start()) == {"base": ("clean",), "one": ("already upstream",), "two": ("clean",)}
    assert [(patch.name, patch.depends) for patch in project.series().patches] == [("base", ()), ("two", ("base",))]
    assert not {"one.patch", "one.c"} & {path.name for path in snapshot(project)}

    project.git("am", "-q", base, export.standalone(project.series(), tmp_path / "more")[-1], cwd=project.upstream)
    assert set(statuses(project.start()).values()) == {("already upstream",)}
    assert project.series().patches == ()


def test_a_file_that_upstream_now_has_is_ours_or_a_conflict(project):
    shutil.copy(project.root / "ggml_kernels/c/one.c", project.upstream / "src")
    (project.upstream / "src/shared.h").write_text("/* something else */\n")
    project.advance()
    assert statuses(project.start()) == {
        "base": ("conflict", "ggml_kernels/c/shared.h"),
        "one": ("merged three-way", "ggml_kernels/c/one.c is upstream's now"),
        "two": ("clean",),
    }
    (project.root / "ggml_kernels/c/shared.h").rename(project.root / "ggml_kernels/c/ours.h")
    project.edit(project.root / "patches/series.toml", "shared.h", "ours.h")
    rebase.resume(project.root)
    assert [patch.files for patch in project.series().patches] == [("c/ours.h",), (), ("c/two.c",)]


def test_hooks_follow_a_renamed_file(project):
    project.git("mv", "src/core.c", "src/main.c", cwd=project.upstream)
    project.advance()
    assert statuses(project.start())["one"][0] == "merged three-way"
    assert "hook_one" in (project.tree / "src/main.c").read_text()


def test_a_patch_of_a_deleted_file_can_be_dropped(project):
    (project.root / "patches/one.patch").write_text("Subject: add one, with no hook\n")
    (project.upstream / "src/core.c").unlink()
    new = project.advance()
    assert statuses(project.start())["two"] == ("conflict", "src/core.c")
    toml = project.root / "patches/series.toml"
    toml.write_text(toml.read_text().rpartition("[[patch]]")[0])
    assert list(statuses(rebase.resume(project.root))) == ["base", "one"]
    assert project.series().pin.commit == new


def test_hooks_that_merge_alone_but_not_together_are_a_conflict(project):
    project.advance(("".join(f"int line_{n};\n" for n in range(12, 30)), ""))
    assert statuses(project.start())["two"] == ("conflict", "src/core.c")
    project.edit(project.root / "patches/series.toml", '["base"]\ntoggle = "TWO', '["one"]\ntoggle = "TWO')
    assert not any(each.failed for each in rebase.resume(project.root).outcomes)
    assert "hook_one;\nint line_11;\nint line_30;\nint hook_two;" in (project.tree / "src/core.c").read_text()


def test_drafts_and_fixes_move_too(project):
    add_hook(project, "extra.patch", after=20)
    paths.write_if_changed(project.root / "patches/drafts/new.toml", b'[[patch]]\nname = "extra"\n')
    add_hook(project, "fixes/open.patch", after=11)
    add_hook(project, "fixes/taken.patch", after=36)
    listing = project.root / "patches/fixes/fixes.toml"
    listing.write_text('[[patch]]\nname = "taken"\n\n[[patch]]\nname = "open"\n')
    project.advance(("int line_18;", "long line_18;"), ("int line_36;\n", "int line_36;\nint hook_36;\n"), FAR)
    found = statuses(project.start())
    assert [found[name][0] for name in ("extra", "fixes/open", "fixes/taken")] == [
        "merged three-way",
        "clean",
        "already upstream",
    ]
    assert [path.name for path in project.root.glob("patches/fixes/*.patch")] == ["open.patch"]
    assert listing.read_text() == '[[patch]]\nname = "open"\n'
    assert "@@ -10,6 +10,7 @@" in (project.root / "patches/fixes/open.patch").read_text()
    assert "hook_20" in (tree.apply(series.load(project.root, drafts="all")).path / "src/core.c").read_text()


def test_a_clone_takes_any_revision_and_leaves_its_remote_in_the_pin(project, tmp_path):
    wanted = project.advance(FAR)
    project.advance(ON_ONE)
    clone = tmp_path / "clone"
    project.git("clone", "-q", project.upstream, clone)
    project.git("remote", "set-url", "origin", "https://me:secret@example.org/llama.cpp", cwd=clone)
    rebase.start(str(clone), "HEAD~1", project.root)
    assert project.series().pin == series.Pin(wanted, url="https://example.org/llama.cpp")


def test_a_url_takes_a_tag_and_an_empty_cache_needs_no_other_source(project):
    wanted = project.advance(FAR)
    project.git("tag", "-am", "a release", "b2", cwd=project.upstream)
    project.advance(ON_ONE)
    shutil.rmtree(project.home)
    rebase.start(project.upstream.as_uri(), "b2", project.root)
    assert project.series().pin == series.Pin(wanted, url=project.upstream.as_uri())


def test_a_package_stays_the_source_of_the_pin(project):
    new = project.advance(FAR)
    package = project.home / "downloads/miniature-2.0.tar.gz"
    package.parent.mkdir()
    with tarfile.open(package, "w:gz") as tar:
        tar.add(project.upstream, "miniature-2.0/vendor/llama.cpp")
    rebase.start("miniature==2.0", None, project.root)
    digest = hashlib.sha256(package.read_bytes()).hexdigest()
    assert project.series().pin == series.Pin(new, "miniature==2.0", digest, "vendor/llama.cpp")


def test_the_same_commit_a_dry_run_and_a_wrong_source_change_nothing(project, tmp_path):
    before = snapshot(project)
    assert "nothing changed" in project.start().advice
    project.advance(NEAR_ONE)
    assert "would succeed" in rebase.preview(str(project.upstream), None, project.root).advice
    for upstream, ref in ((project.upstream, "no-such-tag"), (tmp_path / "nowhere", None), (project.root, None)):
        with pytest.raises(UserError, match="cannot get"):
            rebase.start(str(upstream), ref, project.root)
    assert snapshot(project) == before
    assert {path.name for path in project.home.iterdir()} <= {"lock", "trees"}


def test_unexported_work_stops_a_rebase(project):
    project.edit(project.tree / "src/two.c", "2", "22")
    project.git("commit", "-qa", "--fixup", "HEAD")
    project.advance(FAR)
    with pytest.raises(UserError, match="unexported commits"):
        project.start()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_rebase_changes_nothing_and_can_be_run_again(project, tmp_path, monkeypatch, wait_until, number):
    before, new = snapshot(project), project.advance(NEAR_ONE)
    waiting, wrapper = tmp_path / "waiting", tmp_path / "bin/git"
    script = f"""#!/bin/sh
case "$*" in *cherry-pick*) touch '{waiting}'; while [ -e '{waiting}' ]; do sleep 0.05; done; exit 1; esac
exec '{shutil.which("git")}' "$@"
"""
    paths.write_if_changed(wrapper, script.encode())
    wrapper.chmod(0o755)
    with monkeypatch.context() as patch:
        patch.setenv("PATH", str(wrapper.parent), prepend=":")
        running = subprocess.Popen(project.command("rebase", "--upstream", str(project.upstream)))
    wait_until(lambda: waiting.exists() or running.poll() is not None)
    running.send_signal(number)
    status = running.wait()
    waiting.unlink()
    assert status == (130 if number == signal.SIGINT else -number)
    assert snapshot(project) == before
    project.start()
    assert project.series().pin.commit == new


def test_a_run_that_dies_among_its_writes_is_finished_by_the_next(project, monkeypatch):
    new, write = project.advance(FAR), paths.write_if_changed

    def full_disk(path, content):
        if path.name == "two.patch":
            raise OSError("No space left on device")
        write(path, content)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(paths, "write_if_changed", full_disk)
        project.start()
    with pytest.raises(UserError, match="partly written"):
        rebase.abort()
    rebase.resume(project.root)
    assert project.series().pin.commit == new
    assert export.export(project.series(), dry_run=True) == export.Drift({}, [], [])


@pytest.mark.parametrize("args", [[], ["--continue", "--abort"], ["--continue", "--dry-run"]])
def test_flags_that_do_not_go_together(args, tmp_path, monkeypatch):
    monkeypatch.setenv("GGML_KERNELS_HOME", str(tmp_path))
    with pytest.raises(UserError, match="pass --upstream PATH_OR_URL"):
        create_app()(["rebase", *args])


@pytest.mark.parametrize("new", ["", 'subdir = "x"\nurl = "y"\n'])
def test_a_pin_has_one_whole_source(miniature, new):
    miniature.edit(miniature.root / "patches/series.toml", 'subdir = "vendor/llama.cpp"\n', new)
    with pytest.raises(UserError, match="either 'url', or all of"):
        miniature.series()


def test_resolutions_outlive_the_cache(project):
    new = project.advance(ON_ONE, ON_TWO)
    project.start()
    keep_both_sides(project)
    rebase.resume(project.root)
    keep_both_sides(project)
    shutil.rmtree(project.home)
    report = statuses(rebase.resume(project.root))
    assert (report["one"][0], report["two"][0]) == ("resolved", "resolved")
    assert project.series().pin.commit == new
    assert not list(paths.state().glob("rebases/*"))


def test_a_rebase_that_lies_in_the_cache_goes_on(project):
    new = project.advance(ON_ONE)
    project.start()
    outside = project.work.parent.resolve()
    project.work.parent.unlink()
    outside.rename(project.work.parent)
    keep_both_sides(project)
    rebase.resume(project.root)
    assert project.series().pin.commit == new
    assert not project.work.parent.exists()
