import json
import shutil
import subprocess
from pathlib import Path

import pytest

from harness.build import package, payload
from harness.errors import UserError
from harness.models import synth

# What the manual asks of the machine, and the container's base image has.
SYSTEM = ("ld-linux*", "libc.so.6", "libm.so.6", "libstdc++.so.6", "libgcc_s.so.1", "libssl.so.3", "libcrypto.so.3")


@pytest.fixture(scope="module")
def carried(cpu_build):
    return payload.gather(cpu_build, ["llama-bench", "libggml-cpu.so"])


@pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")
def test_the_archive_runs_from_any_folder_with_nothing_but_the_basic_libraries(carried, tmp_path):
    archive = tmp_path / "été 1.tar.gz"
    for _ in range(2):
        package.write(archive, carried)
    subprocess.run(["sha256sum", "--check", f"{archive.name}.sha256"], cwd=tmp_path, check=True)
    subprocess.run(["tar", "-xf", archive], cwd=tmp_path, check=True)

    libraries = [file for name in SYSTEM for top in ("lib*", "lib/*-gnu") for file in Path("/").glob(f"{top}/{name}")]
    mounts = {file: file for file in libraries} | {tmp_path / package.FOLDER: "/a place", synth.ensure("tiny"): "/m"}
    box = ["bwrap", "--proc", "/proc", *(word for pair in mounts.items() for word in ("--ro-bind", *pair))]
    bench = ["/a place/bin/llama-bench", "-m", "/m", "-p", "0", "-n", "2", "-r", "1", "-t", "1", "-o", "json"]
    assert json.loads(subprocess.check_output([*box, *bench]))[0]["avg_ts"] > 0


@pytest.mark.parametrize("name", ["tools.tar.gz", "tools.tar.gz.sha256"])
def test_another_file_in_its_place_is_kept(carried, tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(UserError, match="left as it is"):
        package.write(tmp_path / "tools.tar.gz", carried)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_with_no_gpu_the_users_architectures_must_be_named(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(UserError, match="--arch 86"):
        package.make(tmp_path, cpu=False, archs=[])
