#pragma once

// The order of TOP_K and ARGMAX, as unsigned integers: the larger value wins, -0 equals +0, and NaN is last.
// Comparing floats would not do, since fast math takes denormals for zero.

#include "ggml-cuda/common.cuh"

static __device__ __forceinline__ uint32_t rank_key(const float x) {
    const int      bits      = __float_as_int(x);
    const uint32_t magnitude = bits & 0x7fffffff;
    return magnitude > 0x7f800000 ? 0 : bits < 0 ? 0x80000000 - magnitude : 0x80000000 + magnitude;
}

static __device__ __forceinline__ uint4 rank_key(const float4 x) {
    return make_uint4(rank_key(x.x), rank_key(x.y), rank_key(x.z), rank_key(x.w));
}

// The inverse. A key below that of -inf gives -inf.
static __device__ __forceinline__ float rank_value(const uint32_t key) {
    return key >= 0x80000000 ? __int_as_float(key - 0x80000000) : -__int_as_float(min(0x80000000 - key, 0x7f800000u));
}

// For code that takes either values or keys.
static __device__ __forceinline__ uint4 rank_key(const uint4 keys) {
    return keys;
}

// Padding ranks below every value of a row, since it is NaN and has a higher index.
static __device__ __forceinline__ float rank_padding() {
    return __int_as_float(0x7fffffff);
}

// A key with its index. Among equal keys the lower index wins, so no two entries of a row are equal.
using rank_entry = unsigned long long;

static __device__ __forceinline__ rank_entry rank_entry_of(const uint32_t key, const uint32_t index) {
    return (rank_entry) key << 32 | ~index;
}

static __device__ __forceinline__ int rank_index(const rank_entry entry) {
    return ~(uint32_t) entry;
}

// The largest value among each run of this many lanes, which is a power of two.
template <typename T>
static __device__ __forceinline__ T rank_best(T value, const int lanes) {
#pragma unroll
    for (int offset = 1; offset < ggml_cuda_get_physical_warp_size(); offset *= 2) {
        if (offset < lanes) {
            value = max(value, ggml_cuda_shfl_xor(value, offset));
        }
    }
    return value;
}
