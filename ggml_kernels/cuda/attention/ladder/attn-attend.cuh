#pragma once

// One split of attention in F32 on any GPU, and the choice between that and tensor cores.

#include "attn-subwarp.cuh"
#include "ggml-cuda/attention/attn-mma.cuh"

// For an engine with no dynamic shared memory.
struct attn_plain_launch {
    static constexpr size_t nbytes_shared = 0;

    template <typename Kernel, typename... Args>
    static void launch(const Kernel kernel, const int blocks, cudaStream_t stream, const Args &... args) {
        ggml_cuda_launch(kernel, {dim3(blocks), dim3(ATTN_THREADS), 0, stream}, args...);
    }
};

// It has the interface of attn_mma_engine.
template <ggml_type type, int heads_>
struct attn_subwarp_engine : attn_plain_launch {
    static constexpr int head_size = 0; // any
    static constexpr int heads     = heads_;

    template <typename EntryOf>
    static __device__ __forceinline__ void attend(
            const attn_attend_args & args, const attn_share & share, const int index, const int n_entries, const EntryOf & entry_of) {
        const attn_subwarp<heads> subwarp(share, max(args.k.n, args.v.n));

        // Rows are looked up one step ahead, so that no load of K waits for another load.
        attn_entry entries[ATTN_SUBWARP_ROWS];
        const auto look_up = [&](const int start) {
#pragma unroll
            for (int r = 0; r < ATTN_SUBWARP_ROWS; ++r) {
                const int t = start + subwarp.index*ATTN_SUBWARP_ROWS + r;
                entries[r] = t < n_entries ? entry_of(t) : attn_entry{};
            }
        };
        look_up(subwarp.first_row);

        float queries[heads][ATTN_VEC];
        subwarp.load_queries(queries, args.q, args.grid.groups.group_size);

        float maxima[heads];
        float sums[heads]              = {};
        float results[heads][ATTN_VEC] = {};
#pragma unroll
        for (int h = 0; h < heads; ++h) {
            maxima[h] = ATTN_NO_LOGIT;
        }

        for (int start = subwarp.first_row; start < n_entries; start += subwarp.row_step) {
            attn_vec<type> keys[ATTN_SUBWARP_ROWS];
            attn_vec<type> values[ATTN_SUBWARP_ROWS];
            float          biases[ATTN_SUBWARP_ROWS];
#pragma unroll
            for (int r = 0; r < ATTN_SUBWARP_ROWS; ++r) {
                keys[r]   = subwarp.template load<type>(args.k, entries[r].row);
                values[r] = subwarp.template load<type>(args.v, entries[r].row);
                biases[r] = entries[r].bias;
            }
            look_up(start + subwarp.row_step);

            float logits[ATTN_SUBWARP_ROWS][heads] = {};
#pragma unroll
            for (int r = 0; r < ATTN_SUBWARP_ROWS; ++r) {
                float key[ATTN_VEC];
                keys[r].unpack(key);
#pragma unroll
                for (int i = 0; i < heads*ATTN_VEC; ++i) {
                    logits[r][i/ATTN_VEC] += queries[i/ATTN_VEC][i % ATTN_VEC]*key[i % ATTN_VEC];
                }
            }
            subwarp.sum(logits);

#pragma unroll
            for (int h = 0; h < heads; ++h) {
                const float earlier = maxima[h];
#pragma unroll
                for (int r = 0; r < ATTN_SUBWARP_ROWS; ++r) {
                    logits[r][h] = args.scale*logits[r][h] + biases[r];
                    maxima[h]    = fmaxf(maxima[h], logits[r][h]);
                }
                const float shrink = expf(earlier - maxima[h]);

                sums[h] *= shrink;
#pragma unroll
                for (int c = 0; c < ATTN_VEC; ++c) {
                    results[h][c] *= shrink;
                }
            }

#pragma unroll
            for (int r = 0; r < ATTN_SUBWARP_ROWS; ++r) {
                float value[ATTN_VEC];
                values[r].unpack(value);
#pragma unroll
                for (int h = 0; h < heads; ++h) {
                    const float weight = expf(logits[r][h] - maxima[h]);

                    sums[h] += weight;
#pragma unroll
                    for (int c = 0; c < ATTN_VEC; ++c) {
                        results[h][c] += weight*value[c];
                    }
                }
            }
        }

        __shared__ float subwarp_maxima [heads][ATTN_THREADS];
        __shared__ float subwarp_sums   [heads][ATTN_THREADS];
        __shared__ float subwarp_results[heads][ATTN_THREADS*ATTN_VEC];

#pragma unroll
        for (int h = 0; h < heads; ++h) {
            if (subwarp.lane == 0) {
                subwarp_maxima[h][subwarp.index] = maxima[h];
                subwarp_sums  [h][subwarp.index] = sums[h];
            }
#pragma unroll
            for (int c = 0; c < ATTN_VEC; ++c) {
                subwarp_results[h][threadIdx.x*ATTN_VEC + c] = results[h][c];
            }
        }
        attn_store_partial(args, share, index, subwarp.count, [&](const int h, const int t, const int c) {
            return attn_softmax{subwarp_maxima[h][t], subwarp_sums[h][t], subwarp_results[h][t*subwarp.lanes*ATTN_VEC + c]};
        });
    }
};

// Calls f with the fastest engine for these rows.
template <typename F>
static void attn_with_engine(const ggml_backend_cuda_context & ctx, const attn_groups & groups, const attn_rows & k, const attn_rows & v, const F & f) {
    if (attn_mma_takes(attn_device(ctx).cc, k, v)) {
        return attn_with_mma_engine(k, f);
    }
    attn_with_subwarp(k.type, groups, [&](auto type, auto heads) { f(attn_subwarp_engine<decltype(type)::value, decltype(heads)::value>()); });
}

// How many blocks of that engine the device holds at once.
static int attn_attend_wave(const ggml_backend_cuda_context & ctx, const attn_groups & groups, const attn_rows & k, const attn_rows & v) {
    int wave = 0;
    attn_with_engine(ctx, groups, k, v, [&](auto engine) { wave = attn_wave(ctx, decltype(engine)::nbytes_shared); });
    return wave;
}

// For up to n_rows of k and v a group.
static attn_grid attn_attend_grid(
        const ggml_backend_cuda_context & ctx, const attn_groups & groups, const attn_rows & k, const attn_rows & v, const int n_rows) {
    const int heads = attn_mma_takes(attn_device(ctx).cc, k, v) ? ATTN_MMA_HEADS : attn_subwarp_heads(groups);
    return attn_grid::of(attn_attend_wave(ctx, groups, k, v), groups, heads, n_rows);
}
