import io
import random
import subprocess
import sys
import tarfile
from importlib import metadata
from pathlib import Path

import pytest

from harness.build import bundle

COMPILED = ["numpy", "scipy", "matplotlib"]
WITH_THEM = ["contourpy", "cycler", "fonttools", "kiwisolver", "pillow", "pyparsing", "python-dateutil", "six"]


def test_equal_and_nearly_equal_files_are_stored_once():
    first = random.Random(0).randbytes(3_000_000)  # Longer than the preset's own window.
    contents = {"first": first, "same": first, "similar": b"patched" + first}
    archive = bundle.Archive()
    for name, content in contents.items():
        archive.add(name, content)
    archive.split_here()
    archive.add("last", b"in a second stream")
    packed = archive.compressed()
    assert len(packed) < 1.1 * len(first)
    with tarfile.open(fileobj=io.BytesIO(packed)) as tar:
        unpacked = {Path(entry.name).name: tar.extractfile(entry).read() for entry in tar.getmembers()}
    assert unpacked == contents | {"last": b"in a second stream"}


@pytest.fixture(scope="module")
def box(cpu_build, tmp_path_factory):
    """Runs an unpacked bundle with no git, no compiler, no cache, and a Python that has only the compiled packages."""
    place = tmp_path_factory.mktemp("a böx")
    bundle.write(place / "bundle.tar.xz", {"patched": cpu_build})
    subprocess.run(["tar", "xf", "bundle.tar.xz"], cwd=place, check=True)

    subprocess.run([sys.executable, "-m", "venv", "--without-pip", place / "venv"], check=True)
    (packages,) = place.glob("venv/lib/python*/site-packages")
    wanted = {*COMPILED, *WITH_THEM}
    for distribution in (each for each in metadata.distributions() if each.name.lower() in wanted):
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            (packages / top).symlink_to(distribution.locate_file(top))
    (place / "venv/bin/dirname").symlink_to("/usr/bin/dirname")

    def run(*args):
        env = {"PATH": str(place / "venv/bin"), "HOME": str(place), "CUDA_VISIBLE_DEVICES": ""}
        return subprocess.run(
            [place / bundle.FOLDER / "run.sh", *args], cwd=place, env=env, capture_output=True, text=True
        )

    return run


def test_a_bundle_checks_and_measures_on_a_bare_box(box):
    assert "bundle  ok" in box("doctor").stdout
    measured = box("ab", "--legacy", "--only", "qkv")
    assert measured.returncode == 0, measured.stderr
    assert "No CUDA patch was exercised" in measured.stdout


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["apply"], "no source tree"),
        (["build", "--base"], "no stock build"),
        (["build", "--arch", "90"], "harness bundle --arch 90"),
    ],
)
def test_a_bundle_says_what_it_cannot_do(box, args, message):
    refused = box(*args)
    assert refused.returncode == 2
    assert message in refused.stderr
