#pragma once

// Activations quantized to 8 bits for the mat-vec kernels. Both layouts hold the values of quantize_q8_1.

#include "ggml-cuda/common.cuh"

enum ggml_cuda_q8_layout {
    GGML_CUDA_Q8_BLOCKS, // block_q8_1, for mul_mat_vec_q
    GGML_CUDA_Q8_CRUMBS, // ordered like the 2-bit codes of a Q2_0 word, for matvec_2bit
};

// A column in the crumb layout is its padded values, then one float2 for each 32 of them.
// Within 32 values, byte 8*i + m is value 4*m + i: masking two words of codes with 0x03030303 << 2*i lines the two up.
// The float2 is the scale over GGML_CUDA_Q8_CRUMB_GAIN, and the term that takes the -1 out of the codes.
#define GGML_CUDA_Q8_CRUMB_GAIN 64 // the kernel moves each code to the top of its byte

struct ggml_cuda_q8_columns {
    char *              data   = nullptr;
    ggml_cuda_q8_layout layout = GGML_CUDA_Q8_BLOCKS;
    int                 padded = 0; // values a column
    int                 stride = 0; // bytes a column

    ggml_cuda_q8_columns() = default;

    ggml_cuda_q8_columns(const ggml_cuda_q8_layout layout, const int64_t ne0) :
        layout(layout), padded(GGML_PAD(ne0, MATRIX_ROW_PADDING)),
        stride(padded/QK8_1 * (layout == GGML_CUDA_Q8_BLOCKS ? sizeof(block_q8_1) : QK8_1 + sizeof(float2))) {}
};

// Quantizes values i to i + 3 of a column, with the seven neighboring lanes that hold the rest of their block.
// All the lanes of a warp must call this. Values past the padding are dropped.
static __device__ __forceinline__ void ggml_cuda_q8_store(const float4 v, const ggml_cuda_q8_columns & y, const int col, const uint32_t i) {
    const float amax = warp_reduce_max<QK8_1/4>(fmaxf(fmaxf(fabsf(v.x), fabsf(v.y)), fmaxf(fabsf(v.z), fabsf(v.w))));
    const float d    = amax / 127.0f;

    const auto  quantize = [&](const float x) { return amax == 0.0f ? 0.0f : roundf(x / d); };
    const float4 q       = make_float4(quantize(v.x), quantize(v.y), quantize(v.z), quantize(v.w));
    const float  sum     = warp_reduce_sum<QK8_1/4>((q.x + q.y) + (q.z + q.w));

    if (i >= (uint32_t) y.padded) {
        return;
    }
    int8_t * column = (int8_t *) y.data + (int64_t) col*y.stride;

    if (y.layout == GGML_CUDA_Q8_BLOCKS) {
        block_q8_1 * block = (block_q8_1 *) column + i/QK8_1;
        *(char4 *) (block->qs + i%QK8_1) = make_char4((int) q.x, (int) q.y, (int) q.z, (int) q.w);
        if (i % QK8_1 == 0) {
            block->ds = make_half2(d, d*sum);
        }
        return;
    }

    int8_t * qs = column + i/QK8_1*QK8_1 + i%QK8_1/4;
    qs[0]  = (int) q.x;
    qs[8]  = (int) q.y;
    qs[16] = (int) q.z;
    qs[24] = (int) q.w;
    if (i % QK8_1 == 0) {
        const float dh = __half2float(__float2half(d));
        ((float2 *) (column + y.padded))[i/QK8_1] = make_float2(dh * (1.0f/GGML_CUDA_Q8_CRUMB_GAIN), -dh*sum);
    }
}
