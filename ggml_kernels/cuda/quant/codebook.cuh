#pragma once

// Nibbles that index a table of 16 values, of which eight are not negative and eight are not positive.

#include "ggml-cuda/device/permute.cuh"
#include "slice.cuh"

template <int... values>
struct quant_codebook {
    static_assert(sizeof...(values) == 16 && ((-128 < values && values < 128) && ...), "one signed byte for each nibble");

    static constexpr int zero = 128;

    // The nibbles stay in the order in which they are stored: weight i, then weight i + 16.
    static constexpr __host__ __device__ int order(const int w, const int b) { return 2*w + b/2 + 16*(b % 2); }

    // Word w of a sub-block, given word w/2 of its nibbles.
    // A magnitude has no top bit, so each half of the table gives zero for the nibbles of the other, and no byte of the sum carries.
    static __device__ __forceinline__ uint32_t codes(const uint32_t nibbles, const int w) {
        const uint32_t first  = ggml_cuda_permute(magnitudes(0), magnitudes(1), nibbles >> 16*(w % 2));
        const uint32_t second = ggml_cuda_permute(magnitudes(2), magnitudes(3), (nibbles ^ 0x88888888) >> 16*(w % 2));
        return value(7) > 0 ? 0x80808080 + first - second : 0x80808080 - first + second;
    }

private:
    static constexpr __device__ int value(const int i) {
        constexpr int table[] = {values...};
        return table[i];
    }

    static constexpr __device__ uint32_t magnitudes(const int word) {
        uint32_t bytes = 0;
        for (int i = 0; i < 4; ++i) {
            bytes |= (value(4*word + i) < 0 ? -value(4*word + i) : value(4*word + i)) << 8*i;
        }
        return bytes;
    }
};
