#pragma once

// The calls of CUDA's runtime. common.cuh includes this.

enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize, cudaFuncAttributePreferredSharedMemoryCarveout };
enum { cudaSharedmemCarveoutMaxShared };

inline int    ggml_cuda_get_device() { return 0; }
inline size_t emulated_shared_limit = 46*1024;

inline bool ggml_cuda_kernel_can_use_pdl(const void *) { return true; }

template <typename Kernel>
void cudaFuncSetAttribute(Kernel, cudaFuncAttribute attribute, size_t value) {
    emulated_shared_limit = std::max(emulated_shared_limit, attribute == cudaFuncAttributeMaxDynamicSharedMemorySize ? value : 0);
}

#define CUDA_SET_SHARED_MEMORY_LIMIT(kernel, nbytes) cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, nbytes)
