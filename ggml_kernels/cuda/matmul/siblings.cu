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

static bool are_siblings(const ggml_tensor * a, const ggml_tensor * b, const int cc) {
    return ggml_cuda_matvec_takes_weights(b, cc) && a->src[1] == b->src[1];
}

// The positions of the mat-vecs after node i that share its input.
static std::vector<int> siblings_after(const ggml_cuda_graph_query & graph, const int i, const int cc) {
    std::vector<int> found;
    for (const int j : graph.later_uses(graph.node(i)->src[1], i)) {
        if (are_siblings(graph.node(i), graph.node(j), cc)) {
            found.push_back(j);
        }
    }
    return found;
}

static void siblings_match(ggml_cuda_plan & plan, const int i) {
    if (!ggml_cuda_matvec_find(plan, i, false)) {
        return;
    }
    std::vector<int> group = siblings_after(plan, i, plan.device().cc);
    group.insert(group.begin(), i);

    // An ADD can be too far away to wait for, and a late sibling can come after a reader of an early one.
    for (const bool with_add : {true, false}) {
        std::vector<ggml_cuda_matvec_product> products;
        for (const int j : group) {
            // A residual is too late to wait for, unlike a bias.
            if (const auto product = ggml_cuda_matvec_find(plan, j, with_add); product && products.size() < MATVEC_MAX_MATRICES) {
                products.push_back(product->bias && product->bias->op != GGML_OP_NONE ? ggml_cuda_matvec_product{product->mul_mat} : *product);
            }
        }
        for (; products.size() > 1; products.pop_back()) {
            if (ggml_cuda_matvec_claim(plan, i, products, nullptr, siblings_kernel)) {
                return;
            }
        }
    }
}

// The position after node i and the ADD of its bias, which must stay next to it for the backend's own fusions.
static int siblings_after_bias(const ggml_cuda_graph_layout & graph, const int i) {
    const ggml_tensor * next = i + 1 < graph.size() ? graph.node(i + 1) : nullptr;
    return next && next->op == GGML_OP_ADD && next->src[0] == graph.node(i) && next->src[1]->op == GGML_OP_NONE && !next->view_src ? i + 2 : i + 1;
}

// Graphs are built depth first, so a sibling such as the gate of a linear-attention layer can come long after the first. Move the next one up.
static void siblings_arrange(const ggml_cuda_graph_layout & graph, const int i) {
    if (!ggml_cuda_matvec_takes_weights(graph.node(i), graph.cc)) {
        return;
    }
    const std::vector<int> later = siblings_after(graph, i, graph.cc);
    if (later.empty() || graph.node(later[0])->src[0]->op != GGML_OP_NONE) {
        return;
    }
    const int from = later[0];
    const int end  = siblings_after_bias(graph, from);
    const int to   = siblings_after_bias(graph, i);

    for (int k = from; k < end; ++k) {
        if (!graph.hoist(k, to + k - from)) {
            return;
        }
    }
}

static bool siblings_enabled() {
    static const bool enabled = ggml_cuda_matvec_enabled() && !ggml_cuda_legacy("GGML_CUDA_SIBLINGS_LEGACY");
    return enabled;
}

ggml_cuda_pass ggml_cuda_matvec_siblings_pass() {
    return {GGML_CUDA_PASS_MATVEC_GROUP, GGML_OP_MUL_MAT, siblings_enabled, siblings_match, siblings_arrange};
}
