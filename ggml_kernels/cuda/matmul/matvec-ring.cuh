#pragma once

// A ring of stages in shared memory. One warp fills a stage with rows from global memory, and the others release it.
// Each of the two events is an mbarrier, which needs Ampere. From Hopper on a row is one bulk copy.

#include "ggml-cuda/common.cuh"
#include "ggml-cuda/cp-async.cuh"

#ifdef AMPERE_MMA_AVAILABLE

// A stage, and whether the ring has gone round an odd number of times.
struct matvec_ring_cursor {
    int stage  = 0;
    int parity = 0;

    __device__ __forceinline__ void advance(const int stages) {
        if (++stage == stages) {
            stage   = 0;
            parity ^= 1;
        }
    }

    __device__ __forceinline__ matvec_ring_cursor previous(const int stages) const {
        return stage > 0 ? matvec_ring_cursor{stage - 1, parity} : matvec_ring_cursor{stages - 1, parity ^ 1};
    }
};

static __device__ __forceinline__ void matvec_ring_init(uint64_t * barrier, const int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" :: "r"(ggml_cuda_cvta_generic_to_shared(barrier)), "r"(arrivals) : "memory");
}

// Makes new barriers visible to the bulk copies.
static __device__ __forceinline__ void matvec_ring_publish() {
#if __CUDA_ARCH__ >= GGML_CUDA_CC_HOPPER
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif // __CUDA_ARCH__ >= GGML_CUDA_CC_HOPPER
}

static __device__ __forceinline__ void matvec_ring_arrive(uint64_t * barrier) {
    asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" :: "r"(ggml_cuda_cvta_generic_to_shared(barrier)) : "memory");
}

// Each lane names one row, or none with nbytes == 0, and arrives once. Addresses and sizes are multiples of 16.
static __device__ __forceinline__ void matvec_ring_fill(uint64_t * barrier, char * dst, const char * src, const int nbytes) {
    const unsigned int b = ggml_cuda_cvta_generic_to_shared(barrier);
    const unsigned int d = ggml_cuda_cvta_generic_to_shared(dst);

#if __CUDA_ARCH__ >= GGML_CUDA_CC_HOPPER
    // Weights are read once a token, so they should leave L2 before the activations and the recurrent state do.
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));

    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" :: "r"(b), "r"(nbytes) : "memory");
    if (nbytes > 0) {
        asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
            :: "r"(d), "l"(src), "r"(nbytes), "r"(b), "l"(policy) : "memory");
    }
#else
    for (int row = 0; row < WARP_SIZE; ++row) {
        const unsigned int row_dst    = __shfl_sync(0xFFFFFFFF, d, row);
        const char *       row_src    = (const char *) __shfl_sync(0xFFFFFFFF, (unsigned long long) src, row);
        const int          row_nbytes = __shfl_sync(0xFFFFFFFF, nbytes, row);
        for (int i = 16*threadIdx.x; i < row_nbytes; i += 16*WARP_SIZE) {
            cp_async_cg_16<128>(row_dst + i, row_src + i);
        }
    }
    asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" :: "r"(b) : "memory");
    matvec_ring_arrive(barrier);
#endif // __CUDA_ARCH__ >= GGML_CUDA_CC_HOPPER
}

#define MATVEC_RING_POLL(kind, done, barrier, parity)                                                       \
    asm volatile("{ .reg .pred p; mbarrier." kind ".parity.shared.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }" \
        : "=r"(done) : "r"(ggml_cuda_cvta_generic_to_shared(barrier)), "r"(parity) : "memory")

// Whether phase 0, 2, 4... of this barrier has passed with parity 0, or one of the others with parity 1.
static __device__ __forceinline__ bool matvec_ring_test(uint64_t * barrier, const int parity) {
    int done;
    MATVEC_RING_POLL("test_wait", done, barrier, parity);
    return done;
}

static __device__ __forceinline__ void matvec_ring_wait(uint64_t * barrier, const int parity) {
    int done;
    do {
#if __CUDA_ARCH__ >= GGML_CUDA_CC_HOPPER
        MATVEC_RING_POLL("try_wait", done, barrier, parity);
#else
        done = matvec_ring_test(barrier, parity);
#endif // __CUDA_ARCH__ >= GGML_CUDA_CC_HOPPER
    } while (!done);
}

#endif // AMPERE_MMA_AVAILABLE
