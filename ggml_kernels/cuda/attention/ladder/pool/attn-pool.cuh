#pragma once

// pool: take the means of the tiles, attend among them, and repeat each result over its tile.

#include "ggml-cuda/attention/ladder/attn-listed.cuh"

// A tensor of one F32 for each tile of another. Its rows are padded with zeros to whole vectors.
struct attn_tiles {
    int height; // of a tile
    int width;
    int ne0, ne1, ne2, ne3;

    static attn_tiles of(const ggml_tensor * t, const int height, const int width) {
        return {height, width, (int) GGML_PAD(t->ne[0]/width, ATTN_VEC), (int) t->ne[1]/height, (int) t->ne[2], (int) t->ne[3]};
    }

    __host__ __device__ int64_t size() const {
        return (int64_t) ne0*ne1*ne2*ne3;
    }

    attn_rows rows(const float * data) const {
        return attn_rows::contiguous(data, GGML_TYPE_F32, ne0, ne1, ne2, ne3);
    }
};

__launch_bounds__(ATTN_THREADS)
static __global__ void attn_pool_reduce(const attn_rows src, float * dst, const attn_tiles tiles) {
    const int64_t i     = (int64_t) blockIdx.x*ATTN_THREADS + threadIdx.x;
    const int64_t row   = i/tiles.ne0;
    const int     head  = row/tiles.ne1;
    const int     first = i % tiles.ne0*tiles.width;

    ggml_cuda_pdl_sync();
    ggml_cuda_pdl_lc();

    if (i >= tiles.size()) {
        return;
    }

    float sum = 0.0f;
    for (int r = 0; r < tiles.height && first < src.n; ++r) {
        const char * x = src.row(row % tiles.ne1*tiles.height + r, head % tiles.ne2, head/tiles.ne2);
        for (int c = first; c < first + tiles.width; ++c) {
            sum += src.value(x, c);
        }
    }
    dst[i] = sum/((float) tiles.height*tiles.width);
}

// One block for each row of dst, which has its heads before its queries.
__launch_bounds__(ATTN_THREADS)
static __global__ void attn_pool_repeat(const float * src, float * dst, const attn_tiles tiles, const int dv) {
    const int n_queries = tiles.ne1*tiles.height;

    const int i2 = blockIdx.x % tiles.ne2;
    const int i1 = blockIdx.x/tiles.ne2 % n_queries;
    const int i3 = blockIdx.x/tiles.ne2/n_queries;

    src += (((int64_t) i3*tiles.ne2 + i2)*tiles.ne1 + i1/tiles.height)*tiles.ne0;
    dst += (int64_t) blockIdx.x*dv;

    ggml_cuda_pdl_sync();

    for (int c = threadIdx.x; c < dv; c += ATTN_THREADS) {
        dst[c] = src[c/tiles.width];
    }
}

static bool attn_pool_supported(const ggml_tensor * dst) {
    const int64_t d = dst->src[GGML_ATTN_SRC_K]->ne[0];

    // attn_merge counts the values of the pooled result in 32 bits.
    return std::max(d, dst->ne[0])/(d/attn_params(dst).n_channels) <= ATTN_MAX_HEAD && ggml_nrows(dst) <= INT_MAX/2/ATTN_MAX_HEAD;
}

static void attn_pool_cuda(ggml_backend_cuda_context & ctx, ggml_tensor * dst) {
    const ggml_tensor * q = dst->src[GGML_ATTN_SRC_Q];
    const ggml_tensor * k = dst->src[GGML_ATTN_SRC_K];
    const ggml_tensor * v = dst->src[GGML_ATTN_SRC_V];

    const ggml_attn_params p = attn_params(dst);

    const int height = k->ne[1]/p.n_rows;
    const int width  = k->ne[0]/p.n_channels;

    const attn_tiles q_tiles = attn_tiles::of(q, q->ne[1] == 1 ? 1 : height, width);
    const attn_tiles k_tiles = attn_tiles::of(k, height, width);
    const attn_tiles v_tiles = attn_tiles::of(v, height, width);

    attn_tiles dst_tiles = q_tiles;
    dst_tiles.ne0 = v_tiles.ne0;

    ggml_cuda_pool_alloc<float> reduced(ctx.pool(), dst_tiles.size() + q_tiles.size() + k_tiles.size() + v_tiles.size());

    float * results = reduced.get();
    float * next    = results + dst_tiles.size();

    const auto reduce = [&](const ggml_tensor * t, const attn_tiles & tiles) {
        float * means = std::exchange(next, next + tiles.size());
        ggml_cuda_launch(attn_pool_reduce, {dim3(attn_ceil_div(tiles.size(), ATTN_THREADS)), dim3(ATTN_THREADS), 0, ctx.stream()},
            attn_rows::of(t), means, tiles);
        return tiles.rows(means);
    };

    // All queries see the same rows, so they pass for further heads of one query, and a block reads each row once for several.
    const attn_groups groups = {0, k_tiles.ne2*q_tiles.ne3, 1, k_tiles.ne2, q_tiles.ne2/k_tiles.ne2*q_tiles.ne1};

    attn_listed_args args = {};
    args.q                 = reduce(q, q_tiles);
    args.q.nb2             = args.q.nb1;
    args.k                 = reduce(k, k_tiles);
    args.v                 = reduce(v, v_tiles);
    args.grid              = attn_attend_grid(ctx, groups, args.k, args.v, p.n_rows);
    args.entries.rows.size = p.n_rows;
    args.scale             = p.scale;
    args.n_partials        = args.grid.n_splits;

    ggml_cuda_pool_alloc<float> partials(ctx.pool(), groups.count*args.partials_size());
    args.partials = partials.get();

    attn_attend_cuda(ctx, args);
    attn_merge_cuda(args, results, ctx.stream());

    ggml_cuda_launch(attn_pool_repeat, {dim3(ggml_nrows(dst)), dim3(ATTN_THREADS), 0, ctx.stream()},
        results, (float *) dst->data, dst_tiles, (int) dst->ne[0]);
}
