#pragma once

// The summaries of blocks of rows. A thread takes one vector of the keys or of the values, in one block and head.

#include "attn-op.cuh"

struct attn_summarize_args {
    attn_rows  k, v;
    attn_lists blocks;
    int        block;
    int        n_head_kv;
    int        n_heads;  // of all slices
    int        n_blocks;
    int        n_threads;
    int        size;     // of a summary
    ggml_type  type;     // of the summaries
    void *     dst;
};

template <ggml_type type>
__launch_bounds__(ATTN_THREADS)
static __global__ void attn_summarize(const attn_summarize_args args) {
    const int key_vecs = args.k.n/ATTN_VEC;
    const int n_vecs   = key_vecs + args.v.n/ATTN_VEC;

    ggml_cuda_pdl_sync();
    ggml_cuda_pdl_lc();

    // A decode step lists one block or none, so the threads loop until the padding rather than cover the list.
    for (int64_t i = blockIdx.x*ATTN_THREADS + threadIdx.x; ; i += args.n_threads) {
        const int b = args.blocks.get({}, i/n_vecs/args.n_heads);
        if (b < 0) {
            return;
        }
        const int  head   = i/n_vecs % args.n_heads;
        const bool is_key = i % n_vecs < key_vecs;
        const int  vec    = i % n_vecs - (is_key ? 0 : key_vecs);

        const attn_rows src = is_key ? args.k : args.v;

        const auto load = [&](float (&x)[ATTN_VEC], const int r) {
            attn_vec<type> stored;
            stored.load(src.row(b*args.block + r, head % args.n_head_kv, head/args.n_head_kv), vec);
            stored.unpack(x);
        };
        const int64_t first = ((int64_t) head*args.n_blocks + b)*args.size + vec*ATTN_VEC;

        const auto store = [&](const int c, const float x) {
            if (args.type == GGML_TYPE_F32) {
                ((float *) args.dst)[first + c] = x;
            } else {
                ((half *) args.dst)[first + c] = __float2half(x);
            }
        };

        float x[ATTN_VEC];
        float mean[ATTN_VEC] = {};
#pragma unroll 8
        for (int r = 0; r < args.block; ++r) {
            load(x, r);
#pragma unroll
            for (int c = 0; c < ATTN_VEC; ++c) {
                mean[c] += x[c];
            }
        }
#pragma unroll
        for (int c = 0; c < ATTN_VEC; ++c) {
            mean[c] *= 1.0f/args.block;
            store((is_key ? 0 : 2*args.k.n) + c, mean[c]);
        }
        if (!is_key) {
            continue;
        }

        // A second pass, since some channels have a mean far above their spread.
        float    squares[ATTN_VEC] = {};
        uint32_t below[ATTN_VEC]   = {};
#pragma unroll 8
        for (int r = 0; r < args.block; ++r) {
            load(x, r);
#pragma unroll
            for (int c = 0; c < ATTN_VEC; ++c) {
                squares[c] += (x[c] - mean[c])*(x[c] - mean[c]);
                below[c]   |= x[c] < __half2float(__float2half(mean[c])) ? 1u << r % GGML_ATTN_SKETCH_BLOCK : 0;
            }
        }
#pragma unroll
        for (int c = 0; c < ATTN_VEC; ++c) {
            store(args.k.n + c, sqrtf(squares[c]/args.block));
            if (args.type == GGML_TYPE_I16) {
                ((uint16_t *) args.dst)[first + 2*args.k.n + c] = below[c];
            }
        }
    }
}

static bool attn_summarize_supported(const ggml_tensor * dst) {
    const ggml_tensor * k = dst->src[0];
    const ggml_tensor * v = dst->src[1];

    return attn_has_vecs(k) && (!v || (v->type == k->type && attn_has_vecs(v)));
}

static void attn_summarize_cuda(ggml_backend_cuda_context & ctx, ggml_tensor * dst) {
    const ggml_tensor * k    = dst->src[0];
    const ggml_tensor * list = dst->src[2];

    attn_summarize_args args = {};
    args.k         = attn_rows::of(k);
    args.v         = attn_rows::of(dst->src[1]);
    args.blocks    = {list ? (const int32_t *) list->data : nullptr, (int) (list ? list->ne[0] : dst->ne[1]), false};
    args.block     = k->ne[1]/dst->ne[1];
    args.n_head_kv = dst->ne[2];
    args.n_heads   = dst->ne[2]*dst->ne[3];
    args.n_blocks  = dst->ne[1];
    args.size      = dst->ne[0];
    args.type      = dst->type;
    args.dst       = dst->data;

    const int64_t n_vecs = (int64_t) args.blocks.size*args.n_heads*(args.k.n + args.v.n)/ATTN_VEC;
    const int     grid   = std::clamp(attn_ceil_div(n_vecs, ATTN_THREADS), 1, attn_wave(ctx));

    args.n_threads = grid*ATTN_THREADS;

    attn_with_type(k->type, [&](auto type) {
        ggml_cuda_launch(attn_summarize<decltype(type)::value>, {dim3(grid), dim3(ATTN_THREADS), 0, ctx.stream()}, args);
    });
}
