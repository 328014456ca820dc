#pragma once

#include "sm90.cuh"

#ifdef SM90_AVAILABLE

// A barrier in shared memory. A phase ends when it has had its arrivals and its bytes. Its parity starts at 0.
struct ggml_cuda_mbarrier {
    uint64_t state;

    __device__ __forceinline__ uint32_t address() const { return __cvta_generic_to_shared(this); }

    // By one thread. A fence for the async proxy and a barrier of the block must follow.
    __device__ __forceinline__ void init(const int arrivals) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(address()), "r"(arrivals) : "memory");
    }

    // Each thread that has read or written a stage arrives for itself. Racecheck follows no other order, such as one through __syncwarp.
    __device__ __forceinline__ void arrive() {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(address()) : "memory");
    }

    // One arrival for a whole warp, for a stage that only wgmma has read.
    __device__ __forceinline__ void arrive_as_warp() {
        asm volatile("{\n.reg .pred first;\nsetp.eq.u32 first, %1, 0;\n@first mbarrier.arrive.shared::cta.b64 _, [%0];\n}"
            :: "r"(address()), "r"(threadIdx.x % WARP_SIZE) : "memory");
    }

    // The phase also waits for so many bytes of bulk copies.
    __device__ __forceinline__ void arrive_expecting(const int nbytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" :: "r"(address()), "r"(nbytes) : "memory");
    }

    // Arrives once all of this thread's earlier cp.async have landed.
    __device__ __forceinline__ void arrive_after_copies() {
        asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" :: "r"(address()) : "memory");
    }

    // By a whole warp, for the end of the last phase of this parity. Before the first ends, a wait for parity 1 returns at once.
    __device__ __forceinline__ void wait(const uint32_t parity) {
        asm volatile("{\n.reg .pred done;\nAGAIN:\nmbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n@!done bra AGAIN;\n}"
            :: "r"(address()), "r"(parity) : "memory");
    }

    // cp.async.bulk: starts a copy of a multiple of 16 aligned bytes to shared memory, which count for this barrier.
    __device__ __forceinline__ void copy(char * dst, const char * src, const int nbytes) {
        asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
            :: "r"((uint32_t) __cvta_generic_to_shared(dst)), "l"(src), "r"(nbytes), "r"(address()) : "memory");
    }

    // The same for bytes that are read once, so that they leave L2 before code and activations do.
    __device__ __forceinline__ void copy_once(char * dst, const char * src, const int nbytes) {
        asm volatile("{\n.reg .b64 policy;\ncreatepolicy.fractional.L2::evict_first.b64 policy, 1.0;\n"
                     "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], policy;\n}"
            :: "r"((uint32_t) __cvta_generic_to_shared(dst)), "l"(src), "r"(nbytes), "r"(address()) : "memory");
    }
};

// Two waits in the time of one.
static __device__ __forceinline__ void ggml_cuda_wait_both(ggml_cuda_mbarrier & a, const uint32_t a_parity, ggml_cuda_mbarrier & b, const uint32_t b_parity) {
    asm volatile("{\n.reg .pred a, b;\nAGAIN:\nmbarrier.try_wait.parity.shared::cta.b64 a, [%0], %1;\nmbarrier.try_wait.parity.shared::cta.b64 b, [%2], %3;\n"
                 "and.pred a, a, b;\n@!a bra AGAIN;\n}" :: "r"(a.address()), "r"(a_parity), "r"(b.address()), "r"(b_parity) : "memory");
}

// Orders ordinary accesses to shared memory against those of bulk copies and wgmma.
static __device__ __forceinline__ void ggml_cuda_fence_async_proxy() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

#endif // SM90_AVAILABLE
