#pragma once

// The logits that sketches give. A thread gets those of one query head, its place in its quad, for all the rows of two blocks.

#include "ggml-attn.h"
#include "ggml-cuda/attention/ladder/attn-attend.cuh"

using attn_estimates = float[2][GGML_ATTN_SKETCH_BLOCK];

// One vector of each of the three parts of a sketch.
struct attn_sketch_vec {
    attn_vec<GGML_TYPE_F16> mean, deviation, below;

    __device__ __forceinline__ void load(const char * sketch, const int d, const int i) {
        mean.load(sketch, i);
        deviation.load(sketch, d/ATTN_VEC + i);
        below.load(sketch, 2*d/ATTN_VEC + i);
    }
};

static __device__ __forceinline__ uint32_t attn_word(const attn_vec<GGML_TYPE_F16> & vec, const int j) {
    return j == 0 ? vec.bits.x : j == 1 ? vec.bits.y : j == 2 ? vec.bits.z : vec.bits.w;
}

static __device__ __forceinline__ void attn_estimate(
        attn_estimates & logits, const attn_staged_query * queries, const char * const (&sketches)[2], const int d, const float scale, const float spread) {
    const float * query = queries[threadIdx.x % 4];

#pragma unroll
    for (int b = 0; b < 2; ++b) {
        float of_mean                       = 0.0f;
        float terms[GGML_ATTN_SKETCH_BLOCK] = {};

        for (int i = 0; i < d/ATTN_VEC; ++i) {
            attn_sketch_vec vec;
            vec.load(sketches[b], d, i);

            float mean[ATTN_VEC];
            float deviation[ATTN_VEC];
            vec.mean.unpack(mean);
            vec.deviation.unpack(deviation);
#pragma unroll
            for (int c = 0; c < ATTN_VEC; ++c) {
                const float term = query[i*ATTN_VEC + c]*deviation[c];

                of_mean += query[i*ATTN_VEC + c]*mean[c];
#pragma unroll
                for (int r = 0; r < GGML_ATTN_SKETCH_BLOCK; ++r) {
                    terms[r] += attn_word(vec.below, c/2) >> (16*(c % 2) + r) & 1 ? -term : term;
                }
            }
        }
#pragma unroll
        for (int r = 0; r < GGML_ATTN_SKETCH_BLOCK; ++r) {
            logits[b][r] = scale*(of_mean + spread*terms[r]);
        }
    }
}

// The same on tensor cores. The rows of a product are the warp's 16 blocks, so no two lanes load the same bytes,
// and a pair of keys costs two instructions: a shift that puts their bits on the signs of the deviations, and the exclusive or.
template <int d>
static __device__ __forceinline__ void attn_estimate_mma(
        attn_estimates & logits, const attn_staged_query * queries, const char * const (&sketches)[2], const float scale, const float spread) {
#ifdef AMPERE_MMA_AVAILABLE
    const int quad  = threadIdx.x % WARP_SIZE/4;
    const int place = threadIdx.x % 4;

    attn_mma_d of_mean;
    attn_mma_d terms[GGML_ATTN_SKETCH_BLOCK];

#pragma unroll 2
    for (int first = 0; first < d/ATTN_VEC; first += 4) {
        attn_sketch_vec vecs[2];
        vecs[0].load(sketches[0], d, first + place);
        vecs[1].load(sketches[1], d, first + place);

#pragma unroll
        for (int j = 0; j < ATTN_PAIRS; j += 2) {
            // A head has two columns, for its query in F16 and for the rest.
            const float4     x     = ((const float4 *) queries[quad/2])[2*(first + place) + j/2];
            const attn_mma_b query = {{attn_split_pair(scale*x.x, scale*x.y, quad % 2), attn_split_pair(scale*x.z, scale*x.w, quad % 2)}};

            const auto multiply = [&](attn_mma_d & sums, const auto & word_of) {
                attn_mma_a keys;
#pragma unroll
                for (int i = 0; i < 4; ++i) {
                    keys.x[i] = attn_pair_of(word_of(vecs[i % 2], j + i/2));
                }
                ggml_cuda_mma::mma(sums, keys, query);
            };

            multiply(of_mean, [](const attn_sketch_vec & vec, const int w) { return attn_word(vec.mean, w); });
#pragma unroll
            for (int r = 0; r < GGML_ATTN_SKETCH_BLOCK; ++r) {
                multiply(terms[r], [&](const attn_sketch_vec & vec, const int w) {
                    return attn_word(vec.deviation, w) ^ (attn_word(vec.below, w) << (15 - r) & 0x80008000);
                });
            }
        }
    }

#pragma unroll
    for (int i = 0; i < 2*GGML_ATTN_SKETCH_BLOCK; ++i) {
        const int b = i % 2;
        const int r = i/2;

        logits[b][r] = of_mean.x[2*b] + of_mean.x[2*b + 1] + spread*(terms[r].x[2*b] + terms[r].x[2*b + 1]);
    }
#else
    GGML_UNUSED_VARS(logits, queries, sketches, scale, spread);
    NO_DEVICE_CODE;
#endif // AMPERE_MMA_AVAILABLE
}
