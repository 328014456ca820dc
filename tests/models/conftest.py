from collections.abc import Callable
from pathlib import Path

import pytest

from harness.build.builds import Build
from harness.check import decode
from harness.check.decode import Decoded, Run, Schedule
from harness.execute import arms


@pytest.fixture
def logits(cpu_build: Build, tmp_path_factory: pytest.TempPathFactory) -> Callable[..., Decoded]:
    """Decodes a model with the real llama.cpp."""

    def run(model: Path, lora: Path | None = None) -> Decoded:
        out = tmp_path_factory.mktemp("logits") / "out"
        return decode.decode(arms.patched(cpu_build), "CPU", [Run(model, Schedule(1, 24), lora, out)])[0]

    return run
