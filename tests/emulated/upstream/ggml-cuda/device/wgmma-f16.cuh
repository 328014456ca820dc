#pragma once

// PTX's wgmma in F16. Each warp does its own rows, at once.

#include "ggml-cuda/device/wgmma.cuh"

extern "C" float ggml_table_f32_f16[1 << 16];

// An operand is an address of 48 bits.
constexpr uint64_t ggml_cuda_wgmma_offset (const int nbytes) { return nbytes; }
constexpr uint64_t ggml_cuda_wgmma_leading(const int nbytes) { return (uint64_t) nbytes << 48; }

inline uint64_t emulated_swizzle(const uint64_t address) { return address ^ (address >> 3 & 0x70); }

// This is most of a test's time, so it is optimized, unchecked, and done by one lane for all.
__attribute__((noinline, optimize("O3"), no_sanitize("alignment", "bounds", "shift")))
inline void emulated_wgmma_f16(float * const (&d)[WARP_SIZE], const uint32_t * const (&a)[WARP_SIZE], const uint64_t b, const int columns, const bool transposed) {
    using column_t = float __attribute__((vector_size(16*sizeof(float))));

    const uint64_t start = b << 16 >> 16, leading = b >> 48;

    column_t rows[16]; // for each k
    for (int i = 0; i < 8*WARP_SIZE; ++i) {
        const int lane = i/8, word = i/2 % 4;
        rows[word/2*8 + lane % 4*2 + i % 2][lane/4 + word % 2*8] = ggml_table_f32_f16[a[lane][word] >> 16*(i % 2) & 0xffff];
    }
    for (int column = 0; column < columns; ++column) {
        column_t sums = {};
        for (int k = 0; k < 16; ++k) {
            const uint64_t address = start + (transposed ? column/64*leading + 128*k + column % 64*2 : 128*column + 2*k);
            sums += rows[k]*ggml_table_f32_f16[*(const uint16_t *) (address ^ (address >> 3 & 0x70))];
        }
        for (int row = 0; row < 16; ++row) {
            d[row % 8*4 + column % 8/2][column/8*4 + row/8*2 + column % 2] += sums[row];
        }
    }
}

template <bool adds, bool transposed, int n>
void ggml_cuda_wgmma_f16(float (&d)[n], const uint32_t (&a)[4], const uint64_t b) {
    static float *          sums[WARP_SIZE];
    static const uint32_t * values[WARP_SIZE];

    std::fill_n(d, adds ? 0 : n, 0.0f);
    sums[emulated_lane()]   = d;
    values[emulated_lane()] = a;
    if (emulated_lane() == WARP_SIZE - 1) {
        emulated_wgmma_f16(sums, values, b, 2*n, transposed);
    }
    ggml_cuda_syncwarp();
}

template <bool adds>
void ggml_cuda_wgmma_f16(float (&d)[32], const uint64_t a, const uint64_t b) {
    const int row = emulated_thread()/WARP_SIZE % 4*16 + emulated_lane()/4;

    uint32_t words[4];
    for (int i = 0; i < 4; ++i) {
        words[i] = *(const uint32_t *) emulated_swizzle(a + 128*(row + i % 2*8) + i/2*16 + emulated_lane() % 4*4);
    }
    ggml_cuda_wgmma_f16<adds, false>(d, words, b);
}
