import pytest

from harness.build import runtime, strict, toolkit
from harness.errors import CheckFailed, UserError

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


@pytest.fixture
def cuda_home(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "cuda"))
    lay_out(tmp_path / "cuda", NVIDIA_LAYOUT)
    return tmp_path / "cuda"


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
    real_toolkit.require_arch("90")
    with pytest.raises(UserError, match=r"cannot compile for sm_19.*\b90\b"):
        real_toolkit.require_arch("19")


def test_the_strict_compile_fails_on_a_warning_that_one_architecture_alone_has(real_toolkit, tmp_path):
    source = tmp_path / "kernel.cu"
    source.write_text("__global__ void kernel() {\n#if __CUDA_ARCH__ == 750\n    int unused;\n#endif\n}\n")
    command = f"'{real_toolkit.nvcc}' --generate-code=arch=compute_90,code=[sm_90] -c '{source}' -o kernel.o"
    strict.compile_one(source, command, ["90"])
    with pytest.raises(CheckFailed, match=r"(?s)kernel\.cu fails for sm_90, sm_75.*unused"):
        strict.compile_one(source, command, ["90", "75"])
