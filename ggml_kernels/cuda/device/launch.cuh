#pragma once

#include "ggml-cuda/common.cuh"

#include <mutex>
#include <set>

// Lets a kernel have this much dynamic shared memory, and makes it ask for the split of L1 with the most shared memory.
// An SM changes its split only when it is empty, so a kernel with another one would keep the next launch from starting beside it.
template <typename Kernel>
static void ggml_cuda_share_sm(const Kernel kernel, const size_t nbytes_shared = 0) {
#if !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA)
    static std::mutex                       mutex;
    static std::set<std::pair<int, Kernel>> configured;

    const std::lock_guard<std::mutex> lock(mutex);
    if (configured.emplace(ggml_cuda_get_device(), kernel).second) {
        CUDA_CHECK(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, nbytes_shared));
        CUDA_CHECK(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, cudaSharedmemCarveoutMaxShared));
    }
#else
    GGML_UNUSED_VARS(kernel, nbytes_shared);
#endif // !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA)
}
