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
    ],
)
def test_not_a_model(content: bytes | None, message: str, tmp_path: Path) -> None:
    path = tmp_path / "model.gguf"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(UserError, match=message):
        inspect.validate(path)
