from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from harness import process
from harness.build.builds import Build
from harness.execute import arms
from harness.models import inspect, layout, mixes, random_weights, shapes, synth, writer
from harness.models.shapes import Shape

DEEP = {
    "llama": replace(shapes.get("tiny-llama3"), layers=17, ffn=256, head_size=64),
    "qwen2": replace(shapes.get("tiny-qwen2"), layers=4),
    "gemma3": replace(shapes.get("tiny-gemma3"), layers=4),
    "qwen35": replace(shapes.get("tiny-q4_k_m"), layers=9, attention_interval=4, gate_type="F16"),
}


@pytest.mark.parametrize("mix", [name for name in mixes.MIXES if name != mixes.DYNAMIC])
@pytest.mark.parametrize("shape", DEEP.values(), ids=list(DEEP))
def test_a_mix_is_what_llama_quantize_makes(shape: Shape, mix: str, cpu_build: Build, tmp_path: Path) -> None:
    source, target = tmp_path / "f16.gguf", tmp_path / "quantized.gguf"
    synth.write_model(replace(shape, type="F16"), source)
    command = [cpu_build.bin / "llama-quantize", source, target, mixes.MIXES[mix].file_type, "1"]
    process.output(command, "quantize", env=arms.patched(cpu_build).env())
    real = {tensor.name: tensor.tensor_type.name for tensor in inspect.read(target, arrays=False).tensors}
    assert {tensor.name: tensor.type for tensor in layout.tensors(replace(shape, type=mix))} == real


def test_the_dynamic_model_has_every_type_and_a_stranger_between_siblings() -> None:
    types = {tensor.name: tensor.type for tensor in layout.tensors(shapes.get("tiny-dynamic"))}
    assert set(types.values()) == {"F32", *mixes.QUANTIZED}
    assert [types[f"blk.0.attn_{kind}.weight"] for kind in "qkv"] == ["Q4_K", "IQ3_S", "Q6_K"]


@pytest.mark.parametrize("std", [1.0, 0.001])
@pytest.mark.parametrize("type_name", mixes.QUANTIZED)
def test_weights_of_every_type_have_zero_mean_and_the_size_asked_for(type_name: str, std: float) -> None:
    tensor = random_weights.matrix("w", 256, 1024, type_name, std)
    values = writer.decode(np.concatenate(list(tensor.chunks)).reshape(256, -1), type_name)
    assert values.std() == pytest.approx(std, rel=0.06)
    assert abs(values.mean()) < 0.03 * std


@pytest.mark.parametrize("name", ["llama-8b-dynamic", "qwen2-7b-q4_k_m", "gemma-12b-q4_k_m", "27b-q4_k_m"])
def test_a_narrow_model_of_the_full_depth_has_logits_of_the_planned_size(name: str, logits, tmp_path: Path) -> None:
    narrow = {"vocab": 512, "hidden": 256, "ffn": 256, "kv_heads": 1, "linear_key_heads": 1, "linear_value_heads": 2}
    shape = shapes.get(name)
    synth.write_model(replace(shape, **narrow, heads=256 // shape.head_size), tmp_path / "deep.gguf")
    decoded = logits(tmp_path / "deep.gguf")
    assert decoded.non_finite == 0
    assert np.fromfile(decoded.out, np.float32).std() == pytest.approx(layout.LOGIT_STD, rel=0.15)
