#pragma once

// PTX's wgmma in int8. Each warp does its own rows, at once.

#include "ggml-cuda/device/wgmma-f16.cuh"

template <int n>
void ggml_cuda_wgmma_settle(int (&)[n]) {}

struct ggml_cuda_wgmma_filler {
    static constexpr int value = 32*255*255;

    const uint8_t * matrix;

    ggml_cuda_wgmma_filler(char * shared, const int thread) : matrix((const uint8_t *) shared) {
        if (thread < WARP_SIZE) {
            ((uint32_t *) shared)[thread] = 0xffffffff;
        }
    }

    void fill(int (&d)[64]) const { std::fill_n(d, 64, std::inner_product(matrix, matrix + 128, matrix, 0)/4); }
};

inline uint32_t ggml_cuda_pack_int16(const int low, const int high) {
    const auto saturated = [](const int x) { return (uint32_t) (uint16_t) std::clamp(x, INT16_MIN, INT16_MAX); };
    return saturated(low) | saturated(high) << 16;
}

// This is much of a test's time, so it is optimized, unchecked, and done by one lane for all.
__attribute__((noinline, optimize("O3"), no_sanitize("alignment", "bounds", "shift")))
inline void emulated_wgmma_int8(int * const (&d)[WARP_SIZE], const uint32_t * const (&a)[WARP_SIZE], const uint64_t b, const int columns) {
    int8_t rows[16][32], values[32];
    for (int i = 0; i < 4*WARP_SIZE; ++i) {
        const int lane = i/4, word = i % 4;
        memcpy(&rows[lane/4 + word % 2*8][word/2*16 + lane % 4*4], &a[lane][word], 4);
    }
    for (int column = 0; column < columns; ++column) {
        for (int first : {0, 16}) {
            memcpy(values + first, (const char *) emulated_swizzle(b + 128*column + first), 16);
        }
        for (int row = 0; row < 16; ++row) {
            int sum = 0;
            for (int k = 0; k < 32; ++k) {
                sum += rows[row][k]*values[k];
            }
            d[row % 8*4 + column % 8/2][column/8*4 + row/8*2 + column % 2] += sum;
        }
    }
}

template <int n>
void ggml_cuda_wgmma_int8(int (&d)[n], const uint32_t (&a)[4], const uint64_t b) {
    static int *            sums[WARP_SIZE];
    static const uint32_t * values[WARP_SIZE];

    sums[emulated_lane()]   = d;
    values[emulated_lane()] = a;
    if (emulated_lane() == WARP_SIZE - 1) {
        emulated_wgmma_int8(sums, values, b, 2*n);
    }
    ggml_cuda_syncwarp();
}
