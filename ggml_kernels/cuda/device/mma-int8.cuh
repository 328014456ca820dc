#pragma once

#include "ggml-cuda/common.cuh"

#ifdef AMPERE_MMA_AVAILABLE

#define GGML_CUDA_MMA_INT8(a_type, c, a, b0, b1)                                                                                  \
    asm("mma.sync.aligned.m16n8k32.row.col.s32." a_type ".s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

// c += a b, of 16 x 32 and 32 x 8 bytes. Those of b are signed. With k = 4*t to 4*t + 3, lane 4*g + t has
//     a: [g][k], [g + 8][k], [g][k + 16], [g + 8][k + 16]    b: [k][g], [k + 16][g]    c: [g][2*t], [g][2*t + 1], and the same of row g + 8
template <bool a_is_signed>
static __device__ __forceinline__ void ggml_cuda_mma_int8(int (&c)[4], const uint32_t (&a)[4], const uint32_t b0, const uint32_t b1) {
    if constexpr (a_is_signed) {
        GGML_CUDA_MMA_INT8("s8", c, a, b0, b1);
    } else {
        GGML_CUDA_MMA_INT8("u8", c, a, b0, b1);
    }
}

#endif // AMPERE_MMA_AVAILABLE
