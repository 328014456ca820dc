import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pytest

from harness import paths, process
from harness.build.builds import Build
from harness.check.decode import Decoded, distance
from harness.cli.main import main
from harness.errors import UserError
from harness.execute import arms
from harness.models import inspect, layout, shapes, synth, writer
from harness.source import gguf_py

Logits = Callable[..., Decoded]
VALID = """arch = "llama"
type = "Q2_0"
vocab = 300
layers = 2
hidden = 64
ffn = 64
heads = 1
kv_heads = 1
head_size = 64
block = 64
"""
SMALL = [name for name in shapes.names() if shapes.get(name).hidden <= 1024]


@pytest.mark.parametrize("spec", [*SMALL, *(f"{name}-folded" for name in SMALL if shapes.get(name).foldable)])
def test_llama_cpp_decodes_it_to_logits_of_the_planned_size(spec: str, logits: Logits) -> None:
    decoded = logits(synth.ensure(spec))
    assert decoded.out
    assert decoded.non_finite == 0
    assert np.fromfile(decoded.out, np.float32).std() == pytest.approx(layout.LOGIT_STD, rel=0.15)


@pytest.mark.parametrize(("name", "billions"), [("2b", 1.9), ("4b", 4.2), ("9b", 9.0), ("27b", 26.9), ("8b", 8.2)])
def test_the_large_shapes_have_their_models_sizes(name: str, billions: float) -> None:
    shape = shapes.get(f"{name}-folded")
    tensors = list(layout.tensors(shape))
    assert sum(np.prod(tensor.shape) for tensor in tensors) / 1e9 == pytest.approx(billions, abs=0.06)
    assert all(tensor.shape[-1] % shape.block == 0 for tensor in tensors if tensor.type == shape.type)


@pytest.mark.parametrize(
    ("name", "billions"),
    [("llama-8b-q4_k_m", 8.03), ("qwen2-7b-q4_k_m", 7.62), ("gemma-12b-q4_k_m", 11.77), ("qwen3-14b-q4_k_m", 14.77)],
)
def test_the_common_shapes_have_their_models_sizes(name: str, billions: float) -> None:
    weights = sum(np.prod(tensor.shape) for tensor in layout.tensors(shapes.get(name)))
    assert weights / 1e9 == pytest.approx(billions, abs=0.01)


def test_an_architecture_that_llama_cpp_cannot_run_folded_is_refused() -> None:
    with pytest.raises(UserError, match="folding needs"):
        shapes.get("tiny-gemma3-folded")


def test_the_command_writes_the_same_bytes_anywhere(tmp_path: Path, capsys: pytest.CaptureFixture[str]) -> None:
    path = tmp_path / "a café" / "model.gguf"
    with pytest.raises(SystemExit) as ending:
        main(["model", "synth", "tiny", "--folded", "-o", str(path)])
    assert (ending.value.code, capsys.readouterr().out) == (0, f"{path}\n")
    assert path.read_bytes() == synth.ensure("tiny-folded").read_bytes()


@pytest.mark.parametrize(("spec", "version", "grouped"), [("tiny-folded", 1, True), ("tiny-tied-folded", 2, False)])
def test_folding_metadata(spec: str, version: int, grouped: bool) -> None:
    reader = inspect.read(synth.ensure(spec))
    assert inspect.value(reader, "prism.hadamard.version") == version
    assert inspect.value(reader, "prism.hadamard.gdn_v_grouped") == grouped
    assert inspect.value(reader, "prism.hadamard.inverse_weight_names") == ["token_embd.weight"]
    assert set(inspect.value(reader, "prism.hadamard.sign_values")) == {-1, 1}


def test_codes_are_ternary_with_zero_mean_and_rows_differ() -> None:
    output = next(tensor for tensor in inspect.read(synth.ensure("tiny")).tensors if tensor.name == "output.weight")
    blocks = writer.decode(output.data, "Q2_0").reshape(-1, 64)
    codes = blocks / np.abs(blocks).max(axis=1, keepdims=True)
    assert set(np.unique(codes)) == {-1, 0, 1}
    assert abs(codes.mean()) < 0.005
    assert len(np.unique(output.data, axis=0)) > 0.999 * len(output.data)


@pytest.mark.parametrize("name", ["blk.0.ssm_out", "blk.2.ssm_out", "blk.3.attn_output", "blk.3.ffn_down"])
def test_each_sublayer_moves_the_logits(name: str, logits: Logits, tmp_path: Path) -> None:
    model = synth.ensure("tiny-folded")
    reader = gguf_py.load().GGUFReader(shutil.copy(model, tmp_path / "cut.gguf"), "r+")
    next(tensor for tensor in reader.tensors if tensor.name == f"{name}.weight").data[...] = 0
    reader.data.flush()
    assert distance(logits(tmp_path / "cut.gguf"), logits(model)) > 0.1


def test_the_adapter_moves_the_logits(logits: Logits) -> None:
    model = synth.ensure("tiny-folded")
    assert 0.1 < distance(logits(model, synth.ensure_lora("tiny-folded")), logits(model)) < 1


def test_the_tokenizer_takes_any_text(cpu_build: Build) -> None:
    prompt = "Déjà vu, 42 times: 猫"
    command = [cpu_build.bin / "llama-completion", "-m", synth.ensure("tiny"), "-p", prompt]
    options = ["-n", "8", "-c", "256", "-t", "1", "--temp", "0", "--ignore-eos", "-no-cnv"]
    completed = process.run([*command, *options], env=arms.patched(cpu_build).env(), timeout=120)
    assert completed.returncode == 0, completed.stderr
    assert completed.stdout.partition(prompt)[2].strip()


def test_the_cache_replaces_a_model_whose_shape_changed(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    gguf_py.load()
    monkeypatch.setenv("GGML_KERNELS_HOME", str(tmp_path))
    first, folded = synth.ensure("tiny-576"), synth.ensure("tiny-576-folded")
    written = first.stat().st_mtime_ns
    assert synth.ensure("tiny-576").stat().st_mtime_ns == written
    shorter = replace(shapes.get("tiny-576"), layers=1)
    monkeypatch.setattr(shapes, "get", lambda spec: shorter)
    assert {synth.ensure("tiny-576"), folded} == set(first.parent.iterdir()) - {first}
    assert not first.exists()


@pytest.mark.parametrize("change", [{"block": 128}, {"type": "Q1_0"}])
def test_an_impossible_shape_leaves_no_file(change: dict[str, Any], tmp_path: Path) -> None:
    with pytest.raises(UserError, match="multiple of 128"):
        synth.write_model(replace(shapes.get("tiny-576-folded"), **change), tmp_path / "model.gguf")
    assert not list(tmp_path.iterdir())


def test_too_little_disk(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(paths, "free_space", lambda path: 1000)
    with pytest.raises(UserError, match="too little disk"):
        synth.write_model(shapes.get("tiny"), tmp_path / "model.gguf")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[other]", "unknown model shape 'x'.*other"),
        ("[x", "shapes.toml"),
        ('[x]\nlike = "y"', "not an earlier shape"),
        ('[x]\narch = "llama"\ncolour = 1', "colour"),
        (f"[x]\n{VALID}".replace("Q2_0", "Q7_K"), "type must be one of"),
        (f"[x]\n{VALID}window = 8", "only gemma3"),
        (f"[x]\n{VALID}".replace("llama", "qwen2").replace("hidden = 64", "hidden = 128"), "heads times"),
        (f"[x]\n{VALID}".replace("layers = 2", "layers = 0"), "layers must be"),
    ],
)
def test_bad_shape_files(text: str, message: str, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    (tmp_path / "shapes.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    monkeypatch.setattr(paths, "data", lambda name: tmp_path)
    with pytest.raises(UserError, match=message):
        shapes.get("x")
