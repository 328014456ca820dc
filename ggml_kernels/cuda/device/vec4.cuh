#pragma once

// Four consecutive values as a float4.

#include "ggml-cuda/common.cuh"
#include "ggml-cuda/convert.cuh"

// p must be aligned to the size of the four.
template <typename T>
static __device__ __forceinline__ float4 vec4_load(const T * p) {
    struct alignas(4*sizeof(T)) four { T v[4]; };
    const four f = *(const four *) p;
    return make_float4(ggml_cuda_cast<float>(f.v[0]), ggml_cuda_cast<float>(f.v[1]), ggml_cuda_cast<float>(f.v[2]), ggml_cuda_cast<float>(f.v[3]));
}

static __device__ __forceinline__ float4 vec4_of(const float a) {
    return make_float4(a, a, a, a);
}

static __device__ __forceinline__ float4 vec4_add(const float4 a, const float4 b) {
    return make_float4(a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w);
}

static __device__ __forceinline__ float4 vec4_mul(const float4 a, const float4 b) {
    return make_float4(a.x*b.x, a.y*b.y, a.z*b.z, a.w*b.w);
}

static __device__ __forceinline__ float4 vec4_mul(const float4 a, const float b) {
    return vec4_mul(a, vec4_of(b));
}

static __device__ __forceinline__ float4 vec4_fma(const float4 a, const float4 b, const float4 c) {
    return make_float4(a.x*b.x + c.x, a.y*b.y + c.y, a.z*b.z + c.z, a.w*b.w + c.w);
}

static __device__ __forceinline__ float vec4_dot(const float4 a, const float4 b) {
    return a.x*b.x + a.y*b.y + a.z*b.z + a.w*b.w;
}

static __device__ __forceinline__ void vec4_unpack(float * v, const float4 a) {
    v[0] = a.x;
    v[1] = a.y;
    v[2] = a.z;
    v[3] = a.w;
}

static __device__ __forceinline__ float vec4_max_abs(const float4 a) {
    return fmaxf(fmaxf(fabsf(a.x), fabsf(a.y)), fmaxf(fabsf(a.z), fabsf(a.w)));
}

// The unscaled Walsh-Hadamard transform of runs of n values, as far as its stages lie within 32 lanes that hold four values each.
// n is a power of two from 4 on, and the same for the whole warp.
static __device__ __forceinline__ float4 vec4_warp_fwht(float4 v, const int n) {
    v = make_float4(v.x + v.y, v.x - v.y, v.z + v.w, v.z - v.w);
    v = make_float4(v.x + v.z, v.y + v.w, v.x - v.z, v.y - v.w);
#pragma unroll
    for (int h = 1; h < WARP_SIZE; h *= 2) {
        if (4*h < n) {
            const auto other = [h](const float x) { return ggml_cuda_shfl_xor(x, h, WARP_SIZE); };
            v = vec4_fma(v, vec4_of(threadIdx.x & h ? -1.0f : 1.0f), make_float4(other(v.x), other(v.y), other(v.z), other(v.w)));
        }
    }
    return v;
}
