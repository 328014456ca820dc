#include "fattn-split.cuh"

#include "attn-mma.cuh"
#include "ggml-impl.h"
#include "ggml-cuda/device/toggle.cuh"

// A shorter cache leaves a block too few rows to pay for its partial result. On an H100, the vector kernel is as fast on 4096 rows of F16.
static constexpr int FATTN_SPLIT_MIN_ROWS         = 4096;
static constexpr int FATTN_SPLIT_MIN_ROWS_F16_VEC = 8192;

// With more query heads to a KV head, an F16 cache gets the MMA kernel, which reads each row once too.
static constexpr int FATTN_SPLIT_MAX_F16_GROUP = 4;

// Converting q8_0 to F16, as the MMA kernel needs, moves as many bytes as 4.8 reads of it.
static constexpr int FATTN_SPLIT_MAX_Q8_0_READS = 4;

// A masked row is never read. With kv_rows, each slice has a list that gives the row of each column of the mask.
template <typename Engine>
__launch_bounds__(ATTN_THREADS, ATTN_SM_BLOCKS)
static __global__ void fattn_split(const attn_attend_args args, const attn_rows kv_rows, const int n_columns) {
    const attn_share share = args.grid.share();
    const int32_t *  rows  = (const int32_t *) kv_rows.row(share.unit.i3, 0, 0);

    ggml_cuda_pdl_sync();
    ggml_cuda_pdl_lc();

    Engine::attend(args, share, share.split, n_columns, [&](const int column) {
        const int   row  = kv_rows.data ? rows[column] : column;
        const float bias = args.bias_of(share.unit, column);
        return attn_term{bias == -INFINITY ? -1 : row, bias};
    });
}

// No ALiBi, soft-capping, hint of sparsity or sinks.
static bool fattn_split_is_plain(const ggml_tensor * dst) {
    return ggml_get_op_params_f32(dst, 1) == 0.0f && ggml_get_op_params_f32(dst, 2) == 0.0f && ggml_get_op_params_i32(dst, 4) == 0 &&
           !dst->src[4] && std::all_of(dst->src + 6, dst->src + GGML_MAX_SRC, [](const ggml_tensor * t) { return !t; });
}

static int64_t fattn_split_columns(const ggml_tensor * dst) {
    return dst->src[5] ? dst->src[5]->ne[0] : dst->src[1]->ne[1];
}

static bool fattn_split_takes(const ggml_backend_cuda_context & ctx, const ggml_tensor * dst) {
    const ggml_tensor * q    = dst->src[0];
    const ggml_tensor * k    = dst->src[1];
    const ggml_tensor * v    = dst->src[2];
    const ggml_tensor * mask = dst->src[3];

    const auto fits_slices = [&](const ggml_tensor * t) { return t->ne[3] == 1 || t->ne[3] == q->ne[3]; };

    if (!fattn_split_is_plain(dst) || q->type != GGML_TYPE_F32 || !attn_mma_takes(ctx, attn_rows::of(k), attn_rows::of(v)) ||
            v->ne[2] != k->ne[2] || !fits_slices(k) || !fits_slices(v) || (mask && (mask->ne[2] != 1 || !fits_slices(mask)))) {
        return false;
    }

    const int64_t n_group = q->ne[2]/k->ne[2];
    const int64_t n_reads = q->ne[1]*attn_ceil_div(n_group, ATTN_MMA_HEADS);
    const bool    pays    = k->type == GGML_TYPE_Q8_0 ?
        n_reads <= FATTN_SPLIT_MAX_Q8_0_READS : n_reads == 1 && n_group > 1 && n_group <= FATTN_SPLIT_MAX_F16_GROUP;

    const int min_rows = k->type == GGML_TYPE_F16 && !dst->src[5] ? FATTN_SPLIT_MIN_ROWS_F16_VEC : FATTN_SPLIT_MIN_ROWS;

    return pays && fattn_split_columns(dst) >= min_rows && fattn_split_columns(dst) <= INT_MAX/2;
}

bool ggml_cuda_fattn_split(ggml_backend_cuda_context & ctx, ggml_tensor * dst) {
    static const bool legacy = ggml_cuda_legacy("GGML_CUDA_FATTN_SPLIT_LEGACY");
    if (legacy || !fattn_split_takes(ctx, dst)) {
        return false;
    }

    const int        n_columns = fattn_split_columns(dst);
    const attn_units units     = attn_units::of(dst->src[0], dst->src[1]);

    attn_attend_args args = {};
    args.grid       = attn_grid::of(ctx, units, ATTN_MMA_HEADS, n_columns);
    args.q          = attn_rows::of(dst->src[0]);
    args.k          = attn_rows::of(dst->src[1]);
    args.v          = attn_rows::of(dst->src[2]);
    args.mask       = attn_rows::of(dst->src[3]);
    args.scale      = ggml_get_op_params_f32(dst, 0);
    args.n_partials = args.grid.n_splits;

    ggml_cuda_pool_alloc<float> partials(ctx.pool(), units.count*args.partials_size());
    args.partials = partials.get();

    attn_with_mma_engine(args.k, [&](auto engine) {
        engine.launch(fattn_split<decltype(engine)>, args.grid.blocks(), ctx.stream(), args, attn_rows::of(dst->src[5]), n_columns);
    });
    attn_merge_cuda(args, (float *) dst->data, ctx.stream());
    return true;
}
