#pragma once

#include "ggml-cuda/common.cuh"

// Launches a kernel that reads these bytes once, so that they leave L2 before code and activations do.
// The cache hint of cp.async would say the same, but ptxas 13.0 to 13.3 can turn it into an illegal instruction.
template <typename Kernel, typename Args>
static void ggml_cuda_launch_reading_once(const Kernel kernel, const ggml_cuda_kernel_launch_params & params, [[maybe_unused]] const void * data,
        [[maybe_unused]] const size_t nbytes, const Args & args) {
#ifdef GGML_CUDA_USE_PDL
    if (nbytes > 0) {
        ggml_cuda_pdl_config config(params);

        cudaLaunchAttribute attributes[2] = {{}, config.attr};
        attributes[0].id                     = cudaLaunchAttributeAccessPolicyWindow;
        attributes[0].val.accessPolicyWindow = {const_cast<void *>(data), nbytes, 1.0f, cudaAccessPropertyStreaming, cudaAccessPropertyStreaming};

        config.cfg.attrs    = attributes;
        config.cfg.numAttrs = ggml_cuda_kernel_can_use_pdl((const void *) kernel) ? 2 : 1;
        CUDA_CHECK(cudaLaunchKernelEx(&config.cfg, kernel, args));
        return;
    }
#endif // GGML_CUDA_USE_PDL
    ggml_cuda_kernel_launch(kernel, params, args);
}
