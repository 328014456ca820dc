#pragma once

// Left alone, the two consumers can fall into step and leave the tensor cores idle during their softmax. So they start their products in turn.

#include "ggml-cuda/device/named-barrier.cuh"
#include "prompt-args.cuh"

#ifdef SM90_AVAILABLE

template <bool enabled>
struct prompt_turns {
    using barrier = ggml_cuda_named_barrier<PROMPT_CONSUMERS*PROMPT_WARPGROUP>;

    static constexpr int next_id = 1 + PROMPT_CONSUMERS; // the first barrier that is free

    int self;

    __device__ __forceinline__ void take() const {
        if constexpr (enabled) {
            barrier{1 + self}.sync();
        }
    }

    __device__ __forceinline__ void pass(const bool wanted = true) const {
        if (enabled && wanted) {
            barrier{2 - self}.arrive();
        }
    }
};

#endif // SM90_AVAILABLE
