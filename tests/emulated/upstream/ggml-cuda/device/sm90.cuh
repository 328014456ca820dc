#pragma once

#include "ggml-cuda/common.cuh"

#ifdef EMULATED_SM90
#define SM90_AVAILABLE
inline bool ggml_cuda_sm90_available(int) { return !getenv("GGML_CUDA_PORTABLE"); }
#else
inline bool ggml_cuda_sm90_available(int) { return false; }
#endif
