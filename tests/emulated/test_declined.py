"""The log of what the real passes decline, as `profile` reads it."""

import re

from harness.measure.programs import Programs
from harness.models import synth


def products_declined(emulator, model):
    lines = Programs(emulator.arm, 900).declined(synth.ensure(model))
    assert len(lines) == len(set(lines))
    return [re.fullmatch(r"MUL_MAT of (\w+).*: (.*)", line).groups() for line in lines if line.startswith("MUL_MAT ")]


def test_each_declined_kind_is_logged_once_with_its_reason(emulate):
    declined = products_declined(emulate(), "tiny-f16")
    assert set(declined) == {("f16", "no kernel has this type of weights")}
    assert len(declined) == 2 < emulate().graphs()[-1].count("MUL_MAT")  # rows of 512 and of 1024


def test_what_a_later_pass_claims_is_not_logged(emulate):
    assert products_declined(emulate(), "tiny-llama3") == []
    reason = "no kernel that is on takes so many columns on this card"
    assert ("q4_K", reason) in products_declined(emulate(GGML_CUDA_MATVEC_LEGACY="1"), "tiny-llama3")


def test_nothing_is_logged_unless_asked(emulate):
    emulator = emulate()
    done = emulator.run([emulator.arm.build.bin / "llama-bench", "-m", synth.ensure("tiny-f16"), "-p", "0", "-n", "1"])
    assert emulator.count("MUL_MAT")
    assert "declined" not in done.stderr
