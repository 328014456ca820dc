#pragma once

#include "ggml-cuda/quant/codebook.cuh"

// d, then 32 nibbles that index a table.
struct quant_iq4_nl : quant_small_blocks<GGML_TYPE_IQ4_NL, block_iq4_nl, QK4_NL> {
    using codebook = quant_codebook<-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113>;

    static constexpr int zero = codebook::zero;

    static constexpr __host__ __device__ int order(const int w, const int b) { return codebook::order(w, b); }

    __device__ __forceinline__ uint32_t codes(const int j, const int w) const { return codebook::codes(bytes.word(at(j) + 2 + 4*(w/2)), w); }
    __device__ __forceinline__ float    scale(const int g)              const { return bytes.f16(at(g)); }
};
