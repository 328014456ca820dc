#pragma once

// The two ends of a layer of experts: the router, and the weighted sum.

#include "ggml-cuda/device/counters.cuh"
#include "ggml-cuda/device/vec4.cuh"
#include "ggml-cuda/matmul/experts.cuh"
#include "ggml-cuda/rows/rank-key.cuh"

static constexpr int MOE_WARPS   = 8;
static constexpr int MOE_THREADS = MOE_WARPS*WARP_SIZE;
static constexpr int MOE_ROWS    = 4; // of the router, in a block

enum moe_score {
    MOE_SCORE_LOGIT,
    MOE_SCORE_SOFTMAX,
    MOE_SCORE_SIGMOID,
};

//     scores  = score(router input + bias)
//     ids     = the best of scores + selection_bias
//     weights = scale * normalize(softmax(scores[ids])), where each step is optional
struct moe_route_args {
    experts_choices choices;
    experts_input   input;

    const float * router;      // or nullptr, if the logits are given
    const float * shared_gate; // one more row, whose sigmoid is the shared expert's weight; or nullptr
    const float * bias;
    const float * selection_bias;
    moe_score     score;
    bool          softmax;
    bool          normalize;
    float         min_sum;
    float         scale;

    float *    logits;  // [token][expert]
    int32_t *  ids;     // [token][choice]
    float *    weights; // [token][slot]
    unsigned * counters;

    __host__ __device__ int router_blocks() const { return router ? (choices.n_experts + MOE_ROWS - 1)/MOE_ROWS : 0; }
};

#ifdef AMPERE_MMA_AVAILABLE

// A block's rows of the router, or the shared expert's gate. The scale of the norm comes last.
static __device__ __forceinline__ void moe_project(const moe_route_args & args) {
    __shared__ float sums[MOE_WARPS][MOE_ROWS + 1];

    const experts_input & input = args.input;

    const bool    is_gate = (int) blockIdx.x == args.router_blocks();
    const int     first   = blockIdx.x*MOE_ROWS;
    const int     count   = is_gate ? 1 : min(MOE_ROWS, args.choices.n_experts - first);
    const float * rows    = is_gate ? args.shared_gate : args.router + (int64_t) first*input.ne0;
    const float * x       = input.x + blockIdx.y*input.stride_token;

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
    if (is_gate) {
        args.weights[blockIdx.y*args.choices.n_slots() + args.choices.n_used] = 1.0f/(1.0f + expf(-dot));
    } else {
        args.logits[(int64_t) blockIdx.y*args.choices.n_experts + first + threadIdx.x] = dot;
    }
}

// By one warp, with so many experts a lane. NaN ranks last and ties go to the lower id, so the ids are always distinct experts.
template <int per_lane>
static __device__ __forceinline__ void moe_choose(const moe_route_args & args, float * shared_scores) {
    const experts_choices & choices = args.choices;

    const int lane = threadIdx.x;

    float scores[per_lane];
    float biases[per_lane];
    float largest = -INFINITY;
#pragma unroll
    for (int k = 0; k < per_lane; ++k) {
        const int e = min(lane + k*WARP_SIZE, choices.n_experts - 1);

        scores[k] = __ldcg(args.logits + (int64_t) blockIdx.y*choices.n_experts + e) + (args.bias ? args.bias[e] : 0.0f);
        biases[k] = args.selection_bias ? args.selection_bias[e] : 0.0f;
        largest   = fmaxf(largest, scores[k]);
    }

    float factor = 1.0f;
    if (args.score == MOE_SCORE_SOFTMAX) {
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
        const float score = args.score == MOE_SCORE_SIGMOID ? 1.0f/(1.0f + expf(-scores[k])) : scores[k]*factor;

        shared_scores[e] = score;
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

    const bool chosen = lane < choices.n_used;

    float weight = shared_scores[own];
    if (args.softmax) {
        weight  = expf(weight - warp_reduce_max<WARP_SIZE>(chosen ? weight : -INFINITY));
        weight /= warp_reduce_sum<WARP_SIZE>(chosen ? weight : 0.0f);
    }
    if (args.normalize) {
        weight /= fmaxf(warp_reduce_sum<WARP_SIZE>(chosen ? weight : 0.0f), args.min_sum);
    }
    if (chosen) {
        args.ids[blockIdx.y*choices.n_used + lane] = own;
    }
    if (chosen || (lane < choices.n_slots() && !args.shared_gate)) {
        args.weights[blockIdx.y*choices.n_slots() + lane] = chosen ? weight*args.scale : 1.0f;
    }
}

#endif // AMPERE_MMA_AVAILABLE

// blockIdx.y is the token. The last of its blocks to finish chooses the experts.
__launch_bounds__(MOE_THREADS, 4)
static __global__ void experts_route(const moe_route_args args) {
#ifdef AMPERE_MMA_AVAILABLE
    __shared__ float scores[EXPERTS_MAX];

    ggml_cuda_pdl_lc();
    if (const int e = 32*threadIdx.x; blockIdx.x == 0 && e < args.choices.n_experts && (args.bias || args.selection_bias)) {
        ggml_cuda_prefetch_l2((args.bias ? args.bias : args.selection_bias) + e);
    }
    if (args.router || args.shared_gate) {
        moe_project(args);
    } else {
        ggml_cuda_pdl_sync();
    }
    if (threadIdx.x >= WARP_SIZE) {
        return;
    }
    ggml_cuda_syncwarp();
    if (gridDim.x > 1 && !ggml_cuda_any(threadIdx.x == 0 && ggml_cuda_arrives_last(args.counters + blockIdx.y, gridDim.x))) {
        return;
    }
    ggml_cuda_syncwarp();

    const int n = args.choices.n_experts;
    n <= WARP_SIZE ? moe_choose<1>(args, scores) : n <= 4*WARP_SIZE ? moe_choose<4>(args, scores) :
    n <= 8*WARP_SIZE ? moe_choose<8>(args, scores) : moe_choose<EXPERTS_MAX/WARP_SIZE>(args, scores);
#else
    GGML_UNUSED(args);
    NO_DEVICE_CODE;
#endif // AMPERE_MMA_AVAILABLE
}

//     dst = scale * sum(weights * terms) + residual
struct moe_sum_args {
    const float * terms;    // [token][slot][ne0]
    const float * weights;  // [token][slot]
    const float * residual; // or nullptr
    float *       dst;
    float         scale;
    int           ne0;
    int           n_slots;
};

static constexpr int MOE_SUM_THREADS = 128;

// The slots are added in their order, so every run gives the same bits.
__launch_bounds__(MOE_SUM_THREADS)
static __global__ void experts_sum(const moe_sum_args args) {
    constexpr int at_once = 9; // loads in flight: eight choices and a shared expert

    const int     i     = 4*(blockIdx.x*MOE_SUM_THREADS + threadIdx.x);
    const int64_t at    = (int64_t) blockIdx.y*args.ne0 + i;
    const int64_t first = (int64_t) blockIdx.y*args.n_slots;

    ggml_cuda_pdl_lc();
    ggml_cuda_pdl_sync();
    if (i >= args.ne0) {
        return;
    }
    const float4 residual = args.residual ? vec4_load(args.residual + at) : vec4_of(0.0f);

    float4 sum = vec4_of(0.0f);
    for (int slot = 0; slot < args.n_slots; slot += at_once) {
        float4 terms[at_once];
        float  weights[at_once];
#pragma unroll
        for (int k = 0; k < at_once; ++k) {
            terms[k]   = slot + k < args.n_slots ? vec4_load(args.terms + (first + slot + k)*args.ne0 + i) : vec4_of(0.0f);
            weights[k] = slot + k < args.n_slots ? args.weights[first + slot + k] : 0.0f;
        }
#pragma unroll
        for (int k = 0; k < at_once; ++k) {
            sum = vec4_fma(terms[k], vec4_of(weights[k]), sum);
        }
    }
    *(float4 *) (args.dst + at) = vec4_fma(sum, vec4_of(args.scale), residual);
}
