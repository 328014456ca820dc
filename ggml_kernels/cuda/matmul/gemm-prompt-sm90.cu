#include "gemm-prompt.cuh"

#include "gemm.cuh"
#include "gemm-kernel.cuh"
#include "ggml-cuda/device/toggle.cuh"

// Prompts. A wider tile would expand each weight less often, but leave SMs idle at 512 columns and no registers for the largest formats.
static constexpr int GEMM_PROMPT_COLS = 128;

GEMM_LAUNCH_BOUNDS(GEMM_PROMPT_COLS)
static __global__ void gemm_prompt(const gemm_args args) {
    gemm_block<GEMM_PROMPT_COLS, /*experts =*/ false>(args);
}

static bool gemm_prompt_takes(const ggml_cuda_plan & plan, const ggml_tensor * mul_mat) {
    const int64_t ncols = ggml_nrows(mul_mat->src[1]);
    return ncols > GEMM_MAX_STEP_COLS && ncols <= UINT16_MAX && ggml_cuda_sm90_available(plan.device_id());
}

static bool gemm_prompt_claim(ggml_cuda_plan & plan, const int i, const ggml_cuda_products & products) {
    return ggml_cuda_gemm_claim(plan, i, products, {gemm_prompt, GEMM_PROMPT_COLS}, {gemm_prompt_takes, gemm_prompt_claim});
}

static bool gemm_prompt_enabled() {
    static const bool enabled = !ggml_cuda_legacy("GGML_CUDA_GEMM_PROMPT_LEGACY");
    return enabled;
}

ggml_cuda_pass ggml_cuda_gemm_prompt_gated_pass() {
    const auto match = [](ggml_cuda_plan & plan, const int i) { ggml_cuda_match_gated(plan, i, {gemm_prompt_takes, gemm_prompt_claim}); };
    return {GGML_CUDA_PASS_GEMM_GATED, GGML_OP_GLU, gemm_prompt_enabled, match, nullptr};
}

ggml_cuda_pass ggml_cuda_gemm_prompt_pass() {
    const auto match = [](ggml_cuda_plan & plan, const int i) { ggml_cuda_gemm_match(plan, i, {gemm_prompt_takes, gemm_prompt_claim}); };
    return {GGML_CUDA_PASS_GEMM, GGML_OP_MUL_MAT, gemm_prompt_enabled, match, ggml_cuda_gemm_arrange};
}
