#include "ggml-cuda/attention/ladder/rotate/attn-rotate.cuh"
#include "preload.h"

// The line on stderr shows that the CPU's op was not compared with itself.
EMULATE(attn, GGML_ASSERT(attn_rotate_supported(dst)); attn_rotate_cuda(ctx, dst); fputs("emulated\n", stderr))
