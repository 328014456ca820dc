"""docs/adding-a-patch.md, followed on the real pin from its first line to a prepared branch."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from harness import paths
from harness.build import builds
from harness.errors import CheckFailed, UserError
from harness.pr import branch
from harness.source import new_patch, series, tree

# What an author would do in their editor: here, move the hook below the assertions.
EDITOR = """#!/bin/sh
sed -i -e '/if (ggml_cuda_pad_rows/,+3{H;d}' -e '/^    float scale;/{H;g;s/^.//}' "$1"
"""


@pytest.fixture
def clone(cpu_build, tmp_path, monkeypatch):
    """A copy of the project. It shares the cache, which spares a build, so that is put back afterwards."""
    root, real = tmp_path / "a clône", series.load()
    for name in paths.DATA_FOLDERS:
        shutil.copytree(paths.data(name), root / name)
    shutil.copytree(paths.PACKAGE, root / "harness")
    run = f'#!/bin/sh\nPYTHONPATH=$PWD exec "{sys.executable}" -P -m harness "$@"\n'
    for name, text in {"scripts/run.sh": run, "editor": EDITOR}.items():
        paths.write_if_changed(root / name, text.encode())
        (root / name).chmod(0o755)
    with monkeypatch.context() as patched:
        patched.setattr(paths, "data", lambda name: root / name)
        yield root
    branch.checkout_at(real.pin).git("update-ref", "-d", "refs/heads/pr/pad")
    builds.ensure(cpu=True, server=True)


def test_the_guide_leads_to_a_small_branch(clone):
    guide = (paths.PACKAGE.parent / "docs/adding-a-patch.md").read_text()
    script = "".join(re.findall("```sh\n(.*?)```", guide, re.DOTALL))
    author = {f"GIT_{role}_{key}": "a@example.org" for role in ("AUTHOR", "COMMITTER") for key in ("NAME", "EMAIL")}
    env = os.environ | author | {"EDITOR": "./editor", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(["sh", "-exc", script], cwd=clone, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]

    assert re.search(r"ops PAD_ROWS +patched +passed +4 ", done.stdout)
    assert "+    }\n+\n     float scale;" in (clone / "patches/pad.patch").read_text()
    (diff,) = clone.glob("results/pr-pad-*/branch.diff")
    assert len(re.findall(r"^\+(?!\+\+)", diff.read_text(), re.MULTILINE)) < 400


def test_a_file_of_cases_that_nothing_compiles_fails_the_build(clone):
    with (clone / "patches/series.toml").open("a") as file:
        file.write('\n[[patch]]\nname = "loose"\nfiles = ["tests/loose.inc"]\nops = ["PAD"]\n')
    (clone / "patches/loose.patch").write_text("Subject: add cases\n")
    (clone / "ggml_kernels/tests/loose.inc").write_text("#error\n")
    with pytest.raises(CheckFailed, match=r"nothing compiled ggml_kernels/tests/loose\.inc"):
        builds.ensure(cpu=True)


@pytest.mark.parametrize(
    ("name", "message"), [("../x", "cannot name"), ("top_k", "'top-k' exists"), ("ops", "ops.toml exists")]
)
def test_a_name_that_cannot_be_used_changes_nothing(name, message):
    before = series.load().digest(), tree.apply(series.load()).head
    with pytest.raises(UserError, match=message):
        new_patch.create(name)
    assert (series.load().digest(), tree.apply(series.load()).head) == before
