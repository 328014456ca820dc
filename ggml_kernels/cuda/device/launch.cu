#include "launch.cuh"

#include <unordered_map>
#include <utility>

#ifdef GGML_CUDA_USE_PDL
// With no trigger of its own, the next launch starts only when this one ends, and by then all earlier results are in memory.
static __global__ void launch_fence() {
    ggml_cuda_pdl_sync();
}
#endif // GGML_CUDA_USE_PDL

void ggml_cuda_fence([[maybe_unused]] ggml_backend_cuda_context & ctx, [[maybe_unused]] const ggml_tensor * node) {
#ifdef GGML_CUDA_USE_PDL
    if (node->op != GGML_OP_FLASH_ATTN_EXT) {
        return;
    }

    // The count is of all streams, since one may wait for another.
    static thread_local std::unordered_map<cudaStream_t, uint64_t> count_at_fence;

    const uint64_t count = ggml_cuda_launch_count;
    if (count > 0 && std::exchange(count_at_fence[ctx.stream()], count) != count && ggml_cuda_kernel_can_use_pdl((const void *) launch_fence)) {
        ggml_cuda_share_sm(launch_fence);
        ggml_cuda_kernel_launch(launch_fence, {dim3(1), dim3(1), 0, ctx.stream()});
    }
#endif // GGML_CUDA_USE_PDL
}
