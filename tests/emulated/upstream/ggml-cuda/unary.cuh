#pragma once

#include "common.cuh"

inline float ggml_cuda_op_silu_single(float x) { return 0.5f*x*(1.0f + tanhf(0.5f*x)); }

inline float ggml_cuda_op_glu_single(ggml_glu_op op, float gate, float up, float limit) {
    switch (op) {
        case GGML_GLU_OP_SWIGLU:
            return up*gate/(1.0f + expf(-gate));
        case GGML_GLU_OP_GEGLU:
            return up*0.5f*gate*(1.0f + tanhf(sqrtf(2.0f/M_PI)*(gate + 0.044715f*gate*gate*gate)));
        case GGML_GLU_OP_SWIGLU_OAI:
            return (std::clamp(up, -7.0f, 7.0f) + 1.0f)*fminf(gate, 7.0f)/(1.0f + expf(-1.702f*fminf(gate, 7.0f)));
        case GGML_GLU_OP_SWIGLU_CLAMP:
            return std::clamp(up, -limit, limit)*ggml_cuda_op_silu_single(fminf(gate, limit));
        default:
            GGML_ABORT("no such GLU");
    }
}
