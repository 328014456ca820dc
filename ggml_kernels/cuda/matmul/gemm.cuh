#pragma once

// The host's side of the product with many columns, for the passes that have its kernels.

#include "products.cuh"

// Up to here a batch is a step, whose weights are read once.
static constexpr int GEMM_MAX_STEP_COLS = 64;

struct gemm_args;

// A kernel, and the columns of its tile.
struct gemm_kernel {
    void (*function)(gemm_args args);
    int    n;
};

// args has the matrices, the input and its size. The window is of weights that are read once.
void ggml_cuda_gemm_launch(ggml_backend_cuda_context & ctx, gemm_args args, const gemm_kernel & kernel, const ggml_cuda_weights & window);

// `family` is what the reader of a GLU is offered to, so that it can get its input straight from this launch.
bool ggml_cuda_gemm_claim(ggml_cuda_plan & plan, int i, const ggml_cuda_products & products, const gemm_kernel & kernel, const ggml_cuda_product_kernel & family);

// The steps of a pass for MUL_MAT.
void ggml_cuda_gemm_match(ggml_cuda_plan & plan, int i, const ggml_cuda_product_kernel & family);
void ggml_cuda_gemm_arrange(const ggml_cuda_graph_layout & graph, int i);
