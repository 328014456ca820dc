#pragma once

// A version hands the rows that it selects to an engine. For many queries, that engine only marks them for attn_dense.

#include "attn-attend.cuh"
#include "attn-op.cuh"

// A bit for each row, for each unit from `first` on.
struct attn_marks {
    uint32_t * words;
    int        size; // of a unit
    int        first;

    __device__ __forceinline__ uint32_t * of(const attn_units & units, const attn_unit & unit) const {
        return words + (int64_t) (units.first + unit.index - first)*size;
    }
};

// The part of a softmax that reads one K and V: the rows themselves, or the means of their blocks.
struct attn_pass : attn_attend_args {
    int        n_rows;
    int        first_partial;
    attn_marks marks; // without words, the rows are attended to at once

    // Over the op's own K and V. The grid and the partial results are left to set.
    static attn_pass of(const ggml_tensor * dst) {
        attn_pass pass = {};
        pass.q      = attn_rows::of(dst->src[GGML_ATTN_SRC_Q]);
        pass.k      = attn_rows::of(dst->src[GGML_ATTN_SRC_K]);
        pass.v      = attn_rows::of(dst->src[GGML_ATTN_SRC_V]);
        pass.mask   = attn_rows::of(dst->src[GGML_ATTN_SRC_MASK]);
        pass.scale  = attn_params(dst).scale;
        pass.n_rows = dst->src[GGML_ATTN_SRC_K]->ne[1];
        return pass;
    }
};

// It has the interface of attn_mma_engine.
template <int d>
struct attn_mark_engine : attn_plain_launch {
    static constexpr int head_size = d;
    static constexpr int heads     = INT_MAX/2; // they share their rows

    template <typename TermOf>
    static __device__ __forceinline__ void attend(const attn_pass & args, const attn_share & share, int, const int n_terms, const TermOf & term_of) {
        uint32_t * words = args.marks.of(args.grid.units, share.unit);

        // Terms mostly ascend, so a thread that takes a run of them has few words to set.
        constexpr int run = 8;

        for (int first = (share.split*ATTN_THREADS + threadIdx.x)*run; first < n_terms; first += share.n_splits*ATTN_THREADS*run) {
            int rows[run + 1];
#pragma unroll
            for (int i = 0; i <= run; ++i) {
                rows[i] = i < run && first + i < n_terms ? term_of(first + i).row : -1;
            }

            uint32_t bits = 0;
#pragma unroll
            for (int i = 0; i < run; ++i) {
                bits |= rows[i] >= 0 ? 1u << rows[i] % 32 : 0;
                if (bits != 0 && rows[i] >> 5 != rows[i + 1] >> 5) {
                    atomicOr(words + rows[i]/32, bits);
                    bits = 0;
                }
            }
        }
    }
};
