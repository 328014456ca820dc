#pragma once

// The two kernels for a few tokens, which differ in how they load the weights.

#include "experts-kernel.cuh"

// Of all rings of a block, with bulk copies.
static constexpr int EXPERTS_MAX_STAGES = 64;

using experts_matvec_kernel = void (*)(experts_matvec_args);

// It needs Hopper, rows with no gaps between them, and a warp for each chunk.
experts_matvec_kernel ggml_cuda_experts_bulk_kernel();
