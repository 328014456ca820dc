// Including the header of a pass registers it, as in ggml-cuda.cu.

#include "ggml-cuda/layer/moe.cuh"
#include "ggml-cuda/matmul/gemm-prompt.cuh"
#include "ggml-cuda/matmul/gemm-step.cuh"
#include "ggml-cuda/matmul/matvec.cuh"
#include "ggml-cuda/matmul/siblings.cuh"

#include "ggml-backend.h"

// The CPU backend would lay a model's weights out anew for its own kernels.
ggml_backend_buffer_type_t ggml_backend_cpu_repack_buffer_type() {
    return nullptr;
}
