#pragma once

#include "ggml-cuda/plan/plan.cuh"
#include "matvec-rows.cuh"

// A MUL_MAT, with the ADD of a bias or residual that follows it if there is one.
struct ggml_cuda_matvec_product {
    const ggml_tensor * mul_mat;
    const ggml_tensor * add  = nullptr;
    const ggml_tensor * bias = nullptr;

    const ggml_tensor * result() const { return add ? add : mul_mat; }
};

bool ggml_cuda_matvec_enabled();

// Whether the kernel takes this node when it has few columns. This part does not depend on the batch size.
bool ggml_cuda_matvec_takes_weights(const ggml_tensor * node, int cc);

// The product at position i, with its ADD if with_add, if it is free and the kernel takes it.
std::optional<ggml_cuda_matvec_product> ggml_cuda_matvec_find(const ggml_cuda_plan & plan, int i, bool with_add);

// Claims products of one input for one launch of the kernel. With glu they are its up and gate operands.
bool ggml_cuda_matvec_claim(ggml_cuda_plan & plan, int i, const std::vector<ggml_cuda_matvec_product> & products, const ggml_tensor * glu,
        matvec_selector select);

GGML_CUDA_PASS(ggml_cuda_matvec_gated_pass);
GGML_CUDA_PASS(ggml_cuda_matvec_pass);
