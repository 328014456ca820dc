#pragma once

// A warpgroup's products in F16, with F32 sums: d = a b, or d += a b if it adds. wgmma.cuh has the layouts.

#include "ggml-cuda/device/wgmma.cuh"

#ifdef SM90_AVAILABLE

// With a in registers. If b is transposed, each run has 64 values of one of its rows.
#define WGMMA_F16(N, n, operands)                                                                                                \
    template <bool adds, bool transposed>                                                                                        \
    static __device__ __forceinline__ void ggml_cuda_wgmma_f16(float (&d)[n], const uint32_t (&a)[4], const uint64_t b) {        \
        asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.f16.f16 {" WGMMA_NAMES_##n "}, " operands ";"               \
            : WGMMA_SUMS_##n("+f", d, 0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(+adds), "n"(+transposed));    \
    }

WGMMA_F16(64,  32, "{%32, %33, %34, %35}, %36, %37, 1, 1, %38")
WGMMA_F16(128, 64, "{%64, %65, %66, %67}, %68, %69, 1, 1, %70")

// With a in shared memory.
template <bool adds>
static __device__ __forceinline__ void ggml_cuda_wgmma_f16(float (&d)[32], const uint64_t a, const uint64_t b) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {" WGMMA_NAMES_32 "}, %32, %33, %34, 1, 1, 0, 0;"
        : WGMMA_SUMS_32("+f", d, 0) : "l"(a), "l"(b), "n"(+adds));
}

// What to add to an operand for the one that starts so many bytes on.
static constexpr __device__ uint64_t ggml_cuda_wgmma_offset(const int nbytes) {
    return nbytes/16;
}

// What to add to the operand of a transposed b whose next 64 columns lie so many bytes on.
static constexpr __device__ uint64_t ggml_cuda_wgmma_leading(const int nbytes) {
    return nbytes/16 << 16;
}

#endif // SM90_AVAILABLE
