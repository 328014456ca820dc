#include "fattn-split.cuh"

#include "fattn-split-long.cuh"
#include "fattn-split-short.cuh"
#include "ggml-impl.h"
#include "ggml-cuda/device/toggle.cuh"
#include "ggml-cuda/plan/declined.cuh"

static int64_t fattn_split_columns(const ggml_tensor * dst) {
    return dst->src[5] ? dst->src[5]->ne[0] : dst->src[1]->ne[1];
}

// No ALiBi, hint of sparsity or operand that is unknown here.
static bool fattn_split_is_plain(const ggml_tensor * dst) {
    return ggml_get_op_params_f32(dst, 1) == 0.0f && ggml_get_op_params_i32(dst, 4) == 0 &&
           std::all_of(dst->src + 6, dst->src + GGML_MAX_SRC, [](const ggml_tensor * t) { return !t; });
}

static bool fattn_split_covers(const int cc, const ggml_tensor * dst) {
    const ggml_tensor * q    = dst->src[0];
    const ggml_tensor * k    = dst->src[1];
    const ggml_tensor * v    = dst->src[2];
    const ggml_tensor * mask = dst->src[3];

    const auto fits_slices = [&](const ggml_tensor * t) { return t->ne[3] == 1 || t->ne[3] == q->ne[3]; };
    const auto is_f32x4    = [](const ggml_tensor * t) {
        return t->type == GGML_TYPE_F32 && ((uintptr_t) t->data | t->nb[1] | t->nb[2] | t->nb[3]) % sizeof(float4) == 0;
    };

    return fattn_split_is_plain(dst) && is_f32x4(q) && is_f32x4(dst) && ggml_is_contiguous(dst) &&
           attn_mma_takes(cc, attn_rows::of(k), attn_rows::of(v)) && v->ne[2] == k->ne[2] && fits_slices(k) && fits_slices(v) &&
           (!mask || (mask->ne[2] == 1 && fits_slices(mask))) &&
           std::min(fattn_split_columns(dst), k->ne[1]) > 0 && std::max(fattn_split_columns(dst), k->ne[1]) <= INT_MAX/2;
}

static bool fattn_split_pays(const ggml_tensor * dst) {
    const ggml_tensor * q = dst->src[0];
    const ggml_tensor * k = dst->src[1];

    const int64_t n_columns = fattn_split_columns(dst);
    const int64_t n_reads   = q->ne[1]*attn_ceil_div(q->ne[2]/k->ne[2], ATTN_MMA_HEADS); // of each row
    const bool    few_reads = q->ne[1] == 1 || (k->type == GGML_TYPE_Q8_0 && n_reads <= FATTN_MAX_Q8_0_READS);

    if (q->ne[1]*q->ne[3] > FATTN_MAX_BATCH) {
        return few_reads && n_columns >= FATTN_WIDE_BATCH_MIN_ROWS;
    }
    return few_reads || n_reads*n_columns*k->ne[2]*q->ne[3]*2*ggml_row_size(k->type, k->ne[0]) <= FATTN_MAX_REREAD_BYTES;
}

static fattn_args fattn_args_of(const ggml_tensor * dst) {
    fattn_args args = {};

    args.kv_rows   = attn_rows::of(dst->src[5]);
    args.sinks     = dst->src[4] ? (const float *) dst->src[4]->data : nullptr;
    args.dst       = (float *) dst->data;
    args.n_columns = fattn_split_columns(dst);
    args.n_rows    = dst->src[1]->ne[1];
    args.softcap   = ggml_get_op_params_f32(dst, 2);

    args.attend.grid.groups = attn_groups::of(dst->src[0], dst->src[1]);
    args.attend.q           = attn_rows::of(dst->src[0]);
    args.attend.k           = attn_rows::of(dst->src[1]);
    args.attend.v           = attn_rows::of(dst->src[2]);
    args.attend.mask        = attn_rows::of(dst->src[3]);
    args.attend.scale       = ggml_get_op_params_f32(dst, 0)/(args.softcap == 0.0f ? 1.0f : args.softcap);
    return args;
}

template <ggml_type type, int d>
static void fattn_split_launch(ggml_backend_cuda_context & ctx, const fattn_args & args) {
    const auto & device = attn_device(ctx);

    if (fattn_short_suits(args, device.nsm)) {
        return fattn_short_launch<type, d>(args, ctx.stream());
    }

    const auto shape = fattn_long_shape<type, d>::of(args, device.nsm, device.smpbo);

    ggml_cuda_pool_alloc<float4> partials(ctx.pool());
    unsigned *                   counters = nullptr;
    if (shape.grid.n_splits > 1) {
        GGML_ASSERT(shape.grid.blocks() <= GGML_CUDA_COUNTERS_PER_SM*device.nsm);
        partials.alloc(shape.nbytes_partials()/sizeof(float4));
        counters = ggml_cuda_counters(ctx);
    }
    shape.launch(args, partials.get(), counters, ctx.stream());
}

static void fattn_split_match(ggml_cuda_plan & plan, const int i) {
    const ggml_tensor * dst = plan.node(i);
    if (!plan.is_free(i) || !fattn_split_covers(plan.device().cc, dst) || !fattn_split_pays(dst)) {
        if (ggml_cuda_logs_declined()) {
            ggml_cuda_decline(dst, fattn_split_covers(plan.device().cc, dst) ? "upstream's kernel is faster for so many queries" :
                "no kernel has this head size, cache type or kind of attention on this card");
        }
        return;
    }

    ggml_cuda_fusion fusion;
    fusion.nodes   = {dst};
    fusion.outputs = {dst};
    fusion.inputs  = {dst->src, dst->src + 6};
    fusion.launch  = [args = fattn_args_of(dst)](ggml_backend_cuda_context & ctx) {
        attn_with_mma_engine(args.attend.k, [&](auto engine) {
            fattn_split_launch<decltype(engine)::row_type, decltype(engine)::head_size>(ctx, args);
        });
    };
    plan.claim(i, std::move(fusion));
}

static bool fattn_split_enabled() {
    static const bool enabled = !ggml_cuda_legacy("GGML_CUDA_FATTN_SPLIT_LEGACY");
    return enabled;
}

ggml_cuda_pass ggml_cuda_fattn_split_pass() {
    return {GGML_CUDA_PASS_LAYER, GGML_OP_FLASH_ATTN_EXT, fattn_split_enabled, fattn_split_match, nullptr};
}
