import ctypes
import shutil

import pytest

from harness.build import ampere, builds, bundle, toolkit
from harness.errors import UserError
from harness.source import tree

PROJECT = """\
cmake_minimum_required(VERSION 3.18)
project(miniature CXX CUDA)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_library(ggml-cuda MODULE src/core.c src/two.cu)
set_target_properties(ggml-cuda PROPERTIES LIBRARY_OUTPUT_DIRECTORY bin CUDA_RUNTIME_LIBRARY Static)
set_source_files_properties(src/core.c PROPERTIES LANGUAGE CUDA)
set_source_files_properties(src/two.cu PROPERTIES COMPILE_OPTIONS -gencode=arch=compute_90a,code=sm_90a)
"""
TELLS = 'extern "C" int %s() { const int archs[] = {__CUDA_ARCH_LIST__}; return archs[sizeof(archs)/4 - 1] + %d; }\n'


@pytest.fixture(scope="module")
def cuda():
    """That of the user's cache, not the miniature's."""
    return toolkit.ensure(["90"])


def test_the_series_own_files_alone_are_built_for_ampere_and_again_after_an_edit(cuda, applied, tmp_path):
    applied.edit(applied.root / "patches/series.toml", "c/two.c", "c/two.cu")
    (applied.root / "ggml_kernels/c/two.c").rename(applied.root / "ggml_kernels/c/two.cu")
    checkout = tree.apply(applied.series())
    (checkout.path / "CMakeLists.txt").write_text(PROJECT)
    (checkout.path / "src/core.c").write_text(TELLS % ("theirs", 0))
    folder = builds.configured(checkout, cuda, "90")

    for edit in (0, 1):
        (checkout.path / "src/two.cu").write_text(TELLS % ("ours", edit))
        folder.build(["ggml-cuda"])
        files = [ampere.backend(folder), folder.path / ampere.BACKEND]
        loaded = [ctypes.CDLL(shutil.copy(file, tmp_path / f"{edit}-{n}.so")) for n, file in enumerate(files)]
        assert [(each.theirs(), each.ours() - edit) for each in loaded] == [(900, 800), (900, 900)]


def test_only_a_stand_in_is_held_to_the_shared_memory_of_those_cards(tmp_path):
    plain = builds.Build(tmp_path, True, {"arch": "90"})
    stand_in = builds.Build(tmp_path, True, {"arch": "90", builds.KERNELS_ARCH: ampere.ARCH})
    assert (plain.kernels_arch, stand_in.kernels_arch) == ("90", "80")
    assert stand_in.env().items() - plain.env().items() == ampere.VARIABLES.items()


def test_an_older_card_cannot_stand_in(tmp_path):
    with pytest.raises(UserError, match="after sm_80"):
        bundle.make(tmp_path / "out.tar.xz", arch="75", base=False, cpu=False, as_ampere=True)
