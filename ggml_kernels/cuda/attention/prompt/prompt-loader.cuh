#pragma once

// Loads a tile of an F16 cache, by one warp. If its rows follow each other and all are seen, that takes a tensor copy for each panel.
// Otherwise the lanes gather them, with zeros for the rows that no query sees, since those may hold NaN.

#include "ggml-cuda/device/copy-async.cuh"
#include "ggml-cuda/device/pin.cuh"
#include "ggml-cuda/device/tensor-map.cuh"
#include "prompt-mask.cuh"

struct prompt_maps {
    ggml_cuda_tensor_map k, v;

    static prompt_maps of(const prompt_args & args, const int tile_rows) {
        const auto map = [&](const attn_rows & cache) {
            const uint64_t slices = cache.nb3 != 0 ? args.n_slices : 1;
            return ggml_cuda_tensor_map::of(cache.data, {(uint64_t) cache.n, (uint64_t) args.n_rows, (uint64_t) args.n_head_kv, slices},
                {cache.nb1, cache.nb2, cache.nb3 != 0 ? cache.nb3 : cache.nb2}, tile_rows);
        };
        return {map(args.k), map(args.v)};
    }
};

#ifdef SM90_AVAILABLE

template <typename Shape>
struct prompt_loader {
    static constexpr int c = Shape::n/WARP_SIZE;

    int rows[c]; // of this lane's columns, or -1
    int first;   // the first row if the others follow it, or -1

    __device__ __forceinline__ prompt_loader(const prompt_args & args, const prompt_work & work, const prompt_tile tile) {
        const int         lane = threadIdx.x % WARP_SIZE;
        const prompt_bits seen = *args.tiles.bits(work.first_tile + tile.index);

#pragma unroll
        for (int i = 0; i < c; ++i) {
            const int column = tile.index*Shape::n + c*lane + i;
            const int row    = args.kv_rows.data ? ((const int *) args.kv_rows.row(work.slice, 0, 0))[min(column, args.n_columns - 1)] : column;

            rows[i] = seen.words[i] >> lane & 1 ? row : -1;
        }
        first = ggml_cuda_shfl(rows[0], 0, WARP_SIZE);

        bool is_apart = false;
#pragma unroll
        for (int i = 0; i < c; ++i) {
            is_apart |= rows[i] != first + c*lane + i;
        }
        first = ggml_cuda_any(is_apart) ? -1 : first;
    }

    // Eight lanes copy a run.
    __device__ __forceinline__ void gather(const attn_rows & cache, const prompt_work & work, char * tile) const {
        const int    lane = ggml_cuda_keep(threadIdx.x % WARP_SIZE);
        const char * head = cache.row(0, work.head_kv, work.slice) + 16*(lane % 8);

#pragma unroll
        for (int i = 0; i < c; ++i) {
            const int column = c*(lane/8) + i;
            char *    dst    = tile + column*PROMPT_RUN + 16*((lane ^ column) % 8);
#pragma unroll 4
            for (int j = 0; j < WARP_SIZE; j += 4) {
                const int    row = ggml_cuda_shfl(rows[i], j + lane/8, WARP_SIZE);
                const char * src = head + (uint64_t) (uint32_t) max(row, 0)*(uint32_t) cache.nb1;
#pragma unroll
                for (int panel = 0; panel < Shape::d/64; ++panel) {
                    ggml_cuda_copy_async(dst + c*j*PROMPT_RUN + panel*Shape::panel_bytes, src + panel*PROMPT_RUN, row >= 0);
                }
            }
        }
        cp_async_wait_all();
        ggml_cuda_fence_async_proxy();
    }

    // Each lane arrives at the barrier.
    __device__ __forceinline__ void load(const prompt_args & args, const prompt_maps & maps, const prompt_work & work, const bool is_v,
            char * shared, const int stage, ggml_cuda_mbarrier & filled) const {
        const attn_rows & cache = is_v ? args.v : args.k;
        char *            tile  = shared + (is_v ? Shape::v_offset : 0) + stage*Shape::tile_bytes;

        if (first < 0) {
            gather(cache, work, tile);
            filled.arrive();
        } else if (threadIdx.x % WARP_SIZE != 0) {
            filled.arrive();
        } else {
            filled.arrive_expecting(Shape::tile_bytes);
#pragma unroll
            for (int panel = 0; panel < Shape::d/64; ++panel) {
                (is_v ? maps.v : maps.k).copy(tile + panel*Shape::panel_bytes, 64*panel, first, work.head_kv, cache.nb3 != 0 ? work.slice : 0, filled);
            }
        }
    }
};

#endif // SM90_AVAILABLE
