#pragma once

#include "ggml-cuda/common.cuh"
#include "ggml-cpu-impl.h"

#include <dlfcn.h>

// Puts `call` in place of the CPU's op when the library is preloaded.
// test-backend-ops gets its expected values from the CPU's own op, by use_ref.
#define EMULATE(op, call)                                                                                  \
    extern "C" void ggml_compute_forward_##op(const ggml_compute_params * params, ggml_tensor * dst) {     \
        if (params->use_ref) {                                                                             \
            ((decltype(&ggml_compute_forward_##op)) dlsym(RTLD_NEXT, __func__))(params, dst);              \
        } else if (ggml_backend_cuda_context ctx; params->ith == 0) {                                      \
            call;                                                                                          \
        }                                                                                                  \
    }
