#pragma once

#include "ggml-cuda/common.cuh"
#include "ggml-cuda/quant/q8-input.cuh"

struct matvec_args;

using matvec_kernel   = void (*)(matvec_args args);
using matvec_selector = matvec_kernel (*)(int ncols);

// The kernel for one matrix, or for up and gate.
matvec_kernel ggml_cuda_matvec_rows_kernel(int ncols);

// Quantizes the columns of x, which are F32 and evenly spaced.
void ggml_cuda_matvec_quantize(const ggml_tensor * x, const ggml_cuda_q8_columns & y, cudaStream_t stream);
