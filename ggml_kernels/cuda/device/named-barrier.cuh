#pragma once

#include "ggml-cuda/device/sm90.cuh"

#ifdef SM90_AVAILABLE

// One of a block's barriers 1 to 15, for so many threads in whole warps. __syncthreads has barrier 0.
template <int threads>
struct ggml_cuda_named_barrier {
    int id;

    __device__ __forceinline__ void arrive() const {
        asm volatile("bar.arrive %0, %1;" :: "r"(id), "n"(threads) : "memory");
    }

    __device__ __forceinline__ void sync() const {
        asm volatile("bar.sync %0, %1;" :: "r"(id), "n"(threads) : "memory");
    }

    // Waits too, and returns whether any thread has the predicate. A barrier takes either this or the two above.
    __device__ __forceinline__ bool any(const bool predicate) const {
        uint32_t result;
        asm volatile("{\n.reg .pred any;\nsetp.ne.u32 any, %1, 0;\nbar.red.or.pred any, %2, %3, any;\nselp.u32 %0, 1, 0, any;\n}"
            : "=r"(result) : "r"((uint32_t) predicate), "r"(id), "n"(threads) : "memory");

        // The assembler would not see that a branch on it is uniform, and would serialize every wgmma.
        return ggml_cuda_any(result);
    }
};

#endif // SM90_AVAILABLE
