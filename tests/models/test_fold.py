from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from numpy.typing import NDArray

from harness.check.decode import Decoded, distance
from harness.cli.main import main
from harness.errors import UserError
from harness.models import fold, hadamard, inspect, shapes, synth, writer
from harness.source import gguf_py

ROWS = np.random.default_rng(0).standard_normal((4, 192))


def handmade(path: Path, tensors: dict[str, NDArray[Any]], arch: str = "llama", **numbers: int) -> Path:
    """An F16 file of an embedding and these tensors. `a__b=1` sets the key `a.b`."""
    header = gguf_py.load().GGUFWriter(None, arch)
    for key, number in numbers.items():
        header.add_uint32(key.replace("__", "."), number)
    named = {hadamard.EMBEDDING: ROWS} | tensors
    writer.write(path, header, [writer.Tensor(n, v.shape, "F16", [writer.encode(v, "F16")]) for n, v in named.items()])
    return path


@pytest.mark.parametrize(
    ("name", "type_name", "block", "limit"),
    [
        ("tiny", "F32", 512, 1e-3),
        ("tiny-tied", "F16", 128, 3e-3),
        ("tiny-qwen3", "BF16", 512, 2e-2),
        ("tiny-576", "F16", 64, 3e-3),
    ],
)
def test_llama_cpp_gives_the_same_logits(
    name: str, type_name: str, block: int, limit: float, logits: Callable[..., Decoded], tmp_path: Path
) -> None:
    original, folded = tmp_path / "déjà vu.gguf", tmp_path / "folded.gguf"
    synth.write_model(replace(shapes.get(name), type=type_name, gate_type="F32"), original)
    with pytest.raises(SystemExit) as ending:
        main(["model", "fold", str(original), str(folded), "--block", str(block)])
    assert ending.value.code == 0
    assert distance(logits(folded), logits(original)) < limit

    before, after = inspect.read(original), inspect.read(folded)
    assert inspect.value(after, "prism.hadamard.block_size") == block
    assert all(inspect.value(after, key) == inspect.value(before, key) for key in before.fields if "GGUF" not in key)
    for old, new in zip(before.tensors, after.tensors, strict=True):
        assert np.array_equal(old.data, new.data) != hadamard.is_folded_tensor(old.name)


def test_experts_are_folded_in_chunks_and_prediction_layers_are_not(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(writer, "CHUNK_ELEMENTS", 500)
    experts = np.stack([ROWS, -ROWS, 2 * ROWS])
    tensors = {"blk.0.ffn_up_exps.weight": experts, "blk.1.ffn_up.weight": ROWS}
    numbers = {"qwen35moe__block_count": 2, "qwen35moe__nextn_predict_layers": 1}
    assert fold.fold(handmade(tmp_path / "in.gguf", tensors, "qwen35moe", **numbers), tmp_path / "out.gguf") == 64
    reader = inspect.read(tmp_path / "out.gguf")
    assert inspect.value(reader, "prism.hadamard.weight_names") == ["blk.0.ffn_up_exps.weight"]
    np.testing.assert_allclose(hadamard.transform(reader.tensors[1].data, 64) * hadamard.signs(192), experts, atol=0.01)
    assert np.array_equal(reader.tensors[2].data, ROWS.astype(np.float16))


@pytest.mark.parametrize(
    ("make", "block", "message"),
    [
        (lambda path: handmade(path, {}), 128, "does not divide the width 192 of token_embd.weight.* is 64"),
        (lambda path: handmade(path, {}), 48, "power of two"),
        (lambda path: handmade(path, {}), 0, "power of two"),
        (lambda path: handmade(path, {}, "gpt2"), 64, "cannot run a folded 'gpt2'"),
        (lambda path: handmade(path, {}, split__count=2), 64, "2 parts. Name the first"),
        (lambda path: handmade(path, {"output.weight": 6e4 * hadamard.signs(192)[None]}), 64, "not finite in F16"),
        (lambda path: synth.ensure("tiny-f16-folded"), 64, "already folded"),
        (lambda path: synth.ensure("tiny-q4"), 64, r"quantized \(Q4_0\)"),
        (lambda path: synth.ensure_lora("tiny-folded"), 64, "an adapter, not a model"),
        (lambda path: path, 64, "no model file"),
    ],
)
def test_a_refusal_keeps_the_old_output_and_leaves_nothing_else(
    make: Callable[[Path], Path], block: int, message: str, tmp_path: Path
) -> None:
    target = tmp_path / "out" / "folded.gguf"
    target.parent.mkdir()
    earlier = synth.ensure("tiny-576-folded").read_bytes()
    target.write_bytes(earlier)
    with pytest.raises(UserError, match=message):
        fold.fold(make(tmp_path / "in.gguf"), target, block)
    assert list(target.parent.iterdir()) == [target]
    assert target.read_bytes() == earlier


def test_a_model_in_parts_folds_like_a_whole_one(tmp_path: Path) -> None:
    first = handmade(tmp_path / "in-00001-of-00002.gguf", {}, split__count=2)
    rest = [writer.Tensor("output.weight", ROWS.shape, "F16", [writer.encode(ROWS, "F16")])]
    writer.write(tmp_path / "in-00002-of-00002.gguf", gguf_py.load().GGUFWriter(None, "llama"), rest)
    fold.fold(first, tmp_path / "a.gguf")
    fold.fold(handmade(tmp_path / "whole.gguf", {"output.weight": ROWS}), tmp_path / "b.gguf")
    assert (tmp_path / "a.gguf").read_bytes() == (tmp_path / "b.gguf").read_bytes()


def test_the_input_is_never_overwritten(tmp_path: Path) -> None:
    source = handmade(tmp_path / "in.gguf", {})
    (tmp_path / "link.gguf").symlink_to(source)
    with pytest.raises(UserError, match="is the input"):
        fold.fold(source, tmp_path / "link.gguf")


def test_tokens_and_names_that_are_not_utf8_keep_their_bytes(tmp_path, capsys):
    header = gguf_py.load().GGUFWriter(None, "llama")
    header.add_name(b"caf\xe9")
    header.add_token_list([b"a", b"\xff\xfe", b""])
    writer.write(
        tmp_path / "in", header, [writer.Tensor(hadamard.EMBEDDING, ROWS.shape, "F16", [writer.encode(ROWS, "F16")])]
    )
    fold.fold(tmp_path / "in", tmp_path / "out")
    fields = inspect.read(tmp_path / "out").fields
    strings = [
        fields[key].parts[i].tobytes() for key in ("general.name", "tokenizer.ggml.tokens") for i in fields[key].data
    ]
    assert strings == [b"caf\xe9", b"a", b"\xff\xfe", b""]
    assert "An older one loads it without a word" in capsys.readouterr().err
