"""Fixtures for the real builds, and for a miniature project on which the harness can be driven into every corner."""

import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from harness import paths
from harness.build import builds, gpu
from harness.source import gguf_py, series, tree


def pytest_configure() -> None:
    os.environ.setdefault(builds.QUICK, "1")
    # A shell's background job ignores Ctrl-C, and so would the children that the tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("gpu") and gpu.detect() is None:
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session")
def cpu_build() -> builds.Build:
    """The real series, and the drafts that the user chose, on the real pin, built for the CPU in the user's cache."""
    return builds.ensure(cpu=True, server=True)


@pytest.fixture(scope="session")
def gpu_build() -> builds.Build:
    """The real series, built for this machine's GPU. Only for tests with the `gpu` marker."""
    return builds.ensure()


@pytest.fixture
def wait_until() -> Callable[[Callable[[], object]], None]:
    """Waits for something that another process does."""

    def wait(condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + 120
        while not condition():
            assert time.monotonic() < deadline, "it never happened"
            time.sleep(0.02)

    return wait


@pytest.fixture
def is_running() -> Callable[[int], bool]:
    """Whether a process exists, and is not a zombie."""

    def running(pid: int) -> bool:
        try:
            return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
        except (FileNotFoundError, ProcessLookupError):
            return False

    return running


# Like upstream's, it finds the backend's sources by a glob.
CMAKE_LISTS = """\
cmake_minimum_required(VERSION 3.14)
project(miniature C)
file(GLOB SOURCES src/*.c)
add_library(ggml-cpu STATIC ${SOURCES})
"""
CORE = "".join(f"int line_{n};\n" for n in range(1, 41))
SERIES = """\
[upstream]
commit = "{commit}"
package = "miniature==1.0"
sha256 = "{sha256}"
subdir = "vendor/llama.cpp"

[folders]
c = "src"

[[patch]]
name = "base"
files = ["c/shared.h"]

[[patch]]
name = "one"
depends = ["base"]
toggle = "ONE_LEGACY"
files = ["c/one.c"]

[[patch]]
name = "two"
depends = ["base"]
toggle = "TWO_LEGACY"
files = ["c/two.c"]
"""


def hook(name: str, after: int) -> str:
    """A patch file that adds one line to the miniature upstream."""
    context = [f" int line_{n};\n" for n in range(after - 2, after + 4)]
    return (
        f"Subject: add {name}\n\nWhy {name} exists: déjà vu.\n\n"
        "diff --git a/src/core.c b/src/core.c\n--- a/src/core.c\n+++ b/src/core.c\n"
        f"@@ -{after - 2},6 +{after - 2},7 @@ int line_{after - 3};\n"
        + "".join([*context[:3], f"+int hook_{name};\n", *context[3:]])
    )


@dataclass
class Miniature:
    """A small real upstream, a series of three patches for it, and an empty cache."""

    root: Path
    upstream: Path
    home: Path

    @property
    def tree(self) -> Path:
        return self.home / "trees" / "patched" / "llama.cpp"

    def series(self) -> series.Series:
        return series.load(self.root)

    def git(self, *args: str | Path, cwd: Path | None = None) -> str:
        """Git as a user runs it, by default in the patched tree."""
        identity = ["-c", "user.name=A User", "-c", "user.email=user@example.org", "-c", "commit.gpgsign=false"]
        return subprocess.check_output(["git", *identity, *args], cwd=cwd or self.tree, text=True).strip()

    def edit(self, path: Path, old: str, new: str) -> None:
        text = path.read_text()
        assert old in text
        path.write_text(text.replace(old, new))

    def files(self) -> dict[Path, bytes]:
        """The series' side of things."""
        found = [*self.root.glob("patches/*"), *self.root.glob("ggml_kernels/*/*")]
        return {path: path.read_bytes() for path in found}

    def command(self, *args: str) -> list[str]:
        """The command line of a `harness` that has this series for its own."""
        if not (self.root / "harness").exists():
            shutil.copytree(paths.PACKAGE, self.root / "harness")
        return ["env", f"PYTHONPATH={self.root}", sys.executable, "-P", "-m", "harness", *args]

    def harness(self, *args: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run(self.command(*args), capture_output=True, text=True)


@pytest.fixture
def miniature(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Miniature:
    place = tmp_path / "a café"
    project = Miniature(place / "project", place / "upstream", place / "home")
    monkeypatch.setenv("GGML_KERNELS_HOME", str(project.home))
    monkeypatch.setenv("XDG_STATE_HOME", str(place / "state"))
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    monkeypatch.delenv(series.DRAFTS, raising=False)

    def write(folder: Path, files: dict[str, str]) -> None:
        for name, text in files.items():
            paths.write_if_changed(folder / name, text.encode())

    write(project.upstream, {"CMakeLists.txt": CMAKE_LISTS, "src/core.c": CORE})
    for args in (("init", "-q"), ("add", "."), ("commit", "-qm", "the pin")):
        project.git(*args, cwd=project.upstream)
    commit = project.git("rev-parse", "HEAD", cwd=project.upstream)
    write(
        project.root,
        {
            "patches/series.toml": SERIES.format(commit=commit, sha256="0" * 64),
            "patches/base.patch": "Subject: add what is shared\n",
            "patches/one.patch": hook("one", after=10),
            "patches/two.patch": hook("two", after=30),
            "ggml_kernels/c/shared.h": "#define SHARED 1\n",
            "ggml_kernels/c/one.c": '#include "shared.h"\nint one = SHARED;\n',
            "ggml_kernels/c/two.c": "int two = 2;\n",
        },
    )
    return project


@pytest.fixture
def applied(miniature: Miniature) -> Miniature:
    """The miniature, with its series applied."""
    tree.apply(miniature.series(), upstream=str(miniature.upstream))
    return miniature


@pytest.fixture
def handmade() -> Callable[..., Path]:
    """Writes a GGUF file with an F16 embedding, or with the `tensors` named. `a__b=1` sets the key `a.b`."""
    gguf = gguf_py.load()

    def write(path, *, seed=0, tensors=("token_embd.weight",), endianess="LITTLE", **keys):
        path.parent.mkdir(exist_ok=True)
        file = gguf.GGUFWriter(path, "llama", endianess=gguf.GGUFEndian[endianess])
        for key, value in keys.items():
            kind = gguf.GGUFValueType.get_type(value)
            file.add_key_value(key.replace("__", "."), value, kind)
        for name in tensors:
            file.add_tensor(name, np.random.default_rng(seed).standard_normal((4, 64)).astype(np.float16))
        file.write_header_to_file()
        file.write_kv_data_to_file()
        file.write_tensors_to_file()
        file.close()
        return path

    return write
