#pragma once

#include "ggml-cuda/common.cuh"
#include "ggml-sample.h"

struct sample_args {
    const float                * logits;
    const int32_t              * top;
    const ggml_sample_settings * settings;

    float * top_f32; // the graph's cast of top
    float * dst;

    int64_t n_vocab;
    int     k;
};

struct alignas(8) sample_candidate {
    float value;
    int   id;

    __device__ bool precedes(const sample_candidate & other) const {
        return value > other.value || (value == other.value && id < other.id);
    }
};

// Whether the weights of the threads before this one sum to less than this share of the block's. Each call needs its own warp_sums.
static __device__ __forceinline__ bool sample_starts_below(const float weight, const float share, float * warp_sums) {
    constexpr int warp_size = ggml_cuda_get_physical_warp_size();

    const int warp = threadIdx.x / warp_size;

    float sum = warp_prefix_inclusive_sum<float, warp_size>(weight);
    if (threadIdx.x % warp_size == warp_size - 1) {
        warp_sums[warp] = sum;
    }
    __syncthreads();

    float total = 0.0f;
    for (int w = 0; w < (int) blockDim.x / warp_size; ++w) {
        sum   += w == warp ? total : 0.0f;
        total += warp_sums[w];
    }
    return sum - weight < share*total;
}

// ggml_sample_tail with one block for each row, and one thread for each candidate.
__launch_bounds__(GGML_SAMPLE_MAX_K)
static __global__ void sample_tail(const sample_args args) {
    __shared__ sample_candidate candidates[GGML_SAMPLE_MAX_K];
    __shared__ float            warp_sums[2][GGML_SAMPLE_MAX_K/WARP_SIZE];
    __shared__ int              drawn;

    const int64_t row    = blockIdx.x;
    const int     k      = args.k;
    const int     i      = threadIdx.x;
    const bool    active = i < k;

    ggml_cuda_pdl_sync();

    const ggml_sample_settings settings = args.settings[row];

    sample_candidate own = {-GGML_SAMPLE_MAX_LOGIT, 0};
    if (active) {
        own.id        = args.top[row*k + i];
        own.value     = fminf(fmaxf(args.logits[row*args.n_vocab + own.id], -GGML_SAMPLE_MAX_LOGIT), GGML_SAMPLE_MAX_LOGIT); // NaN is lowest
        candidates[i] = own;

        args.top_f32[row*k + i] = own.id;
    }
    if (i == 0) {
        drawn = 0;
    }
    __syncthreads();

    // A TOP_K that gives the best first leaves nothing to sort.
    if (__syncthreads_or(active && i > 0 && own.precedes(candidates[i - 1]))) {
        int place = 0;
        for (int j = 0; active && j < k; ++j) {
            place += candidates[j].precedes(own);
        }
        __syncthreads();
        if (active) {
            candidates[place] = own;
        }
        __syncthreads();
        if (active) {
            own = candidates[i];
        }
    }

    const float relative = own.value - candidates[0].value;
    const bool  in_top_k = active && i < settings.top_k;
    const bool  in_top_p = sample_starts_below(in_top_k ? expf(relative) : 0.0f, settings.top_p, warp_sums[0]);
    const bool  kept     = in_top_k && in_top_p && relative > settings.min_logit;

    const float weight = kept ? expf(relative / settings.temperature) : 0.0f;
    if (sample_starts_below(weight, settings.uniform, warp_sums[1]) && weight > 0.0f) {
        atomicMax(&drawn, i);
    }

    float * dst = args.dst + row*(2*k + 1);
    if (active) {
        dst[i]     = own.id;
        dst[k + i] = kept ? own.value : -INFINITY;
    }
    __syncthreads();

    if (i == drawn) {
        dst[2*k] = own.id;
    }
}
