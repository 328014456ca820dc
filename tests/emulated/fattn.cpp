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

// One set of counters serves all launches, and each has to leave them at zero.
unsigned * ggml_cuda_fattn_counters(const ggml_backend_cuda_context &, const int n) {
    static std::vector<unsigned> counters(2*n);
    GGML_ASSERT(std::count(counters.begin(), counters.end(), 0u) == 2*n);
    return counters.data();
}
