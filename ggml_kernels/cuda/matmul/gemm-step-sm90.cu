#include "gemm-step.cuh"

#include "gemm.cuh"
#include "gemm-kernel.cuh"
#include "ggml-cuda/device/toggle.cuh"
#include "ggml-cuda/mmq-few.cuh"

// Steps of a few tokens, such as those of parallel slots and of drafts. Expanding the weights takes most of their time.

// Up to one less, the mat-vec is quicker.
static constexpr int GEMM_STEP_MIN_COLS = 5;

// The least of a product with nothing to fuse. Measured on an H100.
static constexpr int GEMM_STEP_BARE_WEIGHTS = 1 << 25;
static constexpr int GEMM_STEP_BARE_COLS    = 9;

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

// A product with nothing to fuse pays for a launch that rounds its input. The few-row MMQ is then quicker for a small matrix, or for the fewest columns.
static bool gemm_step_pays(const ggml_cuda_plan & plan, const ggml_cuda_products & products) {
    const ggml_cuda_product & p = products.all[0];

    const ggml_op before = p.input()->op;
    const bool    fuses  = products.all.size() > 1 || p.add || before == GGML_OP_RMS_NORM || before == GGML_OP_MUL || before == GGML_OP_GLU;

    return fuses || (ggml_nelements(p.weights()) >= GEMM_STEP_BARE_WEIGHTS && ggml_nrows(p.input()) >= GEMM_STEP_BARE_COLS) ||
           !ggml_cuda_should_use_mmq_few(p.weights(), p.input(), nullptr, plan.device().cc);
}

static bool gemm_step_claim(ggml_cuda_plan & plan, const int i, const ggml_cuda_products & products) {
    return gemm_step_pays(plan, products) && ggml_cuda_gemm_claim(plan, i, products, gemm_step_select(ggml_nrows(products.input())), {gemm_step_takes, gemm_step_claim});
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
