#pragma once

// From a token's logits to its experts and their weights.

#include "experts.cuh"
#include "ggml-cuda/rows/rank-key.cuh"

// In shared memory.
struct experts_chosen {
    int   ids[WARP_SIZE];
    float logits[EXPERTS_MAX]; // with their bias
};

#ifdef AMPERE_MMA_AVAILABLE

// The score of a logit. A whole warp makes this.
struct experts_scorer {
    experts_score kind;

    float largest = -INFINITY;
    float factor  = 1.0f;

    __device__ __forceinline__ experts_scorer(const experts_score kind, const float * logits, const int n_experts) : kind(kind) {
        if (kind != EXPERTS_SCORE_SOFTMAX) {
            return;
        }
#pragma unroll 1
        for (int e = threadIdx.x; e < n_experts; e += WARP_SIZE) {
            largest = fmaxf(largest, logits[e]);
        }
        largest = warp_reduce_max<WARP_SIZE>(largest);

        float sum = 0.0f;
#pragma unroll 1
        for (int e = threadIdx.x; e < n_experts; e += WARP_SIZE) {
            sum += expf(logits[e] - largest);
        }
        factor = 1.0f/warp_reduce_sum<WARP_SIZE>(sum);
    }

    __device__ __forceinline__ float operator()(const float logit) const {
        return kind == EXPERTS_SCORE_SOFTMAX ? expf(logit - largest)*factor : kind == EXPERTS_SCORE_SIGMOID ? 1.0f/(1.0f + expf(-logit)) : logit;
    }
};

// With so many experts a lane. NaN ranks last and ties go to the lower id, so the ids are always distinct experts.
template <int per_lane>
static __device__ __forceinline__ void experts_choose_among(const experts_router & args, const experts_choices & choices, const int token, const int count, experts_chosen & chosen) {
    const int lane = threadIdx.x;

    float ranked[per_lane];
    float biases[per_lane];
#pragma unroll
    for (int k = 0; k < per_lane; ++k) {
        const int e = min(lane + k*WARP_SIZE, choices.n_experts - 1);

        ranked[k] = __ldcg(args.logits + (int64_t) token*choices.n_experts + e) + (args.bias ? args.bias[e] : 0.0f);
        biases[k] = args.selection_bias ? args.selection_bias[e] : 0.0f;
    }
#pragma unroll
    for (int k = 0; k < per_lane; ++k) {
        chosen.logits[lane + k*WARP_SIZE] = ranked[k];
    }

    // Scores rise with their logits, so only a bias can change the order.
    if (args.selection_bias) {
        const experts_scorer score(args.score, chosen.logits, choices.n_experts);
#pragma unroll
        for (int k = 0; k < per_lane; ++k) {
            ranked[k] = score(ranked[k]) + biases[k];
        }
    }

    uint32_t keys[per_lane]; // 0 if there is no such expert left
#pragma unroll
    for (int k = 0; k < per_lane; ++k) {
        keys[k] = lane + k*WARP_SIZE < choices.n_experts ? rank_key(ranked[k]) + 1 : 0;
    }

    int own = 0;
#pragma unroll 1
    for (int choice = 0; choice < count; ++choice) {
        uint32_t best = 0;
#pragma unroll
        for (int k = 0; k < per_lane; ++k) {
            best = max(best, keys[k]);
        }
        const uint32_t key = __reduce_max_sync(0xFFFFFFFF, best);

        uint32_t id = EXPERTS_MAX;
#pragma unroll
        for (int k = per_lane - 1; k >= 0; --k) {
            id = keys[k] == best ? lane + k*WARP_SIZE : id;
        }
        id = __reduce_min_sync(0xFFFFFFFF, best == key ? id : EXPERTS_MAX);
#pragma unroll
        for (int k = 0; k < per_lane; ++k) {
            keys[k] = lane + k*WARP_SIZE == (int) id ? 0 : keys[k];
        }
        own = lane == choice ? id : own;
    }
    chosen.ids[lane] = own;
}

// By one warp. Leaves the ids of the first so many slots, which is all that the products wait for. The others get 0, as the shared expert has.
static __device__ __forceinline__ void experts_choose(const experts_router & args, const experts_choices & choices, const int token, const int count, experts_chosen & chosen) {
    if (choices.ids || count == 0) {
        chosen.ids[threadIdx.x] = (int) threadIdx.x < count ? __ldcg(choices.ids + (int64_t) token*choices.stride + threadIdx.x) : 0;
    } else if (choices.n_experts <= WARP_SIZE) {
        experts_choose_among<1>(args, choices, token, count, chosen);
    } else if (choices.n_experts <= 4*WARP_SIZE) {
        experts_choose_among<4>(args, choices, token, count, chosen);
    } else if (choices.n_experts <= 8*WARP_SIZE) {
        experts_choose_among<8>(args, choices, token, count, chosen);
    } else {
        experts_choose_among<EXPERTS_MAX/WARP_SIZE>(args, choices, token, count, chosen);
    }
    ggml_cuda_syncwarp();
}

// By the warp that chose from a router's logits. Returns the weight of the lane's slot.
static __device__ __forceinline__ float experts_weigh(const experts_router & args, const experts_choices & choices, const int token, const experts_chosen & chosen) {
    const bool  used   = (int) threadIdx.x < choices.n_used;
    const float shared = args.shared_logits ? 1.0f/(1.0f + expf(-__ldcg(args.shared_logits + token))) : 1.0f;

    float weight = experts_scorer(args.score, chosen.logits, choices.n_experts)(chosen.logits[chosen.ids[threadIdx.x]]);
    if (args.softmax) {
        weight  = expf(weight - warp_reduce_max<WARP_SIZE>(used ? weight : -INFINITY));
        weight /= warp_reduce_sum<WARP_SIZE>(used ? weight : 0.0f);
    }
    if (args.normalize) {
        weight /= fmaxf(warp_reduce_sum<WARP_SIZE>(used ? weight : 0.0f), args.min_sum);
    }
    return used ? weight*args.scale : shared;
}

// By the same warp. Leaves the ids and the weights of all slots for later launches, as [token][slot].
static __device__ __forceinline__ void experts_publish(const experts_router & args, const experts_choices & choices, const int token, const experts_chosen & chosen,
        int32_t * ids, float * weights) {
    const float weight = experts_weigh(args, choices, token, chosen);
    if ((int) threadIdx.x < choices.n_slots()) {
        ids[token*choices.n_slots() + threadIdx.x]     = chosen.ids[threadIdx.x];
        weights[token*choices.n_slots() + threadIdx.x] = weight;
    }
}

#endif // AMPERE_MMA_AVAILABLE
