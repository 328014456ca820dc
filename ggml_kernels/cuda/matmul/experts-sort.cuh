#pragma once

// Sorts the slots of all tokens by expert, and lays their inputs out in that order. A pair is one slot of one token.
// An expert's columns start at a multiple of eight, and keep the order of the pairs, so every run does the same sums.

#include "experts.cuh"
#include "gemm-schedule.cuh"
#include "ggml-cuda/device/sm90.cuh"
#include "ggml-cuda/device/vec4.cuh"

static constexpr int EXPERTS_WARPS   = 8;
static constexpr int EXPERTS_THREADS = EXPERTS_WARPS*WARP_SIZE;

struct experts_order {
    experts_choices choices;
    uint3           n_slots; // fastdiv
    int             n;       // the most columns of a group

    gemm_group * groups;
    int *        n_groups;
    int *        pairs;   // of each column
    int *        columns; // of each pair

    // The shared expert comes after the others. -1 is none.
    __device__ __forceinline__ int expert_of(const int pair) const {
        const uint2 place = fast_div_modulo(pair, n_slots);
        if ((int) place.y == choices.n_used) {
            return choices.n_experts;
        }
        const int id = choices.ids[(int64_t) place.x*choices.stride + place.y];
        return (uint32_t) id < (uint32_t) choices.n_experts ? id : -1;
    }
};

// Each block counts all pairs. Then each warp places those of one expert.
__launch_bounds__(EXPERTS_THREADS)
static __global__ void experts_sort(const experts_order order) {
#ifdef SM90_AVAILABLE
    constexpr int at_once = 8; // loads in flight

    __shared__ int counts[EXPERTS_MAX + 1];

    const int lane    = threadIdx.x % WARP_SIZE;
    const int expert  = blockIdx.x*EXPERTS_WARPS + threadIdx.x/WARP_SIZE;
    const int last    = order.choices.n_experts + order.choices.shared - 1;
    const int n_pairs = order.choices.n_tokens*order.n_slots.z;

    const auto load = [&](const int first, const int step, int (&experts)[at_once]) {
#pragma unroll
        for (int k = 0; k < at_once; ++k) {
            experts[k] = first + k*step < n_pairs ? order.expert_of(first + k*step) : -1;
        }
    };

    ggml_cuda_pdl_lc();
    for (int e = threadIdx.x; e <= last; e += EXPERTS_THREADS) {
        counts[e] = 0;
    }
    __syncthreads();
    ggml_cuda_pdl_sync();

    for (int pair = threadIdx.x; pair < n_pairs; pair += at_once*EXPERTS_THREADS) {
        int experts[at_once];
        load(pair, EXPERTS_THREADS, experts);
#pragma unroll
        for (int k = 0; k < at_once; ++k) {
            if (experts[k] >= 0) {
                atomicAdd(counts + experts[k], 1);
            }
        }
    }
    __syncthreads();
    if (expert > last) {
        return;
    }

    int column = 0;
    int group  = 0;
    for (int e = lane; e < expert; e += WARP_SIZE) {
        column += GGML_PAD(counts[e], GGML_CUDA_BF16_COLUMNS);
        group  += (counts[e] + order.n - 1)/order.n;
    }
    column = warp_reduce_sum<WARP_SIZE>(column);
    group  = warp_reduce_sum<WARP_SIZE>(group);

    const int  count  = counts[expert];
    const bool shared = expert == order.choices.n_experts;
    for (int k = lane; k*order.n < count; k += WARP_SIZE) {
        order.groups[group + k] = {shared ? 0 : expert, shared, column + k*order.n, min(order.n, count - k*order.n)};
    }
    if (expert == last && lane == 0) {
        *order.n_groups = group + (count + order.n - 1)/order.n;
    }

    for (int pair = lane, end = column + count; column < end; pair += at_once*WARP_SIZE) {
        int experts[at_once];
        load(pair, WARP_SIZE, experts);
#pragma unroll
        for (int k = 0; k < at_once; ++k) {
            const uint32_t own = __ballot_sync(0xFFFFFFFF, experts[k] == expert);
            if (experts[k] == expert) {
                const int at = column + __popc(own & ((1u << lane) - 1));

                order.pairs[at]                   = pair + k*WARP_SIZE;
                order.columns[pair + k*WARP_SIZE] = at;
            }
            column += __popc(own);
        }
    }
#else
    GGML_UNUSED(order);
    NO_DEVICE_CODE;
#endif // SM90_AVAILABLE
}

// A block has 1024 values of a column of the input, and blockIdx.y is the token. The first blocks also clear the results of pairs with no expert.
__launch_bounds__(EXPERTS_THREADS)
static __global__ void experts_gather(const experts_order order, const experts_input input, const ggml_cuda_columns y, float * dst, const int rows) {
#ifdef SM90_AVAILABLE
    __shared__ float squares[EXPERTS_WARPS];

    const int tiles = (y.padded - 1)/(4*EXPERTS_THREADS) + 1;
    const int slot  = blockIdx.x/tiles;
    const int i     = 4*(blockIdx.x % tiles*EXPERTS_THREADS + threadIdx.x);
    const int first = blockIdx.y*order.n_slots.z + slot;
    const int count = input.stride_slot ? 1 : order.n_slots.z;

    const float * x = input.x + blockIdx.y*input.stride_token + (int64_t) slot*input.stride_slot;

    ggml_cuda_pdl_lc();
    ggml_cuda_pdl_sync();

    const int lane = threadIdx.x % WARP_SIZE;
    const int own  = lane < count && order.expert_of(first + lane) >= 0 ? order.columns[first + lane] : -1;

    float4 v = i < input.ne0 ? vec4_load(x + i) : vec4_of(0.0f);
    if (input.norm) {
        v = input.weight && i < input.ne0 ? vec4_mul(v, vec4_load(input.weight + i)) : v;

        float sum = 0.0f;
#pragma unroll 4
        for (int k = 4*threadIdx.x; k < input.ne0; k += 4*EXPERTS_THREADS) {
            sum += vec4_dot(vec4_load(x + k), vec4_load(x + k));
        }
        sum = warp_reduce_sum<WARP_SIZE>(sum);
        if (lane == 0) {
            squares[threadIdx.x/WARP_SIZE] = sum;
        }
        __syncthreads();
        v = vec4_mul(v, rsqrtf(warp_reduce_sum<WARP_SIZE>(lane < EXPERTS_WARPS ? squares[lane] : 0.0f)/input.ne0 + input.eps));
    }
    const uint2 four = ggml_cuda_bf16_exchange(v);

    for (int k = 0; k < count; ++k) {
        const int column = ggml_cuda_shfl(own, k);
        if (column >= 0 && i < y.padded) {
            *(uint2 *) y.bf16_at(column, i) = four;
        }
        for (int row = threadIdx.x; column < 0 && blockIdx.x % tiles == 0 && row < rows; row += EXPERTS_THREADS) {
            dst[(int64_t) (first + k)*rows + row] = 0.0f;
        }
    }
#else
    GGML_UNUSED_VARS(order, input, y, dst, rows);
    NO_DEVICE_CODE;
#endif // SM90_AVAILABLE
}
