import os
import re
import shutil
import sys
import zipfile
from pathlib import Path

import pytest

from harness.build import (
    builds,
    cmake,
    conda,
    cuda_releases,
    doctor,
    gpu,
    native,
    runtime,
    strict,
    toolkit,
    toolkit_setup,
)
from harness.check import command
from harness.errors import CheckFailed, UserError
from harness.source import tree

NVIDIA_LAYOUT = [
    "bin/nvcc",
    *(f"targets/x86_64-linux/include/{name}" for name in ("cuda_runtime.h", "cublas_v2.h", "nvml.h")),
    "targets/x86_64-linux/include/cccl/cub/version.cuh",
    *(f"targets/x86_64-linux/lib/{name}" for name in ("libcudart.so", "libcublas.so", "stubs/libcuda.so")),
    "extras/CUPTI/include/cupti.h",
    "extras/CUPTI/lib64/libcupti.so",
]


def lay_out(root, names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def stand_in(root, version, archs, *, error=""):
    """A complete toolkit whose nvcc answers questions, and compiles anything unless it has an `error`."""
    lay_out(root, NVIDIA_LAYOUT)
    (root / "targets/x86_64-linux/include/cccl/cub/version.cuh").write_text("#define CUB_VERSION 300001")
    compiles = f"echo '{error}' >&2; exit 1" if error else "true"
    answers = f"--version) echo V{version};; --list-gpu-code) printf 'sm_%s\\n' {archs};; *) {compiles};;"
    (root / "bin/nvcc").write_text(f"#!/bin/sh\ncase $1 in {answers} esac\n")
    (root / "bin/nvcc").chmod(0o755)
    return root


@pytest.fixture
def cuda_home(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "cuda"))
    return stand_in(tmp_path / "cuda", "13.0.88", "75 86 90 120")


def test_a_users_complete_toolkit_is_preferred(cuda_home):
    found = toolkit.find()
    assert found.root == cuda_home
    assert found.runtime_folders() == (cuda_home / "targets/x86_64-linux/lib", cuda_home / "extras/CUPTI/lib64")


def test_an_incomplete_toolkit_is_passed_over(cuda_home):
    (cuda_home / "targets/x86_64-linux/lib/libcublas.so").unlink()
    assert toolkit.Toolkit(cuda_home).missing() == ["libcublas.so"]
    assert toolkit.find() != toolkit.Toolkit(cuda_home)


def test_a_bundle_gathers_libraries_from_the_toolkit_and_from_wheels(cuda_home, tmp_path, monkeypatch):
    lay_out(cuda_home, ["targets/x86_64-linux/lib/libcudart.so.99", "extras/CUPTI/lib64/libcupti.so.99"])
    with pytest.raises(UserError, match=r"cannot find libcublas\.so\.99, libcublasLt\.so\.99\."):
        runtime.library_folders("99.0.1")
    lay_out(tmp_path, ["nvidia/cu99/lib/libcublas.so.99", "nvidia/cu99/lib/libcublasLt.so.99"])
    monkeypatch.syspath_prepend(tmp_path)
    expected = (cuda_home / "targets/x86_64-linux/lib", tmp_path / "nvidia/cu99/lib", cuda_home / "extras/CUPTI/lib64")
    assert runtime.library_folders("99.0.1") == expected


@pytest.fixture
def real_toolkit():
    return toolkit.find() or pytest.skip("needs a CUDA toolkit; `harness lint` sets one up")


def test_the_real_toolkit_refuses_an_unknown_architecture(real_toolkit):
    assert real_toolkit.objection(["90"], None) is None
    assert re.search(r"cannot compile for sm_19.*\b90\b", real_toolkit.objection(["90", "19"], None))
    with pytest.raises(UserError, match="compiles for sm_19"):
        toolkit.ensure(["19"])


def test_the_strict_compile_fails_on_a_warning_that_one_architecture_alone_has(real_toolkit, tmp_path):
    source = tmp_path / "kernel.cu"
    source.write_text("__global__ void kernel() {\n#if __CUDA_ARCH__ == 750\n    int unused;\n#endif\n}\n")
    command = f"'{real_toolkit.nvcc}' --generate-code=arch=compute_90,code=[sm_90] -c '{source}' -o kernel.o"
    strict.compile_one(source, command, ["90"])
    with pytest.raises(CheckFailed, match=r"(?s)kernel\.cu fails for sm_90, sm_75.*unused"):
        strict.compile_one(source, command, ["90", "75"])


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Describes a machine with an empty cache, on which setting a toolkit up gives a stand-in."""
    monkeypatch.setenv("GGML_KERNELS_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(conda, "can_give", lambda prefix: True)
    monkeypatch.setattr(toolkit_setup, "toolkit", lambda root, version: stand_in(root, version, "70 75 86 90 120"))

    def describe(arch, driver, glibc="2.36", own=None, **options):
        monkeypatch.setattr(gpu, "visible", lambda: [gpu.Gpu("A card", arch, driver, 1 << 33)])
        monkeypatch.setattr(cuda_releases, "glibc", lambda: glibc)
        toolkits = [toolkit.Toolkit(stand_in(tmp_path / "own", *own, **options))] if own else []
        monkeypatch.setattr(toolkit, "installed", lambda: toolkits)

    return describe


@pytest.mark.parametrize(
    ("arch", "driver", "glibc", "own", "chosen", "reason"),
    [
        ("90", "580.65.06", "2.36", None, "cuda-13.0", None),
        ("90", "580.65.06", "2.43", None, "cuda-13.2", None),
        ("86", "550.163.01", "2.36", None, "cuda-12.9", None),
        ("86", "535.247.01", "2.36", None, "cuda-12.6", None),
        ("70", "580.65.06", "2.39", None, "cuda-12.9", None),
        ("86", "550.163.01", "2.41", ("12.4.131", "70 86 90"), "own", None),
        ("120", "580.65.06", "2.39", ("12.4.131", "70 86 90"), "cuda-13.0", "cannot compile for sm_120"),
        ("86", "535.247.01", "2.36", ("11.8.89", "70 86 90"), "cuda-12.6", "older than 12.0"),
        ("86", "550.163.01", "2.36", ("13.0.88", "86 90"), "cuda-12.9", "needs driver 580"),
    ],
)
def test_the_toolkit_suits_driver_card_and_c_library(machine, arch, driver, glibc, own, chosen, reason):
    machine(arch, driver, glibc, own)
    said = " ".join(f"{each.detail} {each.remedy}" for each in doctor.examine() if each.subject == "toolkit")
    assert (reason or "") in said
    assert ("passed over" in said) == bool(reason)
    assert chosen == "own" or f"sets up CUDA {chosen.removeprefix('cuda-')}" in said
    assert toolkit.ensure([arch]).root.name == chosen


def test_a_build_for_another_machine_is_not_held_to_this_ones_driver(machine):
    machine("70", "535.247.01")
    assert toolkit.ensure(["90"]).root.name == "cuda-13.0"


def test_a_toolkit_that_compiles_nothing_here_is_passed_over(machine):
    clash = "mathcalls.h(206): error: exception specification is incompatible with that of rsqrt"
    machine("90", "580.65.06", "2.42", ("13.0.88", "90"), error=clash)
    assert any(clash in finding.detail for finding in doctor.examine())
    assert toolkit.ensure(["90"]).root.name == "cuda-13.2"


@pytest.mark.parametrize(
    ("arch", "driver", "glibc", "client", "remedy"),
    [
        ("86", "470.256.02", "2.36", True, "Install driver 525"),
        ("86", "550.163.01", "2.41", True, "Install driver 580 or later, or your distribution's"),
        ("70", "580.65.06", "2.42", True, "Install your distribution's"),
        ("86", "535.247.01", "2.36", False, "apt install nvidia-cuda-toolkit.*micromamba"),
    ],
)
def test_a_machine_that_no_toolkit_suits_is_told_the_remedy(machine, monkeypatch, arch, driver, glibc, client, remedy):
    machine(arch, driver, glibc)
    monkeypatch.setattr(conda, "can_give", lambda prefix: client)
    monkeypatch.setattr(toolkit_setup, "toolkit", toolkit_setup.require_client)
    (missing,) = [finding for finding in doctor.examine() if finding.status == "missing"]
    assert re.search(remedy, missing.remedy)
    with pytest.raises(UserError, match=remedy):
        toolkit.ensure([arch])


def test_the_tracer_compiles_with_a_toolkit_among_the_systems_headers(real_toolkit, applied, monkeypatch):
    """As Debian lays it out: the headers' folder is /usr/include."""
    monkeypatch.setenv("CPATH", os.pathsep.join(str(real_toolkit.header_folder(h)) for h in ("cupti.h", "cuda.h")))
    monkeypatch.setattr(toolkit.Toolkit, "header_folder", lambda self, name: Path("/usr/include"))
    folder = builds.configured(tree.apply(applied.series()), None, None)
    native.build_tracer(folder, real_toolkit)
    assert (folder.path / "bin" / native.TRACE_LIBRARY).exists()


def test_the_toolkit_is_set_up_whatever_pips_settings(tmp_path, monkeypatch):
    wheel = {
        "nvidia/cu13/include/cuda.h": "CUresult cuInit(int);",
        "nvidia/cu13/lib/libcudart.so.13": "",
        "cuda_toolkit-13.0.1.dist-info/METADATA": "Metadata-Version: 2.1\nName: cuda-toolkit\nVersion: 13.0.1\n",
        "cuda_toolkit-13.0.1.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "cuda_toolkit-13.0.1.dist-info/RECORD": "",
    }
    with zipfile.ZipFile(tmp_path / "cuda_toolkit-13.0.1-py3-none-any.whl", "w") as file:
        for name, text in wheel.items():
            file.writestr(name, text)
    settings = {"PIP_USER": 1, "PIP_NO_INDEX": 1, "PIP_FIND_LINKS": tmp_path, "GGML_KERNELS_HOME": tmp_path / "home"}
    for name, value in settings.items():
        monkeypatch.setenv(name, str(value))
    cuda = toolkit.managed("13.0")
    toolkit_setup.toolkit(cuda.root, "13.0")
    assert cuda.library_folder("libcudart.so") == cuda.library_folder("stubs/libcuda.so") == cuda.root / "lib64"


def test_the_sanitizer_is_set_up_or_missed_before_the_build(machine, monkeypatch):
    machine("90", "580.65.06")
    monkeypatch.setattr(toolkit.shutil, "which", lambda name, path: None)
    monkeypatch.setattr(conda, "ensure", lambda prefix, packages: Path(*packages))
    assert toolkit.sanitizer() == Path("cuda-sanitizer-api/cuda-version=13/compute-sanitizer")
    monkeypatch.setattr(conda, "can_give", lambda prefix: False)
    monkeypatch.setattr(builds, "ensure", lambda **options: pytest.fail("the build began"))
    with pytest.raises(UserError, match=r"needs compute-sanitizer.*micromamba"):
        command.run(command.Options(None, "quick", True, [], [], None))


def test_ccache_is_set_up_once_and_a_failure_stops_no_build(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("GGML_KERNELS_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PATH", str(tmp_path))
    client = tmp_path / conda.CLIENT
    client.write_text("#!/bin/sh\necho no network >&2; exit 1\n")
    client.chmod(0o755)
    cmake.add_ccache()
    assert re.search(r"(?s)building without ccache.*no network", capsys.readouterr().err)

    client.write_text(
        f"#!{sys.executable}\nimport pathlib, sys\n"
        "folder = pathlib.Path(sys.argv[sys.argv.index('--prefix') + 1], 'bin')\n"
        "folder.mkdir(parents=True)\n(folder / sys.argv[-1]).touch(0o755)\n"
    )
    cmake.add_ccache()
    client.unlink()
    cmake.add_ccache()
    assert shutil.which("ccache", path=cmake.search_path()) == str(conda.location("ccache") / "bin/ccache")
