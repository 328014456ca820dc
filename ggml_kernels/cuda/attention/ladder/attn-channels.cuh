#pragma once

// The queries by which rows are ranked: each keeps its d' channels of largest magnitude.

#include "ggml-cuda/attention/attn-operands.cuh"
#include "ggml-cuda/rows/top-k-block.cuh"

// One block for each row of q. dst is contiguous.
__launch_bounds__(ATTN_MAX_HEAD/4)
static __global__ void attn_channels(const attn_rows q, float * dst, const int ne1, const int ne2, const int n_channels) {
    __shared__ top_k_shared shared;

    const char * row = q.row(blockIdx.x % ne1, blockIdx.x/ne1 % ne2, blockIdx.x/ne1/ne2);

    dst += (int64_t) blockIdx.x*q.n;
    shared.init();

    ggml_cuda_pdl_sync();
    ggml_cuda_pdl_lc();

    top_k_select<1, /*resident =*/ true, uint4>(shared, q.n, n_channels,
        [&](uint4 (&keys)[1], const top_k_tile<1> & tile) {
            // As integers, since fast math takes denormals for zero. A NaN counts as infinite.
            const auto key = [&](const int c) { return c < q.n ? min(__float_as_int(q.value(row, c)) & 0x7fffffff, 0x7f800000) : 0; };

            keys[0] = make_uint4(key(tile(0)), key(tile(0) + 1), key(tile(0) + 2), key(tile(0) + 3));
            if ((int) tile(0) < q.n) {
                *(float4 *) (dst + tile(0)) = {};
            }
        },
        [&](int, uint32_t, const uint32_t c) { dst[c] = q.value(row, c); });
}

// A copy of q in F32, with zeros in its other channels. It lasts as long as `buffer`.
static attn_rows attn_channels_cuda(ggml_backend_cuda_context & ctx, const ggml_tensor * q, const int n_channels, ggml_cuda_pool_alloc<float> & buffer) {
    buffer.alloc(ctx.pool(), ggml_nelements(q));

    ggml_cuda_launch(attn_channels, {dim3(ggml_nrows(q)), dim3(ATTN_MAX_HEAD/4), 0, ctx.stream()},
        attn_rows::of(q), buffer.get(), (int) q->ne[1], (int) q->ne[2], n_channels);

    return attn_rows::contiguous(buffer.get(), GGML_TYPE_F32, q->ne[0], q->ne[1], q->ne[2], q->ne[3]);
}
