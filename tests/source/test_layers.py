"""The folders of ggml_kernels/cuda are layers, as docs/kernels.md has them."""

import re

import pytest

from harness import paths

CUDA = paths.data("ggml_kernels") / "cuda"
LAYERS = ["device", "quant", "plan", "rows", "matmul", "layer", "attention"]


def sources(layer):
    files = {path.name: path.read_text(encoding="utf-8") for path in (CUDA / layer).rglob("*.cu*")}
    assert files
    return files


def test_every_folder_is_a_layer():
    assert {path.name for path in CUDA.iterdir()} == set(LAYERS)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_uses_only_those_above_it(layer):
    used = {name for text in sources(layer).values() for name in re.findall(r'#include "ggml-cuda/(\w+)/', text)}
    assert used <= set(LAYERS[: LAYERS.index(layer) + 1])


@pytest.mark.parametrize("layer", LAYERS[1:])
def test_inline_ptx_is_in_the_first_layer_alone(layer):
    assert [name for name, text in sources(layer).items() if re.search(r"\basm\b", text)] == []


def test_the_products_name_no_format():
    assert [
        name for name, text in sources("matmul").items() if re.search(r"(GGML_TYPE|block|quant)_(?i:i?q\d|mxfp4)", text)
    ] == []
