"""The real source of the attention kernels, run by device.cpp and compared with the CPU's ops."""

import pytest

from harness import process
from harness.check import backend_ops
from harness.check.pool import FEW_THREADS
from harness.measure import arms
from harness.source.series import Selection

from . import library


@pytest.mark.parametrize(
    ("sources", "cases", "warp_size", "fewest"),
    [
        (library.ATTN, Selection("ATTN_SUMMARIZE,ATTN_TRANSFORM"), 32, 465),
        (library.ATTN, Selection("ATTN_SUMMARIZE,ATTN_TRANSFORM", "small=1"), 64, 250),
        (library.FATTN, Selection("FATTN_SPLIT", "d=(64|128|256),"), 32, 39),
    ],
    ids=["transformed-32", "transformed-64", "exact"],
)
def test_the_kernels_agree_with_the_cpu(cpu_build, tmp_path, sources, cases, warp_size, fewest):
    arm = arms.patched(cpu_build)
    emulator = library.build(cpu_build, tmp_path, warp_size, sources)
    env = arm.env(**FEW_THREADS | {"OMP_THREAD_LIMIT": "1"}, LD_PRELOAD=str(emulator))
    done = process.run(backend_ops.command(arm, cases), env=env, timeout=900)
    outcome = backend_ops.judge(done)
    assert outcome.problems == []
    assert done.stderr.count("emulated\n") >= outcome.cases >= fewest
