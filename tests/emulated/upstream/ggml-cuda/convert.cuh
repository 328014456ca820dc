#pragma once

#include "common.cuh"

#include <vector>

struct nv_bfloat16 { ggml_bf16_t value; };

inline float emulated_float(float x)       { return x; }
inline float emulated_float(half x)        { return __half2float(x); }
inline float emulated_float(nv_bfloat16 x) { return GGML_BF16_TO_FP32(x.value); }

template <typename To, typename From>
To ggml_cuda_cast(From x) { return emulated_float(x); }

// The strides are in elements, or in blocks of a quantized type.
inline auto ggml_get_to_fp16_nc_cuda(ggml_type type) {
    return [type](const void * x, half * y, int64_t ne0, int64_t ne1, int64_t ne2, int64_t ne3, int64_t s1, int64_t s2, int64_t s3, cudaStream_t) {
        std::vector<float> values(ne0);
        for (int64_t i = 0; i < ne1*ne2*ne3; ++i) {
            const void * row = (const char *) x + (i % ne1*s1 + i/ne1 % ne2*s2 + i/ne1/ne2*s3)*ggml_type_size(type);
            if (type != GGML_TYPE_F32) {
                ggml_get_type_traits(type)->to_float(row, values.data(), ne0);
            }
            ggml_fp32_to_fp16_row(type == GGML_TYPE_F32 ? (const float *) row : values.data(), (ggml_fp16_t *) y + i*ne0, ne0);
        }
    };
}
