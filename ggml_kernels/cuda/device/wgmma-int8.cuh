#pragma once

// A warpgroup's products in int8: d = a b, or d += a b if it adds, of 64 x 32 and 32 x N values.
// The layouts are those of wgmma.cuh, with four values in each word of a.

#include "ggml-cuda/device/wgmma-f16.cuh"

#ifdef SM90_AVAILABLE

#define WGMMA_INT8_WITH(N, n, operands, constraint, adds)                                                         \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k32.s32.s8.s8 {" WGMMA_NAMES_##n "}, " operands ", " adds ";" \
        : WGMMA_SUMS_##n(constraint, d, 0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))

#define WGMMA_INT8(N, n, operands)                                                                                \
    template <bool adds>                                                                                          \
    static __device__ __forceinline__ void ggml_cuda_wgmma_int8(int (&d)[n], const uint32_t (&a)[4], const uint64_t b) { \
        if constexpr (adds) {                                                                                     \
            WGMMA_INT8_WITH(N, n, operands, "+r", "1");                                                           \
        } else {                                                                                                  \
            WGMMA_INT8_WITH(N, n, operands, "=r", "0");                                                           \
        }                                                                                                         \
    }

WGMMA_INT8(64,  32, "{%32, %33, %34, %35}, %36")
WGMMA_INT8(128, 64, "{%64, %65, %66, %67}, %68")

template <int n>
static __device__ __forceinline__ void ggml_cuda_wgmma_settle(int (&d)[n]) {
#pragma unroll
    for (int i = 0; i < n; ++i) {
        asm volatile("" : "+r"(d[i]) :: "memory");
    }
}

#endif // SM90_AVAILABLE
