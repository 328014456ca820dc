#include "ggml-cuda/attention/fattn-split.cuh"
#include "preload.h"

// The line on stderr shows that the CPU's op was not compared with itself.
EMULATE(flash_attn_ext, GGML_ASSERT(ggml_cuda_fattn_split(ctx, dst)); fputs("emulated\n", stderr))
