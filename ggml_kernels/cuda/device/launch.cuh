#pragma once

#include "ggml-cuda/common.cuh"

#include <atomic>
#include <mutex>
#include <set>

// Our kernels let the next launch start at once, and rely on it to wait before it loads. Upstream's flash attention is compiled
// with its loads of Q ahead of that wait. So our launches are counted, and a fence keeps it from starting beside any of them.
inline std::atomic<uint64_t> ggml_cuda_launch_count;

// For every kernel that can run outside a plan. The plan counts its own launches.
template <typename Kernel, typename... Args>
static void ggml_cuda_launch(const Kernel kernel, const ggml_cuda_kernel_launch_params & params, Args &&... args) {
    ++ggml_cuda_launch_count;
    ggml_cuda_kernel_launch(kernel, params, std::forward<Args>(args)...);
}

// Comes before upstream's kernels for a node. Launches a fence if they load early and one of ours may still be running.
void ggml_cuda_fence(ggml_backend_cuda_context & ctx, const ggml_tensor * node);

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
