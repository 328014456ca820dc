import json
import subprocess
import sys

import pytest

from harness.build import payload, wheel
from harness.errors import UserError
from harness.models import synth
from harness.source import series

GENERATE = """\
import json, sys, llama_cpp, llama_cpp.mtmd_cpp
model = llama_cpp.Llama(sys.argv[1], n_ctx=64, n_threads=1, n_threads_batch=1, verbose=False)
answer = model("Once upon a time", max_tokens=8, temperature=0)
loaded = {line.split(maxsplit=5)[-1].strip() for line in open("/proc/self/maps") if "/libggml-" in line}
print(json.dumps([llama_cpp.__version__, answer["choices"][0]["text"], sorted(loaded)]))
"""


def test_the_wheel_generates_text_in_a_clean_environment(cpu_build, tmp_path):
    if not (pin := series.load().pin).package:
        pytest.skip("no release of llama-cpp-python carries this pin")
    made = wheel.pack(pin, payload.gather(cpu_build, wheel.LIBRARIES), tmp_path)
    assert "-py3-none-linux_" in made.name
    python = tmp_path / "venv/bin/python"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    subprocess.run([sys.executable, "-m", "pip", "--python", python, "install", "-q", "--no-compile", made], check=True)
    printed = subprocess.check_output([python, "-I", "-c", GENERATE, synth.ensure("tiny")], cwd=tmp_path)
    version, text, loaded = json.loads(printed)
    assert version.endswith(f"+kernels.cpu.g{cpu_build.info['tree'][:8]}")
    assert text.strip()
    assert any("libggml-cpu" in path for path in loaded)
    assert all(path.startswith(str(tmp_path / "venv")) for path in loaded)


def test_a_pin_that_no_release_carries_is_refused(tmp_path):
    with pytest.raises(UserError, match="rebase --upstream llama-cpp-python=="):
        wheel.make(series.Pin("0" * 40, url="somewhere"), tmp_path, cpu=True, archs=[])
