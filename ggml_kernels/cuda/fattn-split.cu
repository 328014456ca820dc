#include "fattn-split.cuh"

#include "attn-attend.cuh"
#include "ggml-impl.h"
#include "toggle.cuh"

// Not measured yet: a shorter cache leaves a block too few rows to pay for its partial result.
static constexpr int FATTN_SPLIT_MIN_ROWS = 4096;

// Converting q8_0 to F16, as the MMA kernel needs, moves as many bytes as 4.8 reads of it.
static constexpr int FATTN_SPLIT_MAX_Q8_0_READS = 4;

// A masked row is never read, so a sequence in a unified cache pays for its own rows alone.
template <ggml_type type, int heads>
__launch_bounds__(ATTN_THREADS)
static __global__ void fattn_split(const attn_attend_args args, const int n_rows) {
    const attn_team<heads> team(args.grid);

    const half * mask = (const half *) args.mask.row(team.unit.i1, 0, team.unit.i3);

    ggml_cuda_pdl_sync();
    ggml_cuda_pdl_lc();

    attn_attend_split<type>(args, team, n_rows, [&](const int row) { return mask && __half2float(mask[row]) == -INFINITY ? -1 : row; });
}

// No ALiBi, soft-capping, hint of sparsity, sinks or list of rows.
static bool fattn_split_is_plain(const ggml_tensor * dst) {
    return ggml_get_op_params_f32(dst, 1) == 0.0f && ggml_get_op_params_f32(dst, 2) == 0.0f && ggml_get_op_params_i32(dst, 4) == 0 &&
           std::all_of(dst->src + 4, dst->src + GGML_MAX_SRC, [](const ggml_tensor * t) { return !t; });
}

static bool fattn_split_takes(const ggml_tensor * dst) {
    const ggml_tensor * q    = dst->src[0];
    const ggml_tensor * k    = dst->src[1];
    const ggml_tensor * v    = dst->src[2];
    const ggml_tensor * mask = dst->src[3];

    const auto is_cache = [&](const ggml_tensor * t) {
        return t->type == k->type && attn_has_pieces(t) && t->ne[0] <= ATTN_MAX_HEAD && t->ne[2] == k->ne[2] && t->ne[3] == q->ne[3];
    };
    if (!fattn_split_is_plain(dst) || q->type != GGML_TYPE_F32 || !is_cache(k) || !is_cache(v) ||
            (mask && (mask->ne[2] != 1 || (mask->ne[3] != 1 && mask->ne[3] != q->ne[3])))) {
        return false;
    }

    // The other kernels read an F16 row once too, unless the vector kernel gets several heads of it.
    const int64_t n_group = q->ne[2]/k->ne[2];
    const int64_t n_reads = q->ne[1]*attn_ceil_div(n_group, ATTN_MAX_HEADS);
    const bool    pays    = k->type == GGML_TYPE_Q8_0 ? n_reads <= FATTN_SPLIT_MAX_Q8_0_READS : k->type == GGML_TYPE_F16 && n_reads == 1 && n_group > 1;

    return pays && k->ne[1] >= FATTN_SPLIT_MIN_ROWS && k->ne[1] <= INT_MAX/2;
}

bool ggml_cuda_fattn_split(ggml_backend_cuda_context & ctx, ggml_tensor * dst) {
    static const bool legacy = ggml_cuda_legacy("GGML_CUDA_FATTN_SPLIT_LEGACY");
    if (legacy || !fattn_split_takes(dst)) {
        return false;
    }

    const ggml_tensor * q = dst->src[0];
    const ggml_tensor * k = dst->src[1];
    const ggml_tensor * v = dst->src[2];

    const int        n_rows = k->ne[1];
    const attn_units units  = attn_units::of(q, k);

    attn_attend_args args = {};
    args.grid       = attn_grid::of(ctx, units, std::max(k->ne[0], v->ne[0]), n_rows);
    args.q          = attn_rows::of(q);
    args.k          = attn_rows::of(k);
    args.v          = attn_rows::of(v);
    args.mask       = attn_rows::of(dst->src[3]);
    args.scale      = ggml_get_op_params_f32(dst, 0);
    args.n_partials = args.grid.n_splits;

    ggml_cuda_pool_alloc<float> partials(ctx.pool(), units.count*attn_partials_size(args));
    args.partials = partials.get();

    args.grid.launch(k->type, ctx.stream(), [&](auto type, auto heads, const ggml_cuda_kernel_launch_params & params) {
        ggml_cuda_kernel_launch(fattn_split<decltype(type)::value, decltype(heads)::value>, params, args, n_rows);
    });
    attn_merge_cuda(args, (float *) dst->data, ctx.stream());
    return true;
}
