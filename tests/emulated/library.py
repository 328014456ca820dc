"""Builds CUDA sources for the host, into a library that is preloaded beside the CPU backend."""

import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import paths
from harness.build import cmake, native
from harness.check import rows

HERE, CUDA = Path(__file__).parent, paths.data("ggml_kernels") / "cuda"
ROWS = [HERE / "rows.cpp", *(CUDA / f"rows/{group}-rows.cu" for group in rows.GROUPS)]
ROTATE = CUDA / "attention/ladder/rotate/attn-rotate-sm90.cu"
ATTN = [HERE / "attn.cpp", CUDA / "attention/ladder/attn.cu", ROTATE]
PLAN = [HERE / "planned.cpp", CUDA / "plan/plan.cu", CUDA / "plan/graph-query.cu"]
DECODE = [*PLAN, HERE / "decode.cpp", CUDA / "rows/fwht-rows.cu", *sorted(CUDA.glob("layer/[gpq]*.cu"))]
MATVEC = [*DECODE, HERE / "matvec.cpp", *sorted(CUDA.glob("matmul/*.cu")), CUDA / "layer/moe.cu"]


def build(cpu_build, folder, warp_size, sources, *defines):
    ggml, library = cpu_build.bin.parents[1] / "llama.cpp" / "ggml", folder / "device.so"
    flags = ["-std=c++17", "-O1", "-fPIC", "-U_FORTIFY_SOURCE", "-fno-strict-aliasing"]
    flags += ["-fno-extern-tls-init", "-fsanitize=alignment,bounds,shift", "-fsanitize-undefined-trap-on-error"]
    (folder / "ggml-cuda").symlink_to(CUDA)  # so that our files win over those of the last apply
    includes = (HERE / "upstream", folder, ggml / "include", ggml / "src", ggml / "src/ggml-cpu")
    flags += [*(f"-I{include}" for include in includes), *(f"-D{name}" for name in defines)]

    def compile_one(source):
        made = folder / f"{source.name}.o"
        command = [
            native.compiler(),
            *flags,
            f"-DEMULATED_WARP_SIZE={warp_size}",
            "-x",
            "c++",
            "-c",
            source,
            "-o",
            made,
        ]
        subprocess.run(command, check=True)
        return made

    with ThreadPoolExecutor(cmake.jobs()) as pool:
        objects = list(pool.map(compile_one, [HERE / "device.cpp", *sources]))
    libraries = [f"-L{cpu_build.bin}", "-Wl,--no-as-needed", "-lggml-cpu", "-lggml-base"]
    subprocess.run([native.compiler(), "-shared", *objects, *libraries, "-o", library], check=True)
    return library
