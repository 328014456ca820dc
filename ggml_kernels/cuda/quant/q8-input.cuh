#pragma once

// Activations quantized to 8 bits for the mat-vec kernels, in blocks of 32 that share a step.

#include "ggml-cuda/common.cuh"

#include <cfloat>

enum ggml_cuda_q8_layout {
    GGML_CUDA_Q8_BLOCKS, // block_q8_1, for mul_mat_vec_q
    GGML_CUDA_Q8_PLANAR, // a column is its padded codes, then a ggml_cuda_q8_scale for each block
};

// Unlike those of block_q8_1, these cannot overflow.
struct alignas(8) ggml_cuda_q8_scale {
    float   step;
    int16_t sums[2]; // of the codes of each half of the block
};

struct ggml_cuda_q8_columns {
    char *              data   = nullptr;
    ggml_cuda_q8_layout layout = GGML_CUDA_Q8_BLOCKS;
    int                 padded = 0; // values a column
    int                 stride = 0; // bytes a column

    ggml_cuda_q8_columns() = default;

    ggml_cuda_q8_columns(const ggml_cuda_q8_layout layout, const int64_t ne0) :
        layout(layout), padded(GGML_PAD(ne0, MATRIX_ROW_PADDING)),
        stride(padded/QK8_1 * (layout == GGML_CUDA_Q8_BLOCKS ? sizeof(block_q8_1) : QK8_1 + sizeof(ggml_cuda_q8_scale))) {}
};

static __device__ __forceinline__ float ggml_cuda_q8_amax(const float4 v) {
    return fmaxf(fmaxf(fabsf(v.x), fabsf(v.y)), fmaxf(fabsf(v.z), fabsf(v.w)));
}

// The codes of four values. A step that has no finite reciprocal gives zeros.
static __device__ __forceinline__ uint32_t ggml_cuda_q8_codes(const float4 v, const float step) {
    const float inverse = step < FLT_MIN ? 0.0f : 1.0f/step;

    // Adding 1.5*2^23 rounds to an integer, and leaves it in the lowest byte.
    const auto code = [&](const float x) { return __float_as_int(fmaf(x, inverse, 12582912.0f)); };
    return __byte_perm(__byte_perm(code(v.x), code(v.y), 0x40), __byte_perm(code(v.z), code(v.w), 0x40), 0x5410);
}

static __device__ __forceinline__ int ggml_cuda_q8_sum(const uint32_t codes) {
    return ggml_cuda_dp4a(codes, 0x01010101, 0);
}

// Quantizes values i to i + 3 of a column, with the seven neighboring lanes that hold the rest of their block.
// All the lanes of a warp must call this. Values past the padding are dropped.
static __device__ __forceinline__ void ggml_cuda_q8_store(const float4 v, const ggml_cuda_q8_columns & y, const int col, const uint32_t i) {
    const float    step  = warp_reduce_max<QK8_1/4>(ggml_cuda_q8_amax(v)) / 127.0f;
    const uint32_t codes = ggml_cuda_q8_codes(v, step);

    int sum = ggml_cuda_q8_sum(codes);
    sum += ggml_cuda_shfl_xor(sum, 1, WARP_SIZE);
    sum += ggml_cuda_shfl_xor(sum, 2, WARP_SIZE);
    const int other = ggml_cuda_shfl_xor(sum, 4, WARP_SIZE);

    if (i >= (uint32_t) y.padded) {
        return;
    }
    char * column = y.data + (int64_t) col*y.stride;

    if (y.layout == GGML_CUDA_Q8_BLOCKS) {
        block_q8_1 * block = (block_q8_1 *) column + i/QK8_1;
        *(uint32_t *) (block->qs + i%QK8_1) = codes;
        if (i % QK8_1 == 0) {
            block->ds = make_half2(step, step*(sum + other));
        }
        return;
    }

    *(uint32_t *) (column + i) = codes;
    if (i % QK8_1 == 0) {
        ((ggml_cuda_q8_scale *) (column + y.padded))[i/QK8_1] = {step, {(int16_t) sum, (int16_t) other}};
    }
}
