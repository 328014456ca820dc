#pragma once

// Hopper's own instructions need the target sm_90a. The build adds it for the files whose names end in -sm90.cu, and for no others.

#include "ggml-cuda/common.cuh"

#if defined(__CUDA_ARCH_FEAT_SM90_ALL) && CUDART_VERSION >= 12000
#define SM90_AVAILABLE
#endif // defined(__CUDA_ARCH_FEAT_SM90_ALL) && CUDART_VERSION >= 12000

// Whether the device runs those files as they were built for sm_90a.
bool ggml_cuda_sm90_available(int device);
