#pragma once

#include "ggml-cuda/common.cuh"

struct ggml_cuda_shared_input;
struct matvec_args;

using matvec_kernel   = void (*)(matvec_args args);
using matvec_selector = matvec_kernel (*)(int ncols);

// The kernel for one matrix, or for up and gate.
matvec_kernel ggml_cuda_matvec_rows_kernel(int ncols);

// Quantizes the copy's floats, unless it is ready.
void ggml_cuda_matvec_quantize(ggml_cuda_shared_input & copy, cudaStream_t stream);
