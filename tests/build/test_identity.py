"""What the real tools say of the series, and that a user's configuration stays out of measurements."""

import re
import sys

import pytest

from harness import __version__, process
from harness.execute import arms, server
from harness.models import synth
from harness.source import series

NAME = f"ggml-kernels {__version__}"


def test_the_harness_tells_its_version_and_pin():
    printed = process.output([sys.executable, "-m", "harness", "--version"], "ask")
    assert re.fullmatch(rf"{NAME} \(\w{{8}}\), for llama.cpp {series.load().pin.commit[:7]}\n", printed)


@pytest.mark.parametrize("tool", ["llama-server", "llama-bench"])
def test_the_version_names_the_patches_that_are_off_with_their_dependents(cpu_build, tool):
    def said(**variables):
        return process.run([cpu_build.bin / tool, "--version"], env=arms.patched(cpu_build).env(**variables)).stderr

    assert f"series: {NAME}; patches off: none; lossy: none\n" in said(GGML_CUDA_TRI_LEGACY="0", GGML_CUDA_X_LEGACY="1")
    off = re.findall("patches off: (.*);", said(GGML_CUDA_MATVEC_LEGACY="1", GGML_CUDA_TRI_LEGACY="1"))[0].split(", ")
    assert {"matvec", "siblings", "tri"} <= set(off)
    assert "prep" not in off
    assert "lossy: --attn-transform 0.125 " in said(LLAMA_ATTN_TRANSFORM="1/8")
    assert "lossy: --attn-transform-prompt on --attn-transform-min 8192" in said(LLAMA_ATTN_TRANSFORM_PROMPT="on")
    assert "lossy: none" in said(LLAMA_ATTN_TRANSFORM="1/8", GGML_CUDA_ATTN_TRANSFORM_LEGACY="1")


def command(build, *flags):
    return [build.bin / server.PROGRAM, "-m", synth.ensure("tiny-llama"), "-t", "1", "-c", "1024", "-np", "1", *flags]


def test_the_server_names_them_too_and_counts_lossy_tokens(cpu_build, tmp_path):
    flags = ["--metrics", "--log-file", tmp_path / "log", "--attn-transform", "32", "--attn-transform-min", "256"]
    env = arms.patched(cpu_build).env(GGML_CUDA_TRI_LEGACY="1", LLAMA_ATTN_TRANSFORM_PROMPT="on")
    with server.running(command(cpu_build, "-fa", "on", *flags), env, 300) as running:

        def lossy_tokens_after(length):
            running.complete({"prompt": [100] * length, "n_predict": 5, "ignore_eos": True, "cache_prompt": False})
            metrics = running.client.get("/metrics").text
            return " ".join(re.findall(r"^llamacpp:lossy_(?:prompt_)?tokens_total (\d+)$", metrics, re.M))

        lossy = "--attn-transform 32 --attn-transform-prompt on --attn-transform-min 256"
        assert running.client.get("/props").json()["series"] == {"name": NAME, "patches_off": ["tri"], "lossy": [lossy]}
        assert [lossy_tokens_after(length) for length in (16, 300, 300)] == ["0 0", "4 300", "8 600"]
    assert f"series: {NAME}; patches off: tri; lossy: {lossy}" in (tmp_path / "log").read_text()


def test_measurements_ignore_the_users_config_file_and_record_the_machines(cpu_build, tmp_path, monkeypatch):
    config = tmp_path / "llama.cpp/config.ini"
    config.parent.mkdir()
    config.write_text("[*]\ntop-k = 7\n")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))

    def top_k(env):
        with server.running(command(cpu_build), env, 300) as running:
            return running.client.get("/props").json()["default_generation_settings"]["params"]["top_k"]

    arm = arms.patched(cpu_build)
    assert (top_k(arm.env()), top_k(arm.env(XDG_CONFIG_HOME=str(tmp_path)))) == (40, 7)
    monkeypatch.setattr(arms, "SYSTEM_CONFIG", config)
    assert str(config) in arms.inherited_variables()
