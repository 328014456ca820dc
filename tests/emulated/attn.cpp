#include "ggml-cuda/attention/ladder/attn.cuh"
#include "preload.h"

// The line on stderr shows that the CPU's op was not compared with itself.
EMULATE(attn, GGML_ASSERT(ggml_cuda_attn_supported(0, dst)); ggml_cuda_attn(ctx, dst); fputs("emulated\n", stderr))
