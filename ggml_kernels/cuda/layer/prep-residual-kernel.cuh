#pragma once

// From the result of a block to the quantized input of the next, in one launch. The first norm and both weights are optional:
//     sum   = rms_norm(branch) * branch_weight + residual
//     input = rms_norm(sum) * weight
//
// Each block holds the whole column in registers, so there is one trip to L2 after the wait. It writes only its own tile.

#include "prep-kernel.cuh"

static constexpr int PREP_RESIDUAL_MAX_TILES = 8;

// Columns of F32 values, which a GET_ROWS may choose.
struct prep_columns {
    const float *   data;
    int64_t         stride;
    const int32_t * ids; // or nullptr

    __device__ __forceinline__ const float * column() const {
        return data + (ids ? ids[blockIdx.y] : blockIdx.y)*stride;
    }
};

struct prep_residual_args {
    int ne0;

    prep_columns  branch;
    bool          branch_has_norm;
    float         branch_eps;
    const float * branch_weight;
    prep_columns  residual;
    float         eps;
    const float * weight;

    bool constant_vectors; // the weights

    float *           sum;   // or nullptr
    float *           input; // or nullptr
    ggml_cuda_columns columns;
};

// The scale of an RMS norm, from each thread's share of the squares.
static __device__ __forceinline__ float prep_norm_scale(float squares, float * shared, const int ne0, const float eps) {
    squares = warp_reduce_sum<WARP_SIZE>(squares);
    if (threadIdx.x % WARP_SIZE == 0) {
        shared[threadIdx.x / WARP_SIZE] = squares;
    }
    __syncthreads();

    squares = 0.0f;
#pragma unroll
    for (int w = 0; w < PREP_WARPS; ++w) {
        squares += shared[w];
    }
    return rsqrtf(squares/ne0 + eps);
}

// One block for each tile of each column.
template <int tiles>
__launch_bounds__(PREP_THREADS, tiles <= 4 ? 4 : 2)
static __global__ void prep_activations_residual(const prep_residual_args args) {
    __shared__ float squares[2][PREP_WARPS];

    const int first = 4*threadIdx.x;
    const int i     = blockIdx.x*PREP_TILE + first;

    const auto load = [&](const float * column, const int k) {
        return first + k*PREP_TILE < args.ne0 ? vec4_load(column + first + k*PREP_TILE) : vec4_of(0.0f);
    };

    ggml_cuda_pdl_lc();
    if (!args.constant_vectors) {
        ggml_cuda_pdl_sync();
    }

    float4 branch_weight[tiles];
#pragma unroll
    for (int k = 0; k < tiles; ++k) {
        branch_weight[k] = args.branch_weight ? load(args.branch_weight, k) : vec4_of(1.0f);
    }
    const float4 weight = args.weight ? load(args.weight, blockIdx.x) : vec4_of(1.0f);

    ggml_cuda_pdl_sync();

    const float * branch_column   = args.branch.column();
    const float * residual_column = args.residual.column();

    float4 branch[tiles];
    float4 residual[tiles];
#pragma unroll
    for (int k = 0; k < tiles; ++k) {
        branch[k]   = load(branch_column, k);
        residual[k] = load(residual_column, k);
    }

    // The squares of the sum cannot come from this pass too: where a branch cancels the residual, they would be lost to rounding.
    float branch_scale = 1.0f;
    if (args.branch_has_norm) {
        float share = 0.0f;
#pragma unroll
        for (int k = 0; k < tiles; ++k) {
            share += vec4_dot(branch[k], branch[k]);
        }
        branch_scale = prep_norm_scale(share, squares[0], args.ne0, args.branch_eps);
    }

    float4 own   = vec4_of(0.0f);
    float  share = 0.0f;
#pragma unroll
    for (int k = 0; k < tiles; ++k) {
        const float4 sum = vec4_fma(vec4_mul(branch[k], branch_scale), branch_weight[k], residual[k]);

        const bool in_column = first + k*PREP_TILE < args.ne0;

        share += in_column ? vec4_dot(sum, sum) : 0.0f;
        own    = in_column && k == (int) blockIdx.x ? sum : own;
    }

    const int64_t at = (int64_t) blockIdx.y*args.ne0 + i;
    if (args.sum && i < args.ne0) {
        *(float4 *) (args.sum + at) = own;
    }

    const float  scale = prep_norm_scale(share, squares[1], args.ne0, args.eps);
    const float4 v     = i < args.ne0 ? vec4_mul(vec4_mul(own, scale), weight) : vec4_of(0.0f);

    ggml_cuda_columns_store(v, args.columns, blockIdx.y, i);
    if (args.input && i < args.ne0) {
        *(float4 *) (args.input + at) = v;
    }
}
