#pragma once

// The running softmax of a thread's two queries, over tiles of n columns. Logit i belongs to query i/2 % 2, as wgmma has it.

#include "prompt-mask.cuh"

static __device__ __forceinline__ uint32_t prompt_pack(const float low, const float high) {
    const half2 pair = __floats2half2_rn(low, high);

    uint32_t bits;
    memcpy(&bits, &pair, sizeof(bits));
    return bits;
}

#ifdef SM90_AVAILABLE

struct prompt_query {
    int  token;
    int  head;
    bool exists; // or else it repeats the last

    static __device__ __forceinline__ int index(const prompt_work & work, const int r) {
        const int thread = threadIdx.x - PROMPT_WARPGROUP;
        return work.first_query + thread/WARP_SIZE*16 + thread % WARP_SIZE/4 + 8*r;
    }

    __device__ __forceinline__ prompt_query(const prompt_args & args, const prompt_work & work, const int r) {
        const int wanted = index(work, r);
        const int query  = min(wanted, args.n_queries() - 1);

        token  = query/args.group_size;
        head   = work.head_kv*args.group_size + query % args.group_size;
        exists = query == wanted;
    }
};

template <int n>
struct prompt_softmax {
    float maximum[2] = {PROMPT_NO_LOGIT, PROMPT_NO_LOGIT}; // in base 2
    float sum[2]     = {0.0f, 0.0f};                       // of this thread's columns
    float decay[2];                                        // of all earlier weights, by the last tile

    // A hidden logit is replaced, not added to, since its row of K may hold NaN. Each query's logits are in its own unit.
    static __device__ __forceinline__ void mask(float (&s)[n/2], const prompt_args & args, const prompt_tile tile, const float (&units)[2]) {
        constexpr int c = n/WARP_SIZE;

        const prompt_work work(args);
        const int         column = 2*(threadIdx.x % 4);
        const int         tokens[2] = {prompt_query(args, work, 0).token, prompt_query(args, work, 1).token};

        uint32_t words[2][2];
#pragma unroll
        for (int r = 0; r < 2; ++r) {
            const prompt_bits & bits = args.tiles.bits(work.first_tile + tile.index)[1 + tokens[r] - work.first_query/args.group_size];

            words[r][0] = bits.words[column % c]     >> column/c;
            words[r][1] = bits.words[column % c + 1] >> column/c;
        }

        if (tile.kind == PROMPT_BIASED) {
            const float  per_unit[2] = {1.0f/units[0], 1.0f/units[1]};
            const half * biases[2]   = {(const half *) args.mask.row(tokens[0], 0, work.slice), (const half *) args.mask.row(tokens[1], 0, work.slice)};
#pragma unroll
            for (int i = 0; i < n/2; ++i) {
                s[i] += __half2float(biases[i/2 % 2][min(tile.index*n + column + i/4*8 + i % 2, args.n_columns - 1)])*per_unit[i/2 % 2];
            }
        }
#pragma unroll
        for (int i = 0; i < n/2; ++i) {
            s[i] = words[i/2 % 2][i % 2] & 1u << i/4*(8/c) ? s[i] : -INFINITY;
        }
    }

    // Softmax needs no true maximum, only one that keeps the weights in range. So for a full tile an engine first guesses that the old one will do.
    // That stands while each thread of the warp has less than the limit for each query.
    __device__ __forceinline__ bool accept(const float (&added)[2], const float limit) {
        if (ggml_cuda_any(!(added[0] < limit && added[1] < limit))) {
            return false;
        }
        sum[0] += added[0];
        sum[1] += added[1];
        return true;
    }

    // Leaves a tile's weights in s. A logit is its product times its step and its query's scale.
    template <typename Engine>
    __device__ __forceinline__ void step(const Engine & engine, float (&s)[n/2], const prompt_args & args, const prompt_tile tile) {
#pragma unroll
        for (int i = 0; i < n/2; ++i) {
            s[i] = engine.product(s, i)*engine.step(i);
        }
        float units[2] = {engine.scale(args).x, engine.scale(args).y};
        if (args.softcap != 0.0f) {
#pragma unroll
            for (int i = 0; i < n/2; ++i) {
                s[i] = tanhf(s[i]*(units[i/2 % 2]/args.softcap));
            }
            units[0] = units[1] = args.softcap;
        }
        if (tile.kind != PROMPT_FULL) {
            mask(s, args, tile, units);
        }

#pragma unroll
        for (int r = 0; r < 2; ++r) {
            units[r] *= PROMPT_LOG2_E;

            float even = s[2*r], odd = s[2*r + 1];
#pragma unroll
            for (int i = 4 + 2*r; i < n/2; i += 4) {
                even = fmaxf(even, s[i]);
                odd  = fmaxf(odd,  s[i + 1]);
            }
            const float raised = fmaxf(maximum[r], engine.origin(warp_reduce_max<4>(fmaxf(even, odd))*units[r]));

            decay[r]   = exp2f(maximum[r] - raised);
            maximum[r] = raised;
            sum[r]    *= decay[r];
        }
#pragma unroll
        for (int i = 0; i < n/2; ++i) {
            s[i]          = engine.weight(fmaf(s[i], units[i/2 % 2], -maximum[i/2 % 2]));
            sum[i/2 % 2] += s[i];
        }
    }

    // Deep in a cache few tiles raise a maximum.
    template <int parts, int m>
    __device__ __forceinline__ void rescale(float (&sums)[parts][m]) const {
        if (ggml_cuda_any(decay[0] != 1.0f || decay[1] != 1.0f)) {
#pragma unroll
            for (int i = 0; i < parts*m; ++i) {
                sums[i/m][i % m] *= decay[i/2 % 2];
            }
        }
    }
};

#endif // SM90_AVAILABLE
