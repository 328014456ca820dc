#pragma once

// PTX's wgmma, with the layouts that the real header describes. Each warp does its own rows, at once.

#include "ggml-cuda/device/bf16.cuh"
#include "ggml-cuda/device/sm90.cuh"

struct ggml_cuda_wgmma_matrix {
    const char * data;

    explicit ggml_cuda_wgmma_matrix(const char * data) : data(data) { GGML_ASSERT((uintptr_t) data % 1024 == 0); }

    uint64_t at(const int offset) const { return (uintptr_t) data + offset; }
};

__attribute__((noinline)) inline uint32_t ggml_cuda_fma_bf16(const uint32_t a, const uint32_t b, const uint32_t c) {
    const auto half = [&](const int shift) {
        const auto of = [&](const uint32_t word) { return (double) __int_as_float(word >> shift << 16); };
        return (float) (of(a)*of(b) + of(c));
    };
    return ggml_cuda_pack_bf16(half(0), half(16));
}

inline void ggml_cuda_wgmma_fence() {}
inline void ggml_cuda_wgmma_commit() {}

template <int pending>
void ggml_cuda_wgmma_wait() {}

template <int n>
void ggml_cuda_wgmma_settle(float (&)[n]) {}

// This is most of a test's time, so it is optimized, unchecked, and done by one lane for all.
__attribute__((noinline, optimize("O3"), no_sanitize("alignment", "bounds", "shift")))
inline void emulated_wgmma_bf16(float * const (&d)[WARP_SIZE], const uint32_t * const (&a)[WARP_SIZE], const uint64_t b, const int columns) {
    using column_t = float __attribute__((vector_size(16*sizeof(float))));

    column_t rows[16]; // for each k
    for (int i = 0; i < 8*WARP_SIZE; ++i) {
        const int lane = i/8, word = i/2 % 4;
        rows[word/2*8 + lane % 4*2 + i % 2][lane/4 + word % 2*8] = __builtin_bit_cast(float, a[lane][word] >> 16*(i % 2) << 16);
    }
    for (int column = 0; column < columns; ++column) {
        column_t sums = {};
        for (int k = 0; k < 16; ++k) {
            const uint64_t address = b + 128*column + 2*k;
            sums += rows[k]*__builtin_bit_cast(float, (uint32_t) *(const uint16_t *) (address ^ (address >> 3 & 0x70)) << 16);
        }
        for (int row = 0; row < 16; ++row) {
            d[row % 8*4 + column % 8/2][column/8*4 + row/8*2 + column % 2] += sums[row];
        }
    }
}

template <int n>
void ggml_cuda_wgmma_bf16(float (&d)[n], const uint32_t (&a)[4], const uint64_t b) {
    static float *          sums[WARP_SIZE];
    static const uint32_t * weights[WARP_SIZE];

    sums[emulated_lane()]    = d;
    weights[emulated_lane()] = a;
    if (emulated_lane() == WARP_SIZE - 1) {
        emulated_wgmma_bf16(sums, weights, b, 2*n);
    }
    ggml_cuda_syncwarp();
}
