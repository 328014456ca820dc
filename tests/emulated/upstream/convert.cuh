#pragma once

#include "common.cuh"

struct nv_bfloat16 { ggml_bf16_t value; };

inline float emulated_float(float x)       { return x; }
inline float emulated_float(half x)        { return __half2float(x); }
inline float emulated_float(nv_bfloat16 x) { return GGML_BF16_TO_FP32(x.value); }

template <typename To, typename From>
To ggml_cuda_cast(From x) { return emulated_float(x); }
