#pragma once

// The logits of a router, and of a shared expert's gate, from the input or from what comes before its norm.

#include "ggml-cuda/device/vec4.cuh"
#include "ggml-cuda/matmul/experts.cuh"

static constexpr int MOE_WARPS   = 8;
static constexpr int MOE_THREADS = MOE_WARPS*WARP_SIZE;
static constexpr int MOE_ROWS    = 2; // of the router, in a block
static constexpr int MOE_LOADS   = 3; // of each row, that a thread has in flight

struct moe_logits_args {
    experts_input input;
    int           n_experts;

    const float * router;      // or nullptr
    const float * shared_gate; // one more row, or nullptr
    const float * bias;        // which is only prefetched; or nullptr
    bool          constant;    // whether the rows and the norm's weight may be read before the wait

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
    if (!args.constant) {
        ggml_cuda_pdl_sync();
    }

    float dots[MOE_ROWS + 1] = {};
#pragma unroll 1
    for (int start = 0; start < input.ne0; start += 4*MOE_LOADS*MOE_THREADS) {
        const auto index = [&](const int k) { return start + 4*(k*MOE_THREADS + (int) threadIdx.x); };

        float4 weights[MOE_LOADS][MOE_ROWS];
#pragma unroll
        for (int k = 0; k < MOE_LOADS; ++k) {
            const int    i    = min(index(k), input.ne0 - 4);
            const float4 norm = input.weight ? vec4_load(input.weight + i) : vec4_of(1.0f);
#pragma unroll
            for (int r = 0; r < MOE_ROWS; ++r) {
                weights[k][r] = vec4_mul(vec4_load(rows + min(r, count - 1)*input.ne0 + i), norm);
            }
        }
        ggml_cuda_pdl_sync();

#pragma unroll
        for (int k = 0; k < MOE_LOADS; ++k) {
            const float4 v = vec4_load(x + min(index(k), input.ne0 - 4));
#pragma unroll
            for (int r = 0; r <= MOE_ROWS; ++r) {
                const float dot = vec4_dot(v, r == MOE_ROWS ? v : weights[k][r]);
                dots[r] += index(k) < input.ne0 ? dot : 0.0f;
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
