#pragma once

// Finds the products of quantized weights in a graph, with the nodes that their epilogues can do. A kernel says which it takes.

#include "ggml-cuda/plan/plan.cuh"
#include "products-weights.cuh"

// A MUL_MAT, with the ADD of a bias or residual that follows it if there is one.
struct ggml_cuda_product {
    const ggml_tensor * mul_mat;
    const ggml_tensor * add  = nullptr;
    const ggml_tensor * bias = nullptr;

    const ggml_tensor * weights() const { return mul_mat->src[0]; }
    const ggml_tensor * input()   const { return mul_mat->src[1]; }
    const ggml_tensor * result()  const { return add ? add : mul_mat; }
};

// Products of one input. With a GLU they are its up and gate operands.
struct ggml_cuda_products {
    std::vector<ggml_cuda_product> all;
    const ggml_tensor *            glu = nullptr;

    const ggml_tensor * input() const { return all[0].input(); }

    // Their nodes, for a kernel that reads a copy of the input, and whose threads read no residuals but those that they replace.
    ggml_cuda_fusion fusion() const;

    // Makes them readers of the copy in this layout, once their claim holds.
    ggml_cuda_shared_input * share_input(ggml_cuda_plan & plan, ggml_cuda_columns_layout layout, int position) const;

    // The range of at most so many bytes that holds most of their weights. It is empty unless they are all constant.
    ggml_cuda_weights window(size_t max_bytes) const;

    bool have_constant_weights() const;

    // Whether it is one product with nothing to fuse, not even the rounding of its input, for which upstream has a quicker kernel.
    bool is_quicker_upstream(int cc) const;

    // What the arguments of all kernels have.

    template <typename Matrix>
    void describe(const ggml_cuda_product & p, Matrix & m) const {
        m.x           = (const char *) p.weights()->data;
        m.dst         = (float *) (glu ? glu : p.result())->data;
        m.bias        = p.bias ? (const float *) p.bias->data : nullptr;
        m.stride_x    = p.weights()->nb[1];
        m.stride_bias = p.bias && !ggml_is_vector(p.bias) ? p.bias->ne[0] : 0;
        m.rows        = p.weights()->ne[1];
        m.type        = p.weights()->type;
    }

    template <typename Args>
    void describe_glu(Args & args) const {
        if (glu) {
            args.gated     = true;
            args.glu_op    = ggml_get_glu_op(glu);
            args.glu_limit = ggml_get_op_params_f32(glu, 3);
        }
    }
};

struct ggml_cuda_product_kernel {
    // Whether it takes so many columns, given that the rest suits it.
    bool (*takes)(const ggml_cuda_plan & plan, const ggml_tensor * mul_mat);

    bool (*claim)(ggml_cuda_plan & plan, int i, const ggml_cuda_products & products);
};

// Whether these rows are of a type in quant/formats, and within the kernels' limits.
bool ggml_cuda_has_format(const ggml_tensor * weights);

// Whether the node is a MUL_MAT of one such matrix. This does not depend on the batch size or on addresses.
bool ggml_cuda_is_product(const ggml_tensor * node);

// Whether its blocks lie as the type's own would in an array.
bool ggml_cuda_has_aligned_blocks(const ggml_tensor * weights);

// Whether ggml_cuda_op_glu_single computes this node from its two operands.
bool ggml_cuda_is_split_glu(const ggml_tensor * node);

// Each claims for one launch: the product at position i; it and its later siblings; the two operands of the GLU at position i.
void ggml_cuda_match_product(ggml_cuda_plan & plan, int i, const ggml_cuda_product_kernel & kernel);
void ggml_cuda_match_siblings(ggml_cuda_plan & plan, int i, const ggml_cuda_product_kernel & kernel);
void ggml_cuda_match_gated(ggml_cuda_plan & plan, int i, const ggml_cuda_product_kernel & kernel);

// Graphs are built depth first, so a sibling such as the gate of a linear-attention layer can come long after the first. This moves the next one up.
void ggml_cuda_arrange_siblings(const ggml_cuda_graph_layout & graph, int i);

// The weights of the products that read the first input after y, near position i.
std::vector<ggml_cuda_weights> ggml_cuda_next_weights(const ggml_cuda_plan & plan, int i, const ggml_tensor * y);

// Makes the copy from its floats, which are evenly spaced columns, unless it is ready.
void ggml_cuda_prepare_input(ggml_cuda_shared_input & copy, void (*kernel)(const float *, int, int64_t, ggml_cuda_columns), cudaStream_t stream);

static constexpr int GGML_CUDA_PREPARE_THREADS = MATRIX_ROW_PADDING/4;

// The body of such a kernel, with a block for each chunk of each column.
static __device__ __forceinline__ void ggml_cuda_prepare_chunk(const float * x, const int ne0, const int64_t s1, const ggml_cuda_columns & y) {
    const int i = 4*(blockIdx.x*GGML_CUDA_PREPARE_THREADS + threadIdx.x);
    x += blockIdx.y*s1 + i;

    ggml_cuda_pdl_lc();
    ggml_cuda_pdl_sync();
    ggml_cuda_columns_store(i < ne0 ? make_float4(x[0], x[1], x[2], x[3]) : make_float4(0.0f, 0.0f, 0.0f, 0.0f), y, blockIdx.y, i);
}
