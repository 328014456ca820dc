"""Stands in for llama-bench on a GPU, and for the tracer in it. Its times are scripted, not measured.

behaviour.json, beside the program, says how it acts. Each timed call appends its toggles to calls.log.
"""

import fcntl
import json
import os
import sys
import time
from pathlib import Path

folder = Path(sys.argv[0]).parent
behaviour = json.loads((folder / "behaviour.json").read_text())
prompt, generated, repetitions = (int(sys.argv[sys.argv.index(flag) + 1]) for flag in ("-p", "-n", "-r"))
off = [patch for patch in ("fwht", "matvec", "prep") if os.environ.get(f"GGML_CUDA_{patch.upper()}_LEGACY") == "1"]
on = {"fwht", "matvec", "prep"} - set(off) - ({"prep"} if "fwht" in off else set())
on = on - set(behaviour.get("never", [])) | set(behaviour.get("always", []))

if behaviour.get("room_for_one_cache") and "-d" in sys.argv:
    memory = (folder / "memory").open("w")
    try:
        fcntl.flock(memory, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        sys.exit("cudaMalloc failed: out of memory")
    time.sleep(0.2)

if os.environ.get("GGML_CUDA_LOG_DECLINED") == "1":
    print("ggml_cuda_init: found 1 device\ndeclined: MUL_MAT of f16[8,8]: a reason", file=sys.stderr)

if trace := os.environ.get("GGML_KERNELS_TRACE"):
    kernels = {"fwht": "fwht_rows<512, float>", "matvec": "matvec_rows<(ggml_type)42>", "prep": "prep_activations<1>"}
    launched = ["rope<true>", *(kernels[patch] for patch in sorted(on - ({"fwht"} if "prep" in on else set())))]
    step = [f"8\t1\t1\t128\t0\tvoid {kernel}(float const*)" for kernel in launched] + ["0\t0\t0\t0\t4096\t[download]"]
    duration = 1000 if os.environ.get("GGML_CUDA_PDL") == "0" else 3000
    lines = [f"{2000 * i}\t{2000 * i + duration}\t{launch}\n" for i, launch in enumerate(step * max(1, generated))]
    Path(trace).write_text("".join(lines) + "end\t0\n")
    sys.exit()

with (folder / "calls.log").open("a+") as log:
    log.write(f"{'+'.join(off) or 'none'}\n")
    log.seek(0)
    call = len(log.readlines())
if call == behaviour.get("crash_at"):
    sys.exit("CUDA error: an illegal memory access was encountered")
if call == behaviour.get("hang_at"):
    (folder / "hanging.pid").write_text(str(os.getpid()))
    if behaviour.get("interrupt"):
        os.kill(os.getppid(), 2)
    time.sleep(600)

ns = behaviour.get("ns", 4e6) * (1 + 0.001 * (call % 3)) * behaviour.get("stalls", {}).get(str(call), 1)
for patch in on:
    ns /= behaviour.get("gains", {}).get(patch, 1)
for n_prompt, n_gen in ((prompt, 0), (0, generated)):
    if tokens := n_prompt + n_gen:
        samples = [round(ns * tokens * (10 if repetition == 0 else 1)) for repetition in range(repetitions)]
        line = {"backends": behaviour.get("backends", "CUDA"), "n_prompt": n_prompt, "n_gen": n_gen}
        print(json.dumps(line | {"samples_ns": samples}))
