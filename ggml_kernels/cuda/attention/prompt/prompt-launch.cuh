#pragma once

// The launches around a main loop, and their scratch memory.

#include "prompt-loop.cuh"

// What a block costs beyond its tiles, and what a merge costs, in tiles of 128 rows by 128 channels. Measured on an H200.
static constexpr int PROMPT_BLOCK_COST = 4;
static constexpr int PROMPT_MERGE_COST = 3;

// This bounds the memory for the parts.
static constexpr int PROMPT_MAX_SPLIT_WAVES = 4;

// Whether the kernels can read the operands of this attention and number its rows.
static bool prompt_covers(const ggml_tensor * dst) {
    const ggml_tensor * q    = dst->src[0];
    const ggml_tensor * k    = dst->src[1];
    const ggml_tensor * v    = dst->src[2];
    const ggml_tensor * mask = dst->src[3];

    const int64_t d         = q->ne[0];
    const int64_t n_queries = q->ne[1]*q->ne[2];
    const int64_t n_columns = prompt_args::columns(dst);

    const auto fits_slices = [&](const ggml_tensor * t) { return t->ne[3] == 1 || t->ne[3] == q->ne[3]; };
    const auto is_f32x4    = [](const ggml_tensor * t) { return t->type == GGML_TYPE_F32 && attn_has_vecs(t); };
    const auto is_cache    = [&](const ggml_tensor * t) {
        return t->type == k->type && t->ne[0] == d && t->ne[2] == k->ne[2] && t->nb[1] <= UINT32_MAX && attn_has_vecs(t) && fits_slices(t);
    };

    return (d == 64 || d == 128 || d == 256) && is_f32x4(q) && is_f32x4(dst) && ggml_is_contiguous(dst) && is_cache(k) && is_cache(v) &&
           (!mask || (mask->ne[2] == 1 && fits_slices(mask))) && n_columns > 0 && 2*q->ne[3] <= UINT16_MAX &&
           std::max({k->ne[1], n_columns*k->ne[2], n_queries*q->ne[3], (n_queries/PROMPT_QUERIES + 1)*(n_columns/64 + 1)}) <= INT_MAX/2;
}

// Calls f with the head size as a constant.
template <typename F>
static void prompt_with_head_size(const int d, const F & f) {
    switch (d) {
        case  64: return f(std::integral_constant<int,  64>());
        case 128: return f(std::integral_constant<int, 128>());
        case 256: return f(std::integral_constant<int, 256>());
        default:  GGML_ABORT("attention for many queries has no kernel for heads of %d", d);
    }
}

// The number of splits that ends soonest if no tile is empty.
static int prompt_splits(const int64_t blocks, const int cache_tiles, const int tile_values, const int nsm) {
    const auto cost = [&](const int splits) {
        const double tiles = attn_ceil_div(cache_tiles, splits)*(tile_values/(128.0*128.0));
        return attn_ceil_div(blocks*splits, nsm)*(tiles + PROMPT_BLOCK_COST + (splits > 1 ? PROMPT_MERGE_COST : 0));
    };
    int best = 1;
    for (int splits = 2; splits <= cache_tiles && blocks*splits <= PROMPT_MAX_SPLIT_WAVES*nsm; ++splits) {
        best = cost(splits) < cost(best) ? splits : best;
    }
    return best;
}

// The mask is classified first, and the launches up to the main loop may follow.
template <typename Shape>
struct prompt_launcher {
    prompt_args args;

    prompt_launcher(ggml_backend_cuda_context & ctx, const prompt_args & problem) :
            args(problem), stream(ctx.stream()), kinds(ctx.pool()), visible(ctx.pool()), parts(ctx.pool()) {
        prompt_tiles & tiles = args.tiles;

        tiles.query_tiles = attn_ceil_div(args.n_queries(), PROMPT_QUERIES);
        tiles.cache_tiles = attn_ceil_div(args.n_columns, Shape::n);
        tiles.max_tokens  = std::min(args.n_tokens, attn_ceil_div(PROMPT_QUERIES - 1, args.group_size) + 1);

        const size_t query_tiles = (size_t) args.n_slices*tiles.query_tiles;

        kinds.alloc(query_tiles*tiles.cache_tiles);
        visible.alloc(query_tiles*tiles.cache_tiles*(1 + tiles.max_tokens));
        tiles.kinds   = kinds.get();
        tiles.visible = visible.get();

        args.n_splits = prompt_splits(query_tiles*args.n_head_kv, tiles.cache_tiles, Shape::n*Shape::d, attn_device(ctx).nsm);
        if (args.n_splits > 1) {
            const size_t n_parts = args.n_splits*args.n_dst_rows();
            const size_t nbytes  = n_parts*Shape::d/2*sizeof(typename Shape::part_pair);

            parts.alloc(nbytes + n_parts*sizeof(float2));
            args.part_means   = parts.get();
            args.part_weights = (float2 *) (parts.get() + nbytes);
        }
    }

    template <typename Kernel, typename... More>
    void launch(const Kernel kernel, const dim3 grid, const int threads, const size_t nbytes_shared, const More &... more) const {
        ggml_cuda_share_sm(kernel, nbytes_shared);
        ggml_cuda_launch(kernel, ggml_cuda_kernel_launch_params(grid, dim3(threads), nbytes_shared, stream), args, more...);
    }

    void classify() const {
        launch(prompt_classify<Shape::n>, dim3(args.tiles.query_tiles*args.tiles.cache_tiles, args.n_slices), PROMPT_CLASSIFY_WARPS*WARP_SIZE, 0);
    }

    // Runs the main loop, and merges its splits.
    template <typename Kernel, typename Operands>
    void attend(const Kernel kernel, const Operands & operands) const {
        const dim3 grid(args.tiles.query_tiles*args.n_head_kv*args.n_splits, args.n_slices);

        launch(kernel, grid, PROMPT_THREADS, Shape::nbytes_shared + PROMPT_CONTROL_BYTES, operands);
        if (args.n_splits > 1) {
            launch(prompt_merge<Shape::d, typename Shape::part_pair>, dim3(attn_ceil_div(args.n_dst_rows()*Shape::d/4, PROMPT_MERGE_THREADS)), PROMPT_MERGE_THREADS, 0);
        }
    }

private:
    const cudaStream_t stream;

    ggml_cuda_pool_alloc<prompt_tile_kind> kinds;
    ggml_cuda_pool_alloc<prompt_bits>      visible;
    ggml_cuda_pool_alloc<char>             parts;
};
