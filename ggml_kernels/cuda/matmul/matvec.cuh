#pragma once

#include "matvec-rows.cuh"
#include "products.cuh"

bool ggml_cuda_matvec_enabled();

bool ggml_cuda_matvec_takes(const ggml_cuda_plan & plan, const ggml_tensor * mul_mat);
bool ggml_cuda_matvec_claim(ggml_cuda_plan & plan, int i, const ggml_cuda_products & products, matvec_selector select);

GGML_CUDA_PASS(ggml_cuda_matvec_gated_pass);
GGML_CUDA_PASS(ggml_cuda_matvec_pass);
