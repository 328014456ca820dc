#include "products.cuh"

#include "ggml-cuda/device/launch.cuh"
#include "ggml-cuda/mmq-few.cuh"
#include "ggml-cuda/mmvq.cuh"
#include "ggml-cuda/plan/declined.cuh"
#include "ggml-cuda/quant/formats.cuh"

#include <utility>

ggml_cuda_fusion ggml_cuda_products::fusion() const {
    ggml_cuda_fusion fusion;
    for (const ggml_cuda_product & p : all) {
        fusion.inputs.push_back(p.bias);
        fusion.nodes.push_back(p.mul_mat);
        if (p.add) {
            fusion.nodes.push_back(p.add);
        }
        if (!glu) {
            fusion.outputs.push_back(p.result());
        }
    }
    if (glu) {
        fusion.nodes.push_back(glu);
        fusion.outputs.push_back(glu);
    }
    fusion.may_alias = [this](const ggml_tensor * output, const ggml_tensor * input) {
        return std::all_of(all.begin(), all.end(), [&](const ggml_cuda_product & p) {
            const bool in_place = output == p.add && input->data == output->data && ggml_are_same_shape(input, output);
            return input != p.weights() && (input != p.bias || in_place);
        });
    };
    return fusion;
}

ggml_cuda_shared_input * ggml_cuda_products::share_input(ggml_cuda_plan & plan, const ggml_cuda_columns_layout layout, const int position) const {
    ggml_cuda_shared_input * copy = plan.share_input(input(), layout, position);
    for (const ggml_cuda_product & p : all) {
        copy->readers.push_back(p.mul_mat);
    }
    return copy;
}

// Upstream's kernels for a few columns start sooner, which decides a small product. The sizes were measured on an H100.
bool ggml_cuda_products::is_quicker_upstream(const int cc) const {
    const ggml_op before = ggml_cuda_skip_views(input())->op;
    if (all.size() > 1 || all[0].add || before == GGML_OP_RMS_NORM || before == GGML_OP_MUL || before == GGML_OP_GLU || before == GGML_OP_MUL_MAT) {
        return false;
    }
    const int64_t size  = ggml_nelements(all[0].weights());
    const int64_t ncols = ggml_nrows(input());

    if (ggml_cuda_should_use_mmq_few(all[0].weights(), input(), nullptr, cc)) {
        return size < 1 << 25 || (ncols > 4 && ncols <= 8);
    }
    // Upstream's mat-vec aborts on some strides.
    return size < 1 << 24 && ncols > 1 && ncols <= MMVQ_MAX_BATCH_SIZE && ggml_is_contiguous(input());
}

bool ggml_cuda_products::have_constant_weights() const {
    return std::all_of(all.begin(), all.end(), [](const ggml_cuda_product & p) { return ggml_cuda_is_constant(p.weights()); });
}

// Siblings lie near each other in a model's buffer.
ggml_cuda_weights ggml_cuda_products::window(const size_t max_bytes) const {
    ggml_cuda_weights window = {};
    for (const ggml_cuda_product & p : all) {
        window = window.joined({(const char *) p.weights()->data, ggml_nbytes(p.weights())}, max_bytes);
    }
    return have_constant_weights() ? window : ggml_cuda_weights{};
}

bool ggml_cuda_has_format(const ggml_tensor * x) {
    return quant_layout_of(x->type).block_bytes > 0 && ggml_is_contiguous_rows(x) &&
           x->ne[0] > 0 && x->ne[0] <= (1 << 24) && x->nb[1] <= INT_MAX/16 && x->ne[1] <= INT_MAX/2;
}

bool ggml_cuda_is_product(const ggml_tensor * node) {
    return node->op == GGML_OP_MUL_MAT && ggml_cuda_has_format(node->src[0]) && ggml_is_matrix(node->src[0]) &&
           node->src[1]->type == GGML_TYPE_F32 && node->type == GGML_TYPE_F32;
}

bool ggml_cuda_has_aligned_blocks(const ggml_tensor * x) {
    return quant_alignment((uintptr_t) x->data | x->nb[1] | x->nb[2]) >= quant_alignment(x->nb[0]);
}

bool ggml_cuda_is_split_glu(const ggml_tensor * glu) {
    if (glu->op != GGML_OP_GLU || !glu->src[1] || ggml_get_op_params_i32(glu, 1) || !ggml_cuda_is_packed_f32(glu)) {
        return false;
    }
    switch (ggml_get_glu_op(glu)) {
        case GGML_GLU_OP_SWIGLU:
        case GGML_GLU_OP_GEGLU:
        case GGML_GLU_OP_SWIGLU_CLAMP:
            return true;
        case GGML_GLU_OP_SWIGLU_OAI:
            return ggml_get_op_params_f32(glu, 2) == 1.702f && ggml_get_op_params_f32(glu, 3) == 7.0f;
        default:
            return false;
    }
}

// The product at position i, with its ADD if with_add, if it is free and the kernel takes it.
static std::optional<ggml_cuda_product> find_product(const ggml_cuda_plan & plan, const int i, const bool with_add, const ggml_cuda_product_kernel & kernel) {
    if (!plan.is_free(i) || !ggml_cuda_is_product(plan.node(i)) || !kernel.takes(plan, plan.node(i))) {
        if (ggml_cuda_logs_declined() && plan.is_free(i)) {
            ggml_cuda_decline(plan.node(i), ggml_cuda_is_product(plan.node(i)) ? "no kernel that is on takes so many columns on this card" :
                ggml_cuda_has_format(plan.node(i)->src[0]) ? "the weights are batched, or the input is not F32" : "no kernel has this type of weights");
        }
        return std::nullopt;
    }
    const ggml_tensor * dst = plan.node(i);
    const ggml_tensor * y   = dst->src[1];

    const bool even_columns = ggml_is_contiguous(y) || (ggml_is_matrix(y) && ggml_is_contiguous_rows(y));
    if (!even_columns || !ggml_cuda_has_aligned_blocks(dst->src[0]) || !ggml_is_contiguous(dst)) {
        ggml_cuda_decline(dst, "an operand is strided or misaligned");
        return std::nullopt;
    }

    if (const int j = with_add ? plan.sole_reader(i) : -1; plan.is_free(j) && plan.node(j)->op == GGML_OP_ADD) {
        const ggml_tensor * add  = plan.node(j);
        const ggml_tensor * bias = add->src[add->src[0] == dst];

        const bool fits = ggml_are_same_shape(bias, dst) || (ggml_is_vector(bias) && bias->ne[0] == dst->ne[0]);
        if ((add->src[0] == dst || add->src[1] == dst) && fits && ggml_are_same_shape(add, dst) &&
                ggml_cuda_is_packed_f32(bias) && ggml_cuda_is_packed_f32(add)) {
            return ggml_cuda_product{dst, add, bias};
        }
    }
    return ggml_cuda_product{dst};
}

void ggml_cuda_match_product(ggml_cuda_plan & plan, const int i, const ggml_cuda_product_kernel & kernel) {
    for (const bool with_add : {true, false}) {
        const auto product = find_product(plan, i, with_add, kernel);
        if (!product || kernel.claim(plan, i, {{*product}})) {
            return;
        }
    }
}

// The product whose result is t, near position i.
static std::optional<ggml_cuda_product> product_of(const ggml_cuda_plan & plan, const ggml_tensor * t, const int i, const ggml_cuda_product_kernel & kernel) {
    const bool with_add = t->op == GGML_OP_ADD;
    const ggml_tensor * mul_mat = with_add ? t->src[t->src[0]->op != GGML_OP_MUL_MAT] : t;
    if (!ggml_cuda_is_product(mul_mat)) {
        return std::nullopt;
    }
    const auto product = find_product(plan, plan.find(mul_mat, i), with_add, kernel);
    return product && product->result() == t ? product : std::nullopt;
}

void ggml_cuda_match_gated(ggml_cuda_plan & plan, const int i, const ggml_cuda_product_kernel & kernel) {
    const ggml_tensor * glu = plan.node(i);
    if (!plan.is_free(i) || !ggml_cuda_is_split_glu(glu)) {
        return;
    }
    const auto gate = product_of(plan, glu->src[0], i, kernel);
    const auto up   = gate ? product_of(plan, glu->src[1], i, kernel) : std::nullopt;
    if (!up || gate->mul_mat == up->mul_mat || gate->input() != up->input()) {
        return;
    }
    // A block has one format. Any other pair runs as siblings.
    if (gate->weights()->type == up->weights()->type && gate->weights()->nb[1] == up->weights()->nb[1]) {
        kernel.claim(plan, i, {{*up, *gate}, glu});
    }
}

// The positions of the products after node i that share its input.
static std::vector<int> siblings_after(const ggml_cuda_graph_query & graph, const int i) {
    std::vector<int> found;
    for (const int j : graph.later_uses(graph.node(i)->src[1], i)) {
        if (ggml_cuda_is_product(graph.node(j)) && graph.node(j)->src[1] == graph.node(i)->src[1]) {
            found.push_back(j);
        }
    }
    return found;
}

void ggml_cuda_match_siblings(ggml_cuda_plan & plan, const int i, const ggml_cuda_product_kernel & kernel) {
    if (!find_product(plan, i, false, kernel)) {
        return;
    }
    std::vector<int> group = siblings_after(plan, i);
    group.insert(group.begin(), i);

    // An ADD can be too far away to wait for, and a late sibling can come after a reader of an early one.
    for (const bool with_add : {true, false}) {
        ggml_cuda_products products;
        for (const int j : group) {
            // A residual is too late to wait for, unlike a bias.
            if (const auto product = find_product(plan, j, with_add, kernel); product && products.all.size() < GGML_CUDA_MAX_SIBLINGS) {
                products.all.push_back(product->bias && product->bias->op != GGML_OP_NONE ? ggml_cuda_product{product->mul_mat} : *product);
            }
        }
        for (; products.all.size() > 1; products.all.pop_back()) {
            if (kernel.claim(plan, i, products)) {
                return;
            }
        }
    }
}

// The position after node i and the ADD of its bias, which must stay next to it for the backend's own fusions.
static int after_bias(const ggml_cuda_graph_layout & graph, const int i) {
    const ggml_tensor * next = i + 1 < graph.size() ? graph.node(i + 1) : nullptr;
    return next && next->op == GGML_OP_ADD && next->src[0] == graph.node(i) && next->src[1]->op == GGML_OP_NONE && !next->view_src ? i + 2 : i + 1;
}

void ggml_cuda_arrange_siblings(const ggml_cuda_graph_layout & graph, const int i) {
    if (!ggml_cuda_is_product(graph.node(i))) {
        return;
    }
    const std::vector<int> later = siblings_after(graph, i);
    if (later.empty() || graph.node(later[0])->src[0]->op != GGML_OP_NONE) {
        return;
    }
    const int from = later[0];
    const int end  = after_bias(graph, from);
    const int to   = after_bias(graph, i);

    for (int k = from; k < end; ++k) {
        if (!graph.hoist(k, to + k - from)) {
            return;
        }
    }
}

std::vector<ggml_cuda_weights> ggml_cuda_next_weights(const ggml_cuda_plan & plan, const int i, const ggml_tensor * y) {
    std::vector<ggml_cuda_weights> weights;
    const ggml_tensor * input = nullptr;

    for (int j = i + 1; j < std::min(plan.size(), i + plan.reach) && weights.size() < GGML_CUDA_MAX_SIBLINGS; ++j) {
        const ggml_tensor * node = plan.node(j);
        if (!ggml_cuda_is_product(node) || node->src[1] == y) {
            continue;
        }
        if (input && node->src[1] != input) {
            break;
        }
        input = node->src[1];
        if (const ggml_tensor * x = node->src[0]; ggml_cuda_is_constant(x) && (uintptr_t) x->data % 16 == 0 && !ggml_is_empty(x)) {
            weights.push_back({(const char *) x->data, ggml_nbytes(x)});
        }
    }
    return weights;
}

void ggml_cuda_prepare_input(ggml_cuda_shared_input & copy, void (*kernel)(const float *, int, int64_t, ggml_cuda_columns), cudaStream_t stream) {
    if (std::exchange(copy.ready, true)) {
        return;
    }
    const ggml_tensor * x = copy.tensor;

    const dim3 blocks(copy.columns.padded / MATRIX_ROW_PADDING, ggml_nrows(x));
    ggml_cuda_share_sm(kernel);
    ggml_cuda_kernel_launch(kernel, {blocks, dim3(GGML_CUDA_PREPARE_THREADS), 0, stream},
        (const float *) x->data, (int) x->ne[0], ggml_is_contiguous(x) ? x->ne[0] : (int64_t) (x->nb[1] / sizeof(float)), copy.columns);
}
