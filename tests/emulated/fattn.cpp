// Exact attention as a pass of the plan, on a device of EMULATED_SMS SMs whose blocks may have EMULATED_SHARED_KB of shared memory.

#include "ggml-cuda/attention/fattn-split.cuh"

static const ggml_cuda_device_info & emulated_info() {
    static ggml_cuda_device_info info;
    info.devices[0].nsm   = atoi(getenv("EMULATED_SMS"));
    info.devices[0].smpbo = atoi(getenv("EMULATED_SHARED_KB"))*1024;
    return info;
}

#define ggml_cuda_info emulated_info
#include "ggml-cuda/attention/fattn-split.cu"
