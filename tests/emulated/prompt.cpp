// Attention for many queries as a pass of the plan, on a Hopper of EMULATED_SMS SMs.

#include "ggml-cuda/common.cuh"

static const ggml_cuda_device_info & emulated_info() {
    static ggml_cuda_device_info info;
    info.devices[0].nsm = atoi(getenv("EMULATED_SMS"));
    return info;
}

#define ggml_cuda_info emulated_info
#include "ggml-cuda/attention/fattn-prompt-sm90.cu"
