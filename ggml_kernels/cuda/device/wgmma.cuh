#pragma once

// The products of a warpgroup, which is four warps from a multiple of four on: d += a b, of 64 x 16 and 16 x N values.
// Warp w has rows 16*w to 16*w + 15. Of those, with k = 2*t and 2*t + 1, lane 4*g + t has
//     a: [g][k], [g + 8][k], [g][k + 8], [g + 8][k + 8]    d: for each 8 columns, [g][k] and then [g + 8][k]

#include "sm90.cuh"

#ifdef SM90_AVAILABLE

// A matrix in shared memory, in runs of 128 bytes. Piece i of 16 bytes of run r lies at i ^ r % 8, and run 0 at a multiple of 1024 bytes.
struct ggml_cuda_wgmma_matrix {
    uint32_t start;

    __device__ __forceinline__ explicit ggml_cuda_wgmma_matrix(const char * data) : start(__cvta_generic_to_shared(data)/16) {}

    // The operand that starts so many bytes in. Each row of a, or column of b, has a run.
    __device__ __forceinline__ uint64_t at(const int offset) const {
        return (uint64_t) (1u << 30 | 1024/16) << 32 | (start + offset/16);
    }
};

// fma.rn.bf16x2, for making operands. It keeps subnormal numbers.
static __device__ __forceinline__ uint32_t ggml_cuda_fma_bf16(const uint32_t a, const uint32_t b, const uint32_t c) {
    uint32_t result;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
    return result;
}

// Comes before the first product, and before any whose registers other instructions have written.
static __device__ __forceinline__ void ggml_cuda_wgmma_fence() {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

static __device__ __forceinline__ void ggml_cuda_wgmma_commit() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Returns once no more than so many committed groups are running.
template <int pending>
static __device__ __forceinline__ void ggml_cuda_wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(pending) : "memory");
}

// Keeps the compiler from moving any use of the sums across this point, such as ahead of a wait.
template <int n>
static __device__ __forceinline__ void ggml_cuda_wgmma_settle(float (&d)[n]) {
#pragma unroll
    for (int i = 0; i < n; ++i) {
        asm volatile("" : "+f"(d[i]) :: "memory");
    }
}

#define WGMMA_NAMES_8  "%0, %1, %2, %3, %4, %5, %6, %7"
#define WGMMA_NAMES_16 WGMMA_NAMES_8  ", %8, %9, %10, %11, %12, %13, %14, %15"
#define WGMMA_NAMES_32 WGMMA_NAMES_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define WGMMA_NAMES_64 WGMMA_NAMES_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
                                      ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"

#define WGMMA_SUMS_8(c, d, i)  c(d[i]), c(d[i + 1]), c(d[i + 2]), c(d[i + 3]), c(d[i + 4]), c(d[i + 5]), c(d[i + 6]), c(d[i + 7])
#define WGMMA_SUMS_16(c, d, i) WGMMA_SUMS_8(c, d, i),  WGMMA_SUMS_8(c, d, i + 8)
#define WGMMA_SUMS_32(c, d, i) WGMMA_SUMS_16(c, d, i), WGMMA_SUMS_16(c, d, i + 16)
#define WGMMA_SUMS_64(c, d, i) WGMMA_SUMS_32(c, d, i), WGMMA_SUMS_32(c, d, i + 32)

// In BF16, with a in registers.
#define WGMMA_BF16(N, n, operands)                                                                                                     \
    static __device__ __forceinline__ void ggml_cuda_wgmma_bf16(float (&d)[n], const uint32_t (&a)[4], const uint64_t b) {             \
        asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32.bf16.bf16 {" WGMMA_NAMES_##n "}, " operands ", 1, 1, 1, 0;"       \
            : WGMMA_SUMS_##n("+f", d, 0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));                                        \
    }

WGMMA_BF16(16,  8,  "{%8, %9, %10, %11}, %12")
WGMMA_BF16(32,  16, "{%16, %17, %18, %19}, %20")
WGMMA_BF16(64,  32, "{%32, %33, %34, %35}, %36")
WGMMA_BF16(128, 64, "{%64, %65, %66, %67}, %68")

#endif // SM90_AVAILABLE
