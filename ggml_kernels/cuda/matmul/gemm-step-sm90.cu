#include "gemm-step.cuh"

#include "gemm.cuh"
#include "gemm-kernel.cuh"
#include "ggml-cuda/device/toggle.cuh"

// Steps of a few tokens, such as those of parallel slots and of drafts. Expanding the weights takes most of their time.

// Up to one less, the mat-vec is quicker.
static constexpr int GEMM_STEP_MIN_COLS = 5;

template <int N>
GEMM_LAUNCH_BOUNDS(N)
static __global__ void gemm_step(const gemm_args args) {
    gemm_block<N, /*experts =*/ false>(args);
}

static gemm_kernel gemm_step_select(const int64_t ncols) {
    return ncols <= 16 ? gemm_kernel{gemm_step<16>, 16} : ncols <= 32 ? gemm_kernel{gemm_step<32>, 32} : gemm_kernel{gemm_step<64>, 64};
}

static bool gemm_step_takes(const ggml_cuda_plan & plan, const ggml_tensor * mul_mat) {
    const int64_t ncols = ggml_nrows(mul_mat->src[1]);
    return ncols >= GEMM_STEP_MIN_COLS && ncols <= GEMM_MAX_STEP_COLS && ggml_cuda_sm90_available(plan.device_id());
}

static bool gemm_step_claim(ggml_cuda_plan & plan, const int i, const ggml_cuda_products & products) {
    if (products.is_quicker_upstream(plan.device().cc)) {
        return false;
    }
    return ggml_cuda_gemm_claim(plan, i, products, gemm_step_select(ggml_nrows(products.input())), {gemm_step_takes, gemm_step_claim});
}

static bool gemm_step_enabled() {
    static const bool enabled = !ggml_cuda_legacy("GGML_CUDA_GEMM_STEP_LEGACY");
    return enabled;
}

ggml_cuda_pass ggml_cuda_gemm_step_gated_pass() {
    const auto match = [](ggml_cuda_plan & plan, const int i) { ggml_cuda_match_gated(plan, i, {gemm_step_takes, gemm_step_claim}); };
    return {GGML_CUDA_PASS_GEMM_GATED, GGML_OP_GLU, gemm_step_enabled, match, nullptr};
}

ggml_cuda_pass ggml_cuda_gemm_step_pass() {
    const auto match = [](ggml_cuda_plan & plan, const int i) { ggml_cuda_gemm_match(plan, i, {gemm_step_takes, gemm_step_claim}); };
    return {GGML_CUDA_PASS_GEMM, GGML_OP_MUL_MAT, gemm_step_enabled, match, ggml_cuda_gemm_arrange};
}
