#pragma once

#include "ggml-cuda/common.cuh"

static constexpr int GGML_CUDA_COUNTERS_PER_SM      = 8;
static constexpr int GGML_CUDA_MAILBOX_BYTES_PER_SM = 64*1024;

// The context's counters of finished work, so many for each SM. They start at zero and each launch leaves them so,
// which holds for any order of launches, replays and abandoned captures. The context's stream keeps two launches apart.
unsigned * ggml_cuda_counters(const ggml_backend_cuda_context & ctx);

// The same for the mailboxes in which blocks hand sums to each other.
void * ggml_cuda_mailboxes(const ggml_backend_cuda_context & ctx);

void ggml_cuda_free_counters(const ggml_backend_cuda_context & ctx);

// Whether this is the last of n threads to arrive. That one sees what the others had seen or written, and leaves the counter at zero.
static __device__ __forceinline__ bool ggml_cuda_arrives_last(unsigned * counter, const unsigned n) {
#if defined(__NVCC__) && CUDART_VERSION >= 12080 && __CUDA_ARCH__ >= GGML_CUDA_CC_VOLTA
    const bool last = __nv_atomic_fetch_add(counter, 1u, __NV_ATOMIC_ACQ_REL, __NV_THREAD_SCOPE_DEVICE) == n - 1;
#else
    __threadfence();
    const bool last = atomicAdd(counter, 1u) == n - 1;
    __threadfence();
#endif // defined(__NVCC__) && CUDART_VERSION >= 12080 && __CUDA_ARCH__ >= GGML_CUDA_CC_VOLTA
    if (last) {
        *counter = 0;
    }
    return last;
}

// The same for n blocks, in all their threads.
static __device__ __forceinline__ bool ggml_cuda_block_arrives_last(unsigned * counter, const unsigned n) {
    __syncthreads();
    return __syncthreads_or(threadIdx.x == 0 && ggml_cuda_arrives_last(counter, n));
}
