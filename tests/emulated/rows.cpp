#include "ggml-cuda/rows/argmax-rows.cuh"
#include "ggml-cuda/rows/cumsum-rows.cuh"
#include "preload.h"
#include "ggml-cuda/rows/top-k-rows.cuh"
#include "ggml-cuda/rows/tri-rows.cuh"

#define EMULATE_ROWS(op) EMULATE(op, GGML_ASSERT(ggml_cuda_##op##_rows(ctx, dst)))

EMULATE_ROWS(argmax)
EMULATE_ROWS(cumsum)
EMULATE_ROWS(top_k)
EMULATE_ROWS(tri)
