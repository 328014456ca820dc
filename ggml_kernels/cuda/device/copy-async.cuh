#pragma once

#include "ggml-cuda/common.cuh"
#include "ggml-cuda/cp-async.cuh"

// cp.async: starts a copy of 16 aligned bytes to shared memory, of zeros unless it reads.
static __device__ __forceinline__ void ggml_cuda_copy_async(char * dst, const char * src, const bool reads = true) {
#ifdef CP_ASYNC_AVAILABLE
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
        :: "r"(ggml_cuda_cvta_generic_to_shared(dst)), "l"(src), "r"(reads ? 16 : 0) : "memory");
#else
    *(uint4 *) dst = reads ? *(const uint4 *) src : uint4{};
#endif // CP_ASYNC_AVAILABLE
}
