#include "argmax-rows.cuh"
#include "cumsum-rows.cuh"
#include "preload.h"
#include "top-k-rows.cuh"
#include "tri-rows.cuh"

#define EMULATE_ROWS(op) EMULATE(op, GGML_ASSERT(ggml_cuda_##op##_rows(ctx, dst)))

EMULATE_ROWS(argmax)
EMULATE_ROWS(cumsum)
EMULATE_ROWS(top_k)
EMULATE_ROWS(tri)
