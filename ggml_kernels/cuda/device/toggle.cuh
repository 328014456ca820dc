#pragma once

#include <cstdlib>

// Whether a GGML_CUDA_*_LEGACY variable asks for the original code path. Callers keep the answer in a static.
static inline bool ggml_cuda_legacy(const char * variable) {
    const char * value = getenv(variable);
    return value != nullptr && atoi(value) != 0;
}
