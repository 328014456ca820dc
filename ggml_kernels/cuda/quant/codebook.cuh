#pragma once

// Nibbles that index a table of 16 signed bytes.

#include "slice.cuh"

template <int... values>
struct quant_codebook {
    static_assert(sizeof...(values) == 16, "one value for each nibble");

    // The nibbles stay in the order in which they are stored: weight i, then weight i + 16.
    static constexpr __host__ __device__ int order(const int w, const int b) { return 2*w + b/2 + 16*(b % 2); }

    // Word w of a sub-block, given word w/2 of its nibbles.
    static __device__ __forceinline__ uint32_t codes(const uint32_t nibbles, const int w) {
        const uint32_t index = (nibbles & 0x77777777) >> 16*(w % 2);
        const uint32_t which = (((nibbles >> 1) & 0x44444444) | 0x32103210) >> 16*(w % 2);
        return __byte_perm(__byte_perm(table(0), table(1), index), __byte_perm(table(2), table(3), index), which);
    }

private:
    static constexpr __device__ uint32_t table(const int i) {
        constexpr int v[] = {values...};
        return (v[4*i] & 255u) | (v[4*i + 1] & 255u) << 8 | (v[4*i + 2] & 255u) << 16 | (v[4*i + 3] & 255u) << 24;
    }
};
