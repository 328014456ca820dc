#include "attn.h"

#include "kernel.h"

static const ggml_cpu_attn_kernel & kernel_of(const ggml_tensor * dst) {
#define GGML_ATTN_KERNEL(name, ...) &ggml_cpu_attn_##name,
    static const ggml_cpu_attn_kernel * const ladder[] = { GGML_ATTN_LADDER(GGML_ATTN_KERNEL) };

    return dst->op == GGML_OP_ATTN_SUMMARIZE ? ggml_cpu_attn_summarize : *ladder[attn_params(dst).version];
}

size_t ggml_cpu_attn_work_size(const ggml_tensor * dst, int n_threads) {
    return kernel_of(dst).work_size(dst, n_threads);
}

void ggml_compute_forward_attn(const ggml_compute_params * params, ggml_tensor * dst) {
    kernel_of(dst).compute(params, dst);
}
