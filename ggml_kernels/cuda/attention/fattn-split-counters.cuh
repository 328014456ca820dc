#pragma once

#include "ggml-cuda/common.cuh"

// The context's counters of finished blocks, of which there are always n. They start at zero and each launch leaves them so,
// which holds for any order of launches, replays and abandoned captures. The context's stream keeps two launches apart.
unsigned * ggml_cuda_fattn_counters(const ggml_backend_cuda_context & ctx, int n);

void ggml_cuda_fattn_free_counters(const ggml_backend_cuda_context & ctx);
