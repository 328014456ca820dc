"""A scripted GPU, on which the A/B's logic is tested with no real timing."""

import json
import shlex
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path

import pytest

from harness import paths
from harness.build import builds, gpu
from harness.build.builds import Build
from harness.build.native import TRACE_LIBRARY
from harness.check import runner
from harness.cli.main import main
from harness.measure import limits, result
from harness.measure.model_source import ModelFile, ModelSource
from harness.source import gguf_py, series
from harness.source.series import Patch, Series

SUITE = """
default = true
samples = 4

[[model]]
models = ["tiny-folded"]
tests = ["tg8"]
shares = true
expects = { fwht = ["fwht_rows"], matvec = ["matvec_rows"], prep = ["prep_activations"] }
superseded = { fwht = "prep" }

[[model]]
models = ["tiny-folded"]
tests = ["pp8"]
"""


@pytest.fixture
def patches() -> Series:
    """The real pin, with a series of three toggles of which one depends on another."""
    return replace(
        series.load(),
        patches=(
            Patch("base"),
            Patch("fwht", depends=("base",), toggle="GGML_CUDA_FWHT_LEGACY", kernels=("fwht_rows",)),
            Patch("matvec", ("cuda/m.cu",), ("base",), "GGML_CUDA_MATVEC_LEGACY", kernels=("matvec_rows",)),
            Patch("prep", depends=("fwht",), toggle="GGML_CUDA_PREP_LEGACY", kernels=("prep_activations",)),
        ),
    )


@pytest.fixture
def bench(tmp_path, monkeypatch) -> Path:
    """An empty folder in place of bench/, with the real graphs."""
    folder, data = tmp_path / "bench", paths.data
    folder.mkdir()
    (folder / "graphs").symlink_to(data("bench") / "graphs")
    monkeypatch.setattr(paths, "data", lambda name: folder if name == "bench" else data(name))
    return folder


@dataclass
class Rig:
    folder: Path
    capsys: pytest.CaptureFixture[str]
    checks: list[runner.CheckResult] = field(
        default_factory=lambda: [runner.CheckResult("ops", "patched", True, 9, "")]
    )
    info: dict[str, str] = field(default_factory=lambda: {"series": "abc"})
    out: str = ""
    err: str = ""

    def script(self, build: str = "patched", **behaviour: object) -> None:
        folder = self.folder / build
        folder.mkdir(exist_ok=True)
        for program in ("bench", "server"):
            source = Path(__file__).with_name(f"fake_llama_{program}.py").read_text()
            (folder / f"llama-{program}").write_text(f"#!{sys.executable} -S\n{source}")
            (folder / f"llama-{program}").chmod(0o755)
        (folder / TRACE_LIBRARY).touch()
        (folder / "behaviour.json").write_text(json.dumps(behaviour))

    def build(self, base: bool = False, server: bool = False) -> Build:
        return Build(self.folder / ("stock" if base else "patched"), True, self.info)

    def harness(self, *args: str) -> int:
        with pytest.raises(SystemExit) as ending:
            main(list(args))
        self.out, self.err = self.capsys.readouterr()
        return ending.value.code

    def follow(self, hint: str) -> int:
        """Run the command that the last output printed after `hint`."""
        program, *args = shlex.split((self.out + self.err).split(hint)[1].splitlines()[0])
        assert program == "harness"
        return self.harness(*args)

    def ab(self, *args: str, output: str = "run.json") -> int:
        return self.harness("ab", "--legacy", "-o", output, *args)

    def result(self, name: str = "run.json") -> result.Result:
        return result.load(self.folder / name)

    def calls(self) -> list[str]:
        log = self.folder / "patched" / "calls.log"
        return log.read_text().split() if log.exists() else []


@pytest.fixture
def rig(tmp_path, monkeypatch, capsys, patches, bench) -> Rig:
    rig = Rig(tmp_path / "é rig", capsys)
    rig.folder.mkdir()
    rig.script()
    (bench / "decode.toml").write_text(SUITE)
    monkeypatch.chdir(rig.folder)
    gguf_py.load()  # from the real cache
    monkeypatch.setenv("GGML_KERNELS_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(series, "load", lambda: patches)
    monkeypatch.setattr(gpu, "detect", lambda: gpu.Gpu("Scripted GPU", "90", "580", 80 << 30))
    monkeypatch.setattr(builds, "ensure", rig.build)
    monkeypatch.setattr(runner, "run", lambda *args, **options: rig.checks)
    monkeypatch.setattr(limits, "measure", lambda programs: (2e12, 900.0))
    file = ModelFile(Path(__file__), True, "llama", frozenset(["Q4_K"]), 1000, 2_000_000_000, None)
    fetch = ModelSource.fetch
    monkeypatch.setattr(ModelSource, "fetch", lambda source: fetch(source) if source.path else file)
    return rig
