#pragma once

// The two kernels for a few tokens, which differ in how they load the weights.

#include "experts-kernel.cuh"

static constexpr int EXPERTS_MAX_WORKERS = matvec_max_warps(true) - 1;

// Of a consumer's ring. More would only lengthen the queues that the code and the input wait in.
static constexpr int EXPERTS_STAGES = 2;

using experts_matvec_kernel = void (*)(experts_matvec_args);

// It needs Hopper, rows with no gaps between them, and a warp for each chunk.
experts_matvec_kernel ggml_cuda_experts_bulk_kernel();
