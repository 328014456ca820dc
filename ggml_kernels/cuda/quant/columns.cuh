#pragma once

// Activations as the products read them: with 8 bits, in blocks of 32 that share a step, or in BF16.

#include "ggml-cuda/common.cuh"
#include "ggml-cuda/device/bf16.cuh"

#include <cfloat>

enum ggml_cuda_columns_layout {
    GGML_CUDA_Q8_BLOCKS, // block_q8_1, for mul_mat_vec_q
    GGML_CUDA_Q8_PLANAR, // a column is its padded codes, then a ggml_cuda_q8_scale for each block
    GGML_CUDA_BF16,      // [position/64][column][64 values], as wgmma wants them in shared memory
};

// wgmma takes two neighboring values from each of four lanes, and the lanes have a quarter of 512 weights each.
// So position 8*q + 2*t + e of 512 holds value 128*t + 2*q + e.
static __device__ __forceinline__ int ggml_cuda_bf16_position(const uint32_t i) { return (i & ~511u) | (i & 126) << 2 | (i >> 6 & 6) | (i & 1); }
static __device__ __forceinline__ int ggml_cuda_bf16_value(const uint32_t p)    { return (p & ~511u) | (p >> 2 & 126) | (p & 6) << 6 | (p & 1); }

static constexpr int GGML_CUDA_BF16_RUN     = 64; // positions, which are 128 bytes
static constexpr int GGML_CUDA_BF16_COLUMNS = 8;  // the period of the swizzle

static_assert(MATRIX_ROW_PADDING == 512, "columns are padded to whole sets of positions");

// Unlike those of block_q8_1, these cannot overflow.
struct alignas(8) ggml_cuda_q8_scale {
    float   step;
    int16_t sums[2]; // of the codes of each half of the block
};

struct ggml_cuda_columns {
    char *                   data   = nullptr;
    ggml_cuda_columns_layout layout = GGML_CUDA_Q8_BLOCKS;
    int                      padded = 0; // values a column
    int                      stride = 0; // bytes a column, or in BF16 a run of all columns

    ggml_cuda_columns() = default;

    ggml_cuda_columns(const ggml_cuda_columns_layout layout, const int64_t ne0, const int64_t ncols) :
        layout(layout), padded(GGML_PAD(ne0, MATRIX_ROW_PADDING)),
        stride(layout == GGML_CUDA_BF16 ? GGML_PAD(ncols, GGML_CUDA_BF16_COLUMNS)*2*GGML_CUDA_BF16_RUN :
               padded/QK8_1 * (layout == GGML_CUDA_Q8_BLOCKS ? sizeof(block_q8_1) : QK8_1 + sizeof(ggml_cuda_q8_scale))) {}

    size_t nbytes(const int64_t ncols) const {
        return (size_t) stride*(layout == GGML_CUDA_BF16 ? padded/GGML_CUDA_BF16_RUN : ncols);
    }

    // The pieces of 16 bytes in a run are swizzled by the column.
    __device__ __forceinline__ char * bf16_at(const uint32_t col, const uint32_t position) const {
        return data + (int64_t) (position/GGML_CUDA_BF16_RUN)*stride + (2*GGML_CUDA_BF16_RUN*col + (2*(position % GGML_CUDA_BF16_RUN) ^ 16*(col % 8)));
    }
};

static constexpr int GGML_CUDA_COLUMNS_MAX_THREADS = 256;

// Each thread of a block gives values i to i + 3, where i goes up with threadIdx.x from a multiple of 512, and gets positions i to i + 3.
static __device__ __forceinline__ uint2 ggml_cuda_bf16_exchange(const float4 v) {
    alignas(8) __shared__ uint32_t pairs[2*GGML_CUDA_COLUMNS_MAX_THREADS];

    pairs[ggml_cuda_bf16_position(4*threadIdx.x)/2]     = ggml_cuda_pack_bf16(v.x, v.y);
    pairs[ggml_cuda_bf16_position(4*threadIdx.x + 2)/2] = ggml_cuda_pack_bf16(v.z, v.w);
    __syncthreads();
    return ((const uint2 *) pairs)[threadIdx.x];
}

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

// Stores values i to i + 3 of a column, with i as above. All the threads of a block must call this, once. Values past the padding are dropped.
static __device__ __forceinline__ void ggml_cuda_columns_store(const float4 v, const ggml_cuda_columns & y, const int col, const uint32_t i) {
    if (y.layout == GGML_CUDA_BF16) {
        const uint2 four = ggml_cuda_bf16_exchange(v);
        if (i < (uint32_t) y.padded) {
            *(uint2 *) y.bf16_at(col, i) = four;
        }
        return;
    }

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
