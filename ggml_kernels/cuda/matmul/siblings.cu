#include "siblings.cuh"

#include "matvec.cuh"
#include "matvec-kernel.cuh"
#include "ggml-cuda/device/toggle.cuh"

// Mat-vecs that share an input, such as Q, K and V.
template <bool one_column>
MATVEC_LAUNCH_BOUNDS(one_column)
static __global__ void matvec_siblings(const matvec_args args) {
    matvec_block<one_column, /*siblings =*/ true>(args);
}

static matvec_kernel siblings_kernel(const int ncols) {
    return ncols == 1 ? matvec_siblings<true> : matvec_siblings<false>;
}

static bool siblings_claim(ggml_cuda_plan & plan, const int i, const ggml_cuda_products & products) {
    return ggml_cuda_matvec_claim(plan, i, products, siblings_kernel);
}

static void siblings_match(ggml_cuda_plan & plan, const int i) {
    ggml_cuda_match_siblings(plan, i, {ggml_cuda_matvec_takes, siblings_claim});
}

static void siblings_arrange(const ggml_cuda_graph_layout & graph, const int i) {
    if (ampere_mma_available(graph.cc)) {
        ggml_cuda_arrange_siblings(graph, i);
    }
}

static bool siblings_enabled() {
    static const bool enabled = ggml_cuda_matvec_enabled() && !ggml_cuda_legacy("GGML_CUDA_SIBLINGS_LEGACY");
    return enabled;
}

ggml_cuda_pass ggml_cuda_matvec_siblings_pass() {
    return {GGML_CUDA_PASS_MATVEC_GROUP, GGML_OP_MUL_MAT, siblings_enabled, siblings_match, siblings_arrange};
}
