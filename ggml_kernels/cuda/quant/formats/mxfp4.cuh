#pragma once

#include "ggml-cuda/quant/codebook.cuh"

// An exponent, then 32 E2M1 nibbles. The table has twice their values.
struct quant_mxfp4 : quant_small_blocks<GGML_TYPE_MXFP4, block_mxfp4, QK_MXFP4> {
    using codebook = quant_codebook<0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12>;

    static constexpr int zero = codebook::zero;

    static constexpr __host__ __device__ int order(const int w, const int b) { return codebook::order(w, b); }

    __device__ __forceinline__ uint32_t codes(const int j, const int w) const { return codebook::codes(bytes.word(at(j) + 1 + 4*(w/2)), w); }
    __device__ __forceinline__ float    scale(const int g)              const { return 0.5f*__int_as_float(bytes.byte(at(g)) << 23); }
};
