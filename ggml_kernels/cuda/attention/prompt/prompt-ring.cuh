#pragma once

// The tiles of K or of V in shared memory. One warp fills a stage, and all consumers read it.

#include "ggml-cuda/device/mbarrier.cuh"
#include "prompt-args.cuh"

#ifdef SM90_AVAILABLE

template <int stages>
struct prompt_ring {
    static_assert(stages >= 2, "two warps fill a ring, and neither may get two phases ahead");

    ggml_cuda_mbarrier filled[stages];
    ggml_cuda_mbarrier freed[stages];

    __device__ __forceinline__ void init() {
        for (int i = 0; i < stages; ++i) {
            filled[i].init(WARP_SIZE);
            freed[i].init(PROMPT_CONSUMERS*PROMPT_WARPGROUP);
        }
    }

    static __device__ __forceinline__ int      stage (const uint32_t step) { return step % stages; }
    static __device__ __forceinline__ uint32_t parity(const uint32_t step) { return step/stages & 1; }

    __device__ __forceinline__ void wait_freed (const uint32_t step) { freed[stage(step)].wait(parity(step) ^ 1); }
    __device__ __forceinline__ void wait_filled(const uint32_t step) { filled[stage(step)].wait(parity(step)); }
    __device__ __forceinline__ void free       (const uint32_t step) { freed[stage(step)].arrive(); }
};

#endif // SM90_AVAILABLE
