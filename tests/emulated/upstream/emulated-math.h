#pragma once

// CUDA's math functions. common.cuh includes this.

inline float rsqrtf(float x) { return 1.0f/sqrtf(x); }

inline float __fdiv_rn(float x, float y) { return x/y; }
inline float __frcp_rn(float x)          { return 1.0f/x; }
