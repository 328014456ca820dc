import os
from dataclasses import replace

import pytest

from harness import process
from harness.build import native
from harness.models import shapes, synth

SMALL = {"vocab": 512, "hidden": 128, "ffn": 128, "heads": 4, "kv_heads": 2, "head_size": 64, "block": 64}


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Random-weight models that decode in microseconds: one of attention alone, and one with recurrent layers."""
    folder = tmp_path_factory.mktemp("attention-models")
    specs = {
        "plain": replace(shapes.get("tiny-qwen3"), **SMALL),
        "hybrid": replace(shapes.get("tiny-f16"), **SMALL, linear_key_heads=1, linear_value_heads=1),
    }
    for name, shape in specs.items():
        synth.write_model(shape, folder / f"{name}.gguf")
    return {name: folder / f"{name}.gguf" for name in specs}


@pytest.fixture
def run(cpu_build):
    """Runs a program of the build, or any other, with none of the user's settings for llama.cpp."""

    def start(program, *args, **variables):
        env = {name: value for name, value in os.environ.items() if not name.startswith(("LLAMA_", "GGML_"))}
        return process.run([cpu_build.bin / program, *args], env=env | cpu_build.env() | variables, timeout=600)

    return start


@pytest.fixture
def preload(tmp_path):
    """The variable with which a program calls this C function in place of its library's."""

    def build(function):
        source, library = tmp_path / "preload.cpp", tmp_path / "preload.so"
        source.write_text(f'#include <cstring>\n#include <dlfcn.h>\nextern "C" {{ {function} }}\n')
        process.output([native.compiler(), "-shared", "-fPIC", "-o", library, source], "compile")
        return {"LD_PRELOAD": str(library)}

    return build
