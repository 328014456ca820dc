"""No command writes over someone else's file, and each can run again."""

import os
import shutil
import tarfile
from dataclasses import replace

import pytest

from harness import outputs, paths
from harness.build import bundle
from harness.check import result as checks
from harness.cli.main import main
from harness.errors import UserError
from harness.measure import result
from harness.models import shapes, synth
from harness.source import export

RESULTS = paths.data("bench") / "results"


@pytest.fixture
def harness(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*args):
        with pytest.raises(SystemExit) as ending:
            main(list(map(str, args)))
        return ending.value.code

    return run


@pytest.fixture
def sources(tmp_path):
    """Two small F16 models of one name and size, with different weights."""
    shape = replace(shapes.get("tiny-llama3"), type="F16", layers=1)
    synth.write_model(shape, tmp_path / "a.gguf")
    synth.write_model(replace(shape, rope_base=7), tmp_path / "b.gguf")


@pytest.mark.parametrize(
    ("command", "name"),
    [
        (("model", "synth", "tiny-llama3", "-o", "out"), "out"),
        (("model", "synth", "tiny-llama3", "--lora", "-o", "out"), "out"),
        (("model", "fold", "a.gguf", "out"), "out"),
        (("report", RESULTS / "h100-serve.json", "--plots", "."), "ratio.png"),
        (("report", RESULTS / "attention-eval-h100-step.json", "--plots", "."), "error.svg"),
    ],
)
def test_a_command_replaces_its_own_file_alone(harness, sources, tmp_path, capsys, command, name):
    (tmp_path / name).write_text("a thesis")
    assert harness(*command) == 2
    assert "is left as it is" in capsys.readouterr().err
    assert (tmp_path / name).read_text() == "a thesis"
    (tmp_path / name).unlink()
    assert [harness(*command), harness(*command)] == [0, 0]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (("fold", "a.gguf"), ("fold", "b.gguf")),
        (("fold", "a.gguf"), ("synth", "tiny", "-o")),
        (("synth", "tiny-llama3", "-o"), ("synth", "tiny-llama3", "--lora", "-o")),
    ],
)
def test_one_model_does_not_replace_another(harness, sources, tmp_path, first, second):
    assert harness("model", *first, "out") == 0
    before = (tmp_path / "out").read_bytes()
    assert harness("model", *second, "out") == 2
    assert (tmp_path / "out").read_bytes() == before
    assert {path.name for path in tmp_path.iterdir()} == {"a.gguf", "b.gguf", "out"}


def test_pipes_and_dangling_links_stay_and_an_empty_file_goes(harness, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "link").symlink_to("absent")
    (tmp_path / "empty").touch()
    assert [harness("model", "synth", "tiny-llama3", "-o", name) for name in ("pipe", "link", "empty")] == [2, 2, 0]


def test_a_bundle_replaces_only_a_bundle(harness, tmp_path, capsys):
    archive = bundle.Archive()
    archive.add("builds/patched/llama-bench", b"a tool")
    (tmp_path / "packed").write_bytes(archive.compressed())
    assert outputs.is_tar_of(f"{bundle.FOLDER}/builds/")(tmp_path / "packed")

    (tmp_path / bundle.FOLDER / "builds").mkdir(parents=True)
    with tarfile.open(tmp_path / "backup", "w:xz") as backup:
        backup.add(bundle.FOLDER)
    (tmp_path / "notes").write_text("a thesis")
    for name in ("backup", "notes"):
        assert harness("bundle", "--cpu", "-o", name) == 2
        assert "is not a bundle" in capsys.readouterr().err


def test_a_check_replaces_only_the_same_check(tmp_path):
    path = tmp_path / "checks.json"
    shutil.copy(RESULTS / "h100-checks.json", path)
    gpu = result.load(RESULTS / "h100-serve.json").conditions.gpu
    checks.require_replaceable(path, gpu, None)
    for other in ((path, None, None), (path, gpu, "fwht"), (RESULTS / "h100-serve.json", gpu, None)):
        with pytest.raises(UserError, match="left as it is"):
            checks.require_replaceable(*other)


def test_standalone_patches_are_replaced_unless_they_were_edited(applied, tmp_path):
    export.standalone(applied.series(), tmp_path / "out")
    applied.edit(applied.root / "ggml_kernels/c/two.c", "= 2", "= 3")
    *_, last = export.standalone(applied.series(), tmp_path / "out")
    applied.edit(last, "two = 3", "two = 4")
    with pytest.raises(UserError, match="left as it is"):
        export.standalone(applied.series(), tmp_path / "out")
    assert "two = 4" in last.read_text()
