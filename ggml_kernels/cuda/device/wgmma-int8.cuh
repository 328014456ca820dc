#pragma once

// A warpgroup's products in int8: d += a b, of 64 x 32 and 32 x N values.
// The layouts are those of wgmma.cuh, with four values in each word of a.

#include "ggml-cuda/device/mbarrier.cuh"
#include "ggml-cuda/device/wgmma-f16.cuh"

#ifdef SM90_AVAILABLE

#define WGMMA_INT8(N, n, operands)                                                                                       \
    static __device__ __forceinline__ void ggml_cuda_wgmma_int8(int (&d)[n], const uint32_t (&a)[4], const uint64_t b) { \
        asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k32.s32.s8.s8 {" WGMMA_NAMES_##n "}, " operands ", 1;"      \
            : WGMMA_SUMS_##n("+r", d, 0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));                          \
    }

WGMMA_INT8(64,  32, "{%32, %33, %34, %35}, %36")
WGMMA_INT8(128, 64, "{%64, %65, %66, %67}, %68")

// Sets all of d to one value, as the product of two matrices of 255. Their strides are zero, so they take 128 bytes of shared memory.
struct ggml_cuda_wgmma_filler {
    static constexpr int value = 32*255*255;

    uint64_t matrix;

    // Threads 0 to 31 write those. A barrier must follow.
    __device__ __forceinline__ ggml_cuda_wgmma_filler(char * shared, const int thread) : matrix((uint32_t) __cvta_generic_to_shared(shared)/16) {
        if (thread < WARP_SIZE) {
            ((uint32_t *) shared)[thread] = 0xffffffff;
        }
        ggml_cuda_fence_async_proxy();
    }

    __device__ __forceinline__ void fill(int (&d)[64]) const {
        asm volatile("wgmma.mma_async.sync.aligned.m64n128k32.s32.u8.u8 {" WGMMA_NAMES_64 "}, %64, %64, 0;" : WGMMA_SUMS_64("=r", d, 0) : "l"(matrix));
    }
};

// cvt.pack.sat: two integers in 16 bits each, saturated.
static __device__ __forceinline__ uint32_t ggml_cuda_pack_int16(const int low, const int high) {
    uint32_t result;
    asm("cvt.pack.sat.s16.s32 %0, %1, %2;" : "=r"(result) : "r"(high), "r"(low));
    return result;
}

template <int n>
static __device__ __forceinline__ void ggml_cuda_wgmma_settle(int (&d)[n]) {
#pragma unroll
    for (int i = 0; i < n; ++i) {
        asm volatile("" : "+r"(d[i]) :: "memory");
    }
}

#endif // SM90_AVAILABLE
