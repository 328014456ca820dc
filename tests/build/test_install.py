import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from harness import paths
from harness.build import builds, cpu_variant, extras, gpu, install, payload, release
from harness.errors import CheckFailed, UserError
from harness.models import synth
from harness.source import tree

# Like upstream's: tools that link a versioned library, and load a backend from their own folder.
CMAKE_LISTS = """\
cmake_minimum_required(VERSION 3.14)
project(miniature C)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)
add_library(llama SHARED src/one.c)
set_target_properties(llama PROPERTIES VERSION 1.0.0 SOVERSION 1)
add_library(ggml-cpu MODULE src/two.c)
add_library(ggml-cuda MODULE backend.c)
target_link_libraries(ggml-cuda ${CUDAToolkit_ROOT}/lib/libcudart.so)
foreach(tool llama-server llama-cli llama-bench)
    add_executable(${tool} tool.c)
    target_link_libraries(${tool} llama dl)
endforeach()
"""
TOOL = """\
#include <dlfcn.h>
#include <stdio.h>
extern int one;
int main(void) {
    void * backend = dlopen("$ORIGIN/libggml-cuda.so", RTLD_NOW);
    printf("%d %s", one, backend ? ((const char * (*)(void)) dlsym(backend, "device"))() : "CPU");
}
"""


def output(*command, **options):
    return subprocess.check_output(command, text=True, errors="replace", stdin=subprocess.DEVNULL, **options)


def test_the_tools_run_with_the_cache_and_its_toolkit_deleted(applied, tmp_path, monkeypatch):
    cuda = builds.Toolkit(applied.home / "toolkit")
    lib = cuda.root / "lib"
    lib.mkdir(parents=True)
    runtime = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcudart.so.99", "-o", lib / "libcudart.so.99", "-xc", "-"]
    subprocess.run(runtime, input=b'const char * name = "CUDA0";', check=True)
    (lib / "libcudart.so").symlink_to("libcudart.so.99")
    checkout = tree.apply(applied.series())
    backend = "extern const char * name;\nconst char * device(void) { return name; }\n"
    for name, text in {"CMakeLists.txt": CMAKE_LISTS, "tool.c": TOOL, "backend.c": backend}.items():
        (checkout.path / name).write_text(text)
    folder = builds.configured(checkout, cuda, "90")
    folder.build(["all"])
    assert output(folder.path / "bin/llama-cli") == "1 CUDA0"

    build = builds.Build(folder.path / "bin", True, {"arch": "90"}, cuda.runtime_folders())
    links = install.write(tmp_path / "a préfixe", payload.gather(build, [*install.MAIN_TOOLS, "libggml-cuda.so"]))
    shutil.rmtree(applied.home)
    prefix = (tmp_path / "a préfixe").rename(tmp_path / "moved")
    (tmp_path / "libc.so.6").write_text("The working directory is not searched.")
    assert [output(prefix / "bin" / link.name, cwd=tmp_path) for link in links] == ["1 CUDA0"] * 3

    monkeypatch.setattr(gpu, "visible", lambda: cards)
    cards = [gpu.Gpu("H100", "90", "580", 1), gpu.Gpu("A10", "86", "580", 1)]
    install.require_gpus_in_use(prefix, "90")
    with pytest.raises(CheckFailed, match="do not see the H100 and the A10"):
        install.require_gpus_in_use(prefix, "86-90")
    (prefix / install.FOLDER / "libcudart.so.99").unlink()
    with pytest.raises(CheckFailed, match="do not see the H100"):
        install.require_gpus_in_use(prefix, "90")


@pytest.fixture
def carried(tmp_path):
    files = {name: tmp_path / "build" / name for name in (*install.MAIN_TOOLS, "libold.so")}
    for file in files.values():
        paths.write_if_changed(file, b"first")
    return payload.Payload(files, {"arch": "cpu"})


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_reinstall_replaces_its_own_files_and_keeps_the_users(carried, tmp_path):
    prefix = tmp_path / "prefix"
    prefix.mkdir()
    (tmp_path / "elsewhere/deep").mkdir(parents=True)
    (prefix / "bin").symlink_to(tmp_path / "elsewhere/deep")
    install.write(prefix, carried)
    (prefix / install.FOLDER / "notes.txt").write_text("mine")
    carried.files.pop("libold.so")
    carried.files["llama-cli"].write_text("second")
    with (prefix / "bin/llama-cli").open() as running:
        install.write(prefix, carried)
        assert running.read() == "first"
    assert (prefix / "bin/llama-cli").read_text() == "second"
    assert {path.name for path in (prefix / install.FOLDER).iterdir()} == {
        *install.MAIN_TOOLS,
        install.MANIFEST,
        "notes.txt",
    }


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("bin/llama-server", "bin/llama-server\nMove them away"),
        ("lib/ggml-kernels/libold.so", "libold.so\nMove them away"),
        ("lib/ggml-kernels/installed.json", "is damaged"),
    ],
)
@pytest.mark.parametrize("installed", [False, True])
def test_a_file_that_it_did_not_write_stops_it(carried, tmp_path, name, message, installed):
    prefix = tmp_path / "prefix"
    if installed:
        install.write(prefix, carried)
    paths.write_if_changed(prefix / name, b"someone else's")
    before = contents(prefix)
    with pytest.raises(UserError, match=message):
        install.write(prefix, carried)
    assert contents(prefix) == before


def test_a_failed_copy_leaves_the_earlier_install(carried, tmp_path):
    install.write(tmp_path / "prefix", carried)
    before = contents(tmp_path / "prefix")
    carried.files["llama-cli"].write_text("second")
    with pytest.raises(IsADirectoryError):
        install.write(tmp_path / "prefix", replace(carried, files=carried.files | {"libnew.so": tmp_path}))
    assert contents(tmp_path / "prefix") == before


def test_a_bad_prefix_is_refused_before_anything_is_built(miniature):
    refused = miniature.harness("install", "--prefix", str(miniature.root / "patches/one.patch"))
    assert (refused.returncode, refused.stderr.count("\n")) == (2, 1)
    assert "one.patch is not a folder" in refused.stderr
    assert not miniature.home.exists()


def test_the_best_cpu_variant_is_the_only_one_compiled(applied):
    checkout = tree.apply(applied.series())
    (checkout.path / "score.c").write_text("int ggml_backend_score(void) { return SCORE; }\n")
    (checkout.path / "CMakeLists.txt").write_text(
        CMAKE_LISTS.partition("add_library")[0]
        + "".join(
            f"add_library({name}-feats OBJECT score.c)\nadd_library({name} MODULE src/two.c)\n"
            f"target_compile_options({name}-feats PRIVATE -fPIC -DSCORE={score})\n"
            for name, score in {"ggml-cpu-old": 1, "ggml-cpu-right": 9, "ggml-cpu-too-new": 0}.items()
        )
    )
    (built,) = cpu_variant.build(checkout)
    assert [path.name for path in built.parent.iterdir()] == [built.name] == ["libggml-cpu-right.so"]
    assert [path.exists() for path in cpu_variant.build(checkout, every=True)] == [True] * 3


def test_the_real_tools_run_from_a_prefix(cpu_build, tmp_path):
    carried = payload.gather(cpu_build, ["llama-server", "llama-bench", "libggml-cpu.so"])
    install.write(tmp_path, carried)
    model = synth.ensure("tiny")
    command = [tmp_path / "bin/llama-bench", "-m", model, "-p", "0", "-n", "2", "-r", "1", "-t", "1", "-o", "json"]
    assert json.loads(output(*command))[0]["avg_ts"] > 0
    loaded = output("ldd", tmp_path / install.FOLDER / "llama-server")
    assert f"{tmp_path / install.FOLDER}/libllama" in loaded
    assert "not found" not in loaded
    assert str(paths.home()) not in loaded


def test_an_install_of_the_first_release_updates_in_place(carried, tmp_path, capsys):
    """earlier/installed.json is what commit 3ddc241 wrote for these files."""
    prefix, folder = tmp_path / "prefix", tmp_path / "prefix" / install.FOLDER
    for name in (*install.MAIN_TOOLS, "libllama.so.1", "libgone.so"):
        paths.write_if_changed(folder / name, f"the earlier {name}".encode())
    shutil.copy(Path(__file__).with_name("earlier") / install.MANIFEST, folder)
    paths.write_if_changed(prefix / "bin/llama-quantize", b"the user's own, since that release had none")
    for tool in install.MAIN_TOOLS:
        (prefix / "bin" / tool).symlink_to(f"../lib/ggml-kernels/{tool}")

    new = dict.fromkeys(["libllama.so.1", "llama-quantize", "llama-tts", "include/llama.h"], carried.files["llama-cli"])
    tools = install.write(prefix, replace(carried, files=carried.files | new, links={"libllama.so": "libllama.so.1"}))
    assert {file.read_text() for file in (*tools, folder / "libllama.so", folder / "include/llama.h")} == {"first"}
    assert not (folder / "libgone.so").exists()
    assert folder / "llama-quantize" in tools
    assert (prefix / "bin/llama-quantize").read_text().startswith("the user's own")
    assert "bin/llama-quantize is not ours" in capsys.readouterr().err

    install.write(prefix, carried)
    assert {path.name for path in (prefix / "bin").iterdir()} == {*install.MAIN_TOOLS, "llama-quantize"}
    assert {path.name for path in folder.rglob("*") if not path.is_dir()} == {*carried.files, install.MANIFEST}


def test_what_cannot_be_built_is_named_before_anything_is_compiled(applied, tmp_path, monkeypatch, capsys):
    (tmp_path / "openssl").mkdir()
    (tmp_path / "openssl/ssl.h").write_text("#define OPENSSL_VERSION_MAJOR 1\n")
    (tmp_path / "node").write_text("#!/bin/sh\necho v20.19.0\n")
    (tmp_path / "node").chmod(0o755)
    monkeypatch.setenv("CPATH", str(tmp_path))
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(extras.conda, "CLIENT", "no-such-client")
    patches = applied.series()
    monkeypatch.setattr(release.series, "load", lambda: patches)
    monkeypatch.setattr(release.BuildFolder, "build", lambda *args: sys.exit("the compile begins"))
    named = r"(?s)no HTTPS.*libssl-dev.*no chat page.*Node\.js 22"
    with pytest.raises(UserError, match=named):
        release.Release(None).tools(whole=True)
    with pytest.raises(SystemExit):
        release.Release(None).tools(whole=False)
    assert re.search(named, capsys.readouterr().err)


def test_one_build_serves_several_gpus(applied):
    arch = builds.choose_archs(cpu=False, archs=["sm_120", "8.6", "86"])
    folder = builds.configured(tree.apply(applied.series()), builds.Toolkit(applied.home / "toolkit"), arch)
    assert re.search("CMAKE_CUDA_ARCHITECTURES.*=86-real;120-real\n", (folder.path / "CMakeCache.txt").read_text())


@pytest.mark.parametrize("renames", range(1, 6))
def test_an_install_that_was_killed_among_its_renames_is_completed_by_the_next(carried, tmp_path, renames):
    prefix = tmp_path / "prefix"
    install.write(prefix, carried)
    for file in carried.files.values():
        file.write_text("second")
    code = f"""
import os, pathlib
from pathlib import PosixPath
from harness.build.install import write, Payload
left, replace = iter(range({renames} - 1)), os.replace
os.replace = lambda *paths: (replace(*paths), next(left, None) is None and os.kill(os.getpid(), 9))
write({prefix!r}, {carried!r})"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == -9
    install.write(prefix, carried)
    assert {path.name for path in (prefix / install.FOLDER).iterdir()} == {*carried.files, install.MANIFEST}
    assert (prefix / "bin/llama-cli").read_text() == "second"
