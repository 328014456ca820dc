#pragma once

// A version partitions the rows that it selects to an engine. For many queries, that engine only sets their bits for attn_dense.

#include "attn-attend.cuh"
#include "attn-op.cuh"

// A bit for each row, for each group from `first` on.
struct attn_bitmaps {
    uint32_t * words;
    int        size; // of a group
    int        first;

    __device__ __forceinline__ uint32_t * of(const attn_groups & groups, const attn_group & group) const {
        return words + (int64_t) (groups.first + group.index - first)*size;
    }
};

// The part of a softmax that reads one K and V: the rows themselves, or the means of their blocks.
struct attn_segment : attn_attend_args {
    int          n_rows;
    int          first_partial;
    attn_bitmaps bitmaps; // without words, the rows are attended to at once

    // Over the op's own K and V. The grid and the partial results are left to set.
    static attn_segment of(const ggml_tensor * dst) {
        attn_segment segment = {};
        segment.q      = attn_rows::of(dst->src[GGML_ATTN_SRC_Q]);
        segment.k      = attn_rows::of(dst->src[GGML_ATTN_SRC_K]);
        segment.v      = attn_rows::of(dst->src[GGML_ATTN_SRC_V]);
        segment.mask   = attn_rows::of(dst->src[GGML_ATTN_SRC_MASK]);
        segment.scale  = attn_params(dst).scale;
        segment.n_rows = dst->src[GGML_ATTN_SRC_K]->ne[1];
        return segment;
    }
};

// It has the interface of attn_mma_engine.
template <int d>
struct attn_bitmap_engine : attn_plain_launch {
    static constexpr int head_size = d;
    static constexpr int heads     = INT_MAX/2; // they share their rows

    template <typename EntryOf>
    static __device__ __forceinline__ void attend(const attn_segment & args, const attn_share & share, int, const int n_entries, const EntryOf & entry_of) {
        uint32_t * words = args.bitmaps.of(args.grid.groups, share.group);

        // Entries mostly ascend, so a thread that takes a run of them has few words to set.
        constexpr int run = 8;

        for (int first = (share.split*ATTN_THREADS + threadIdx.x)*run; first < n_entries; first += share.n_splits*ATTN_THREADS*run) {
            int rows[run + 1];
#pragma unroll
            for (int i = 0; i <= run; ++i) {
                rows[i] = i < run && first + i < n_entries ? entry_of(first + i).row : -1;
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
