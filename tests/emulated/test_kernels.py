"""The real source of the kernels on rows, run on the CPU by device.cpp.

This shows that their logic is right with warps of 32 and of 64 lanes. It says nothing of a GPU's memory model or speed.
"""

import json
import subprocess
import sys

import pytest

from harness.check import rows
from harness.check.pool import FEW_THREADS
from harness.execute import arms

from . import library

WORKER = """
import json, sys, pathlib
from harness.check import references, rows
from harness.execute.ggml import Backend
outcome = references.compare(Backend(pathlib.Path(sys.argv[1]), "CPU"), rows.GROUPS[sys.argv[2]](True))
print(json.dumps([outcome.cases, outcome.problems]))
"""


@pytest.fixture(scope="module", params=[32, 64])
def emulator(request, cpu_build, tmp_path_factory):
    return library.build(cpu_build, tmp_path_factory.mktemp("emulated"), request.param, library.ROWS)


@pytest.mark.parametrize("group", rows.GROUPS)
def test_the_kernel_agrees_with_numpy(cpu_build, emulator, group):
    env = arms.patched(cpu_build).env(**FEW_THREADS | {"OMP_THREAD_LIMIT": "1"}, LD_PRELOAD=str(emulator))
    command = [sys.executable, "-c", WORKER, cpu_build.bin, group]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-1000:]
    cases, problems = json.loads(done.stdout)
    assert (problems, cases >= rows.RANDOM_SHAPES) == ([], True)

    declined = env | {f"GGML_CUDA_{group.upper().replace('-', '_')}_LEGACY": "1"}
    assert "GGML_ASSERT(ggml_cuda_" in subprocess.run(command, env=declined, capture_output=True, text=True).stderr
