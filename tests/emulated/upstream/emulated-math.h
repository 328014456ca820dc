#pragma once

// CUDA's math functions. common.cuh includes this.

inline float rsqrtf(float x) { return 1.0f/sqrtf(x); }

inline float __fdiv_rn(float x, float y) { return x/y; }
inline float __frcp_rn(float x)          { return 1.0f/x; }

inline float __fmaf_ieee_rn(float x, float y, float z) { return fmaf(x, y, z); }

inline uint32_t __float2uint_rn(float x) { return x > 0.0f ? std::min<double>(nearbyintf(x), UINT32_MAX) : 0; }
