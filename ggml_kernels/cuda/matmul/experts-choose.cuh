#pragma once

// From a token's logits to its experts and their weights, and from the experts' results to their sum.

#include "experts.cuh"
#include "ggml-cuda/device/vec4.cuh"
#include "ggml-cuda/rows/rank-key.cuh"

// In shared memory.
struct experts_chosen {
    int   ids[WARP_SIZE];
    float weights[WARP_SIZE];
    float scores[EXPERTS_MAX];
};

#ifdef AMPERE_MMA_AVAILABLE

// By one warp, with so many experts a lane. NaN ranks last and ties go to the lower id, so the ids are always distinct experts.
template <int per_lane>
static __device__ __forceinline__ void experts_choose_among(const experts_router & args, const experts_choices & choices, const int token, experts_chosen & chosen) {
    const int lane = threadIdx.x;

    const float shared = args.shared_logits ? 1.0f/(1.0f + expf(-__ldcg(args.shared_logits + token))) : 1.0f;

    float scores[per_lane];
    float biases[per_lane];
    float largest = -INFINITY;
#pragma unroll
    for (int k = 0; k < per_lane; ++k) {
        const int e = min(lane + k*WARP_SIZE, choices.n_experts - 1);

        scores[k] = __ldcg(args.logits + (int64_t) token*choices.n_experts + e) + (args.bias ? args.bias[e] : 0.0f);
        biases[k] = args.selection_bias ? args.selection_bias[e] : 0.0f;
        largest   = fmaxf(largest, scores[k]);
    }

    float factor = 1.0f;
    if (args.score == EXPERTS_SCORE_SOFTMAX) {
        largest = warp_reduce_max<WARP_SIZE>(largest);

        float sum = 0.0f;
#pragma unroll
        for (int k = 0; k < per_lane; ++k) {
            scores[k] = expf(scores[k] - largest);
            sum      += lane + k*WARP_SIZE < choices.n_experts ? scores[k] : 0.0f;
        }
        factor = 1.0f/warp_reduce_sum<WARP_SIZE>(sum);
    }

    rank_entry entries[per_lane];
#pragma unroll
    for (int k = 0; k < per_lane; ++k) {
        const int   e     = lane + k*WARP_SIZE;
        const float score = args.score == EXPERTS_SCORE_SIGMOID ? 1.0f/(1.0f + expf(-scores[k])) : scores[k]*factor;

        chosen.scores[e] = score;
        entries[k]       = e < choices.n_experts ? rank_entry_of(rank_key(score + biases[k]), e) : 0;
    }

    int own = 0;
#pragma unroll 1
    for (int choice = 0; choice < choices.n_used; ++choice) {
        rank_entry best = 0;
#pragma unroll
        for (int k = 0; k < per_lane; ++k) {
            best = max(best, entries[k]);
        }
        const uint32_t key = __reduce_max_sync(0xFFFFFFFF, (uint32_t) (best >> 32));
        const int      id  = rank_index(__reduce_max_sync(0xFFFFFFFF, best >> 32 == key ? (uint32_t) best : 0));
#pragma unroll
        for (int k = 0; k < per_lane; ++k) {
            entries[k] = lane + k*WARP_SIZE == id ? 0 : entries[k];
        }
        own = lane == choice ? id : own;
    }
    ggml_cuda_syncwarp();

    const bool used = lane < choices.n_used;

    float weight = chosen.scores[own];
    if (args.softmax) {
        weight  = expf(weight - warp_reduce_max<WARP_SIZE>(used ? weight : -INFINITY));
        weight /= warp_reduce_sum<WARP_SIZE>(used ? weight : 0.0f);
    }
    if (args.normalize) {
        weight /= fmaxf(warp_reduce_sum<WARP_SIZE>(used ? weight : 0.0f), args.min_sum);
    }
    chosen.ids[lane]     = own;
    chosen.weights[lane] = used ? weight*args.scale : shared;
}

static __device__ __forceinline__ void experts_choose(const experts_router & args, const experts_choices & choices, const int token, experts_chosen & chosen) {
    if (choices.n_experts <= WARP_SIZE) {
        experts_choose_among<1>(args, choices, token, chosen);
    } else if (choices.n_experts <= 4*WARP_SIZE) {
        experts_choose_among<4>(args, choices, token, chosen);
    } else if (choices.n_experts <= 8*WARP_SIZE) {
        experts_choose_among<8>(args, choices, token, chosen);
    } else {
        experts_choose_among<EXPERTS_MAX/WARP_SIZE>(args, choices, token, chosen);
    }
}

// Values i to i + 3 of a token's sum. The slots are added in their order, so every run gives the same bits.
static __device__ __forceinline__ void experts_add_up(const experts_sum_args & args, const float * terms, const float * weights, const int n_slots, const int token, const int i) {
    constexpr int at_once = 9; // loads in flight: eight choices and a shared expert

    const int64_t at       = (int64_t) token*args.ne0 + i;
    const float4  residual = args.residual ? vec4_load(args.residual + at) : vec4_of(0.0f);

    terms += (int64_t) token*n_slots*args.ne0 + i;

    float4 sum = vec4_of(0.0f);
#pragma unroll 1
    for (int slot = 0; slot < n_slots; slot += at_once) {
        float4 values[at_once];
        float  factors[at_once];
#pragma unroll
        for (int k = 0; k < at_once; ++k) {
            values[k]  = slot + k < n_slots ? __ldcg((const float4 *) (terms + (slot + k)*args.ne0)) : vec4_of(0.0f);
            factors[k] = slot + k < n_slots ? weights[slot + k] : 0.0f;
        }
#pragma unroll
        for (int k = 0; k < at_once; ++k) {
            sum = vec4_fma(values[k], vec4_of(factors[k]), sum);
        }
    }
    *(float4 *) (args.dst + at) = vec4_fma(sum, vec4_of(args.scale), residual);
}

#endif // AMPERE_MMA_AVAILABLE
