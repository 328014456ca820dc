#pragma once

// The logits of a router, and of a shared expert's gate, from the input or from what comes before its norm.

#include "ggml-cuda/device/vec4.cuh"
#include "ggml-cuda/matmul/experts.cuh"

static constexpr int MOE_WARPS   = 8;
static constexpr int MOE_THREADS = MOE_WARPS*WARP_SIZE;
static constexpr int MOE_ROWS    = 4; // of the router, in a block

struct moe_logits_args {
    experts_input input;
    int           n_experts;

    const float * router;      // or nullptr
    const float * shared_gate; // one more row, or nullptr
    const float * bias;        // which is only prefetched; or nullptr

    float * logits;        // [token][expert]
    float * shared_logits; // [token]

    __host__ __device__ int router_blocks() const { return router ? (n_experts + MOE_ROWS - 1)/MOE_ROWS : 0; }
};

// A block has a few rows of the router, or the gate, and blockIdx.y is the token. The scale of the norm comes last.
__launch_bounds__(MOE_THREADS, 4)
static __global__ void experts_logits(const moe_logits_args args) {
    __shared__ float sums[MOE_WARPS][MOE_ROWS + 1];

    const experts_input & input = args.input;

    const bool    is_gate = (int) blockIdx.x == args.router_blocks();
    const int     first   = blockIdx.x*MOE_ROWS;
    const int     count   = is_gate ? 1 : min(MOE_ROWS, args.n_experts - first);
    const float * rows    = is_gate ? args.shared_gate : args.router + (int64_t) first*input.ne0;
    const float * x       = input.x + blockIdx.y*input.stride_token;

    ggml_cuda_pdl_lc();
    if (args.bias && !is_gate && threadIdx.x == 0) {
        ggml_cuda_prefetch_l2(args.bias + first);
    }
    for (int i = 32*threadIdx.x; blockIdx.y == 0 && i < count*input.ne0; i += 32*MOE_THREADS) {
        ggml_cuda_prefetch_l2(rows + i);
        if (input.weight && i < input.ne0) {
            ggml_cuda_prefetch_l2(input.weight + i);
        }
    }
    ggml_cuda_pdl_sync();

    float dots[MOE_ROWS + 1] = {};
    for (int i0 = 4*threadIdx.x; i0 < input.ne0; i0 += 3*4*MOE_THREADS) {
#pragma unroll
        for (int k = 0; k < 3; ++k) {
            const bool   exists = i0 + 4*k*MOE_THREADS < input.ne0;
            const int    i      = exists ? i0 + 4*k*MOE_THREADS : i0;
            const float4 raw    = vec4_load(x + i);
            const float4 v      = vec4_mul(raw, input.weight ? vec4_load(input.weight + i) : vec4_of(1.0f));
#pragma unroll
            for (int r = 0; r <= MOE_ROWS; ++r) {
                const float dot = r == MOE_ROWS ? vec4_dot(raw, raw) : vec4_dot(v, vec4_load(rows + min(r, count - 1)*input.ne0 + i));
                dots[r] += exists ? dot : 0.0f;
            }
        }
    }
#pragma unroll
    for (int r = 0; r <= MOE_ROWS; ++r) {
        dots[r] = warp_reduce_sum<WARP_SIZE>(dots[r]);
        if (threadIdx.x % WARP_SIZE == 0) {
            sums[threadIdx.x/WARP_SIZE][r] = dots[r];
        }
    }
    __syncthreads();
    if ((int) threadIdx.x >= count) {
        return;
    }

    float dot     = 0.0f;
    float squares = 0.0f;
#pragma unroll
    for (int w = 0; w < MOE_WARPS; ++w) {
        dot     += sums[w][threadIdx.x];
        squares += sums[w][MOE_ROWS];
    }
    dot *= input.norm ? rsqrtf(squares/input.ne0 + input.eps) : 1.0f;
    (is_gate ? args.shared_logits[blockIdx.y] : args.logits[(int64_t) blockIdx.y*args.n_experts + first + threadIdx.x]) = dot;
}
