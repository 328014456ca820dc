#pragma once

// PTX's mma.m16n8k32 on bytes, with the register layout that the real header describes.

#include "ggml-cuda/common.cuh"

template <bool a_is_signed>
void ggml_cuda_mma_int8(int (&c)[4], const uint32_t (&a)[4], const uint32_t b0, const uint32_t b1) {
    struct operands {
        std::conditional_t<a_is_signed, int8_t, uint8_t> a[4][4];
        int8_t                                           b[2][4];
    } own;
    memcpy(own.a, a, sizeof(a));
    memcpy(own.b[0], &b0, sizeof(b0));
    memcpy(own.b[1], &b1, sizeof(b1));

    const operands * const * lanes = (const operands * const *) emulated_exchange((uintptr_t) &own);

    for (int i = 0; i < 4; ++i) {
        for (int t = 0; t < 4; ++t) {
            const operands & row    = *lanes[emulated_lane()/4*4 + t];
            const operands & column = *lanes[4*(emulated_lane() % 4*2 + i % 2) + t];
            for (int k = 0; k < 8; ++k) {
                c[i] += row.a[k/4*2 + i/2][k % 4]*column.b[k/4][k % 4];
            }
        }
    }
    ggml_cuda_syncwarp();
}
