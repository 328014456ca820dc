#pragma once

// Four floats on their way from one block to another. They are their own flags, so neither side needs a fence: a word of zero bits is yet to come.
// The receiver spins, so it must be the later block of the two. Blocks start in the order of their indices, as CUB's scans also assume.

#include "sm90.cuh"

#ifdef SM90_AVAILABLE

struct alignas(16) ggml_cuda_mailbox {
    uint32_t words[4];

    __device__ __forceinline__ void send(const float4 v) {
        const auto word = [](const float x) { return __float_as_int(x) == 0 ? 0x80000000 : __float_as_int(x); };
        store(word(v.x), word(v.y), word(v.z), word(v.w));
    }

    __device__ __forceinline__ float4 peek() const {
        float4 v;
        asm volatile("ld.relaxed.gpu.global.v4.f32 {%0, %1, %2, %3}, [%4];" : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w) : "l"(this) : "memory");
        return v;
    }

    static __device__ __forceinline__ bool has_come(const float4 v) {
        return __float_as_int(v.x) != 0 && __float_as_int(v.y) != 0 && __float_as_int(v.z) != 0 && __float_as_int(v.w) != 0;
    }

    __device__ __forceinline__ void clear() { store(0, 0, 0, 0); }

private:
    __device__ __forceinline__ void store(const uint32_t x, const uint32_t y, const uint32_t z, const uint32_t w) {
        asm volatile("st.relaxed.gpu.global.v4.b32 [%0], {%1, %2, %3, %4};" :: "l"(this), "r"(x), "r"(y), "r"(z), "r"(w) : "memory");
    }
};

#endif // SM90_AVAILABLE
