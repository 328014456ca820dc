from pathlib import Path

import pytest

from harness.errors import UserError
from harness.models import inspect, synth


def test_describes_a_model() -> None:
    info = inspect.validate(synth.ensure("tiny-folded"))
    assert (info.arch, info.folded, info.random_weights, info.types) == ("qwen35", True, True, {"Q2_0", "BF16", "F32"})
    assert not inspect.validate(synth.ensure("tiny")).folded


def test_skimming_finds_the_same_tensors() -> None:
    quick, whole = (inspect.read(synth.ensure("tiny-folded"), arrays=arrays).tensors for arrays in (False, True))
    assert [(tensor.name, tensor.data_offset) for tensor in quick] == [(t.name, t.data_offset) for t in whole]


@pytest.mark.parametrize("length", [4, 7, 20, 100, 1000, 20_000, 42_000, 1_000_000, -64])
def test_truncated_anywhere(length: int, tmp_path: Path) -> None:
    path = tmp_path / "cut.gguf"
    path.write_bytes(synth.ensure("tiny-folded").read_bytes()[:length])
    with pytest.raises(UserError, match="truncated or damaged"):
        inspect.validate(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "no model file"),
        (b"", "not a GGUF"),
        (b"<html>", "not a GGUF"),
        (b"GGUF\3" + bytes(19), "holds no model"),
        (b"GGUF\3\0\0\0" + (10**9).to_bytes(8, "little") + bytes(1000), "limit of 100,000 tensors"),
    ],
)
def test_not_a_model(content: bytes | None, message: str, tmp_path: Path) -> None:
    path = tmp_path / "model.gguf"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(UserError, match=message):
        inspect.validate(path)


def test_a_model_in_parts_is_all_its_parts(handmade, tmp_path):
    def write(folder, seed):
        first = handmade(tmp_path / folder / "é-00001-of-00002.gguf", tensors=(), split__count=2)
        return first, handmade(first.with_name("é-00002-of-00002.gguf"), seed=seed, split__count=2)

    (first, second), (twin, _) = write("a", 0), write("b", 1)
    info = inspect.validate(first)
    assert (info.types, info.sizes) == ({"F16"}, {"token_embd.weight": 512})
    assert first.read_bytes() == twin.read_bytes()
    assert info.sha256() != inspect.validate(twin).sha256()

    with pytest.raises(UserError, match="Name the first"):
        inspect.validate(second)
    second.unlink()
    with pytest.raises(UserError, match=r"lacks its part .*00002-of"):
        inspect.validate(first)


def test_an_adapter_and_a_big_endian_file_are_named_for_what_they_are(handmade, tmp_path):
    with pytest.raises(UserError, match="holds an adapter"):
        inspect.validate(synth.ensure_lora("tiny"))
    with pytest.raises(UserError, match="is big-endian"):
        inspect.validate(handmade(tmp_path / "big.gguf", endianess="BIG", tokenizer__ggml__tokens=["a", "b"]))
