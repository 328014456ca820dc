from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import pytest

from harness.build.builds import Build


@pytest.fixture
def faulty_build(cpu_build: Build, tmp_path: Path) -> Callable[[str, str], Build]:
    """Makes a build in which a shell script stands in front of one program, which it knows as $REAL."""

    def make(program: str, script: str) -> Build:
        wrapper = tmp_path / "bin" / program
        wrapper.parent.mkdir()
        wrapper.write_text(f'#!/bin/bash\nREAL="{cpu_build.bin / program}"\n{script}\n')
        wrapper.chmod(0o755)
        wrapper.with_name("llama-quantize").symlink_to(cpu_build.bin / "llama-quantize")
        return replace(cpu_build, bin=wrapper.parent, library_dirs=(cpu_build.bin,))

    return make
