#pragma once

// Finds the nodes of a layer of experts, as build_moe_ffn and its callers make them. Nothing here depends on the batch size or on addresses.

#include "ggml-cuda/matmul/experts.cuh"

static bool moe_is_vector(const ggml_tensor * t, const int64_t ne0) {
    return ggml_cuda_is_packed_f32(t) && ggml_is_vector(t) && t->ne[0] == ne0;
}

static bool moe_is_scale(const ggml_tensor * t) {
    return t->op == GGML_OP_SCALE && ggml_get_op_params_f32(t, 1) == 0.0f;
}

static bool moe_is_softmax(const ggml_tensor * t) {
    return t->op == GGML_OP_SOFT_MAX && !t->src[1] && !t->src[2] && ggml_get_op_params_f32(t, 0) == 1.0f;
}

// Whether t is the product of F32 weights with these columns.
static bool moe_is_projection(const ggml_tensor * t, const ggml_tensor * columns) {
    return t->op == GGML_OP_MUL_MAT && ggml_cuda_is_packed_f32(t->src[0]) && ggml_is_matrix(t->src[0]) && t->src[0]->ne[0] == columns->ne[0] &&
           ggml_get_op_params_i32(t, 1) == GGML_HINT_NONE && ggml_cuda_skip_reshapes(t->src[1]) == ggml_cuda_skip_reshapes(columns);
}

// The other operand of an ADD of t and a tensor of its shape, or nullptr.
static const ggml_tensor * moe_summand(const ggml_tensor * add, const ggml_tensor * t) {
    const ggml_tensor * other = add && add->op == GGML_OP_ADD && (add->src[0] == t) != (add->src[1] == t) ? add->src[add->src[0] == t] : nullptr;
    return other && ggml_are_same_shape(other, t) && ggml_cuda_is_packed_f32(other) && ggml_cuda_is_packed_f32(add) ? other : nullptr;
}

static const ggml_tensor * moe_reader(const ggml_cuda_graph_query & graph, const ggml_tensor * t, const int i) {
    const int position = graph.find(t, i);
    const int reader   = position < 0 ? -1 : graph.sole_reader(position);
    return reader < 0 ? nullptr : graph.node(reader);
}

// From the input to the weighted sum of the chosen experts.
struct moe_experts {
    ggml_cuda_tensors nodes;

    const ggml_tensor * input = nullptr;
    const ggml_tensor * ids   = nullptr;
    const ggml_tensor * weights;
    const ggml_tensor * sum;
    experts_product     gated;
    experts_product     down;

    // Takes an operand of the GLU: a product or half of one, with or without a bias.
    bool take_operand(const ggml_tensor * t) {
        experts_matrix m = {nullptr, nullptr, 0, t->ne[0]};
        if (t->op == GGML_OP_VIEW) {
            const ggml_tensor * whole = t->src[0];
            if (whole->view_src || !ggml_are_same_stride(t, whole) || !std::equal(t->ne + 1, t->ne + 4, whole->ne + 1) || t->view_offs + t->ne[0]*t->nb[0] > t->nb[1]) {
                return false;
            }
            m.first = t->view_offs/sizeof(float);
            t       = whole;
        }
        const auto take = [&] {
            if (!ggml_cuda_contains(nodes, t)) {
                nodes.push_back(t);
            }
        };
        if (t->op == GGML_OP_ADD_ID && is_bias(t)) {
            take();
            m.bias = t->src[1];
            t      = t->src[0];
        }
        if (!ggml_cuda_is_experts_product(t) || t->src[2] != ids || t->src[1]->ne[1] != 1 || (input && t->src[1] != input) ||
                t->src[0]->ne[2] != down.matrices[0].weights->ne[2]) {
            return false;
        }
        take();
        input     = t->src[1];
        m.weights = t->src[0];
        gated.matrices.push_back(m);
        return true;
    }

    bool is_bias(const ggml_tensor * add_id) const {
        return add_id->src[2] == ids && ggml_cuda_is_packed_f32(add_id->src[1]);
    }
};

// A block has one format, and one stride for up and gate.
static bool moe_is_pair(const ggml_tensor * up, const ggml_tensor * gate) {
    return up->type == gate->type && ggml_are_same_shape(up, gate) && ggml_are_same_stride(up, gate);
}

// The ADDs of the slots of t, one after the other. Returns the last, or nullptr.
static const ggml_tensor * moe_take_sum(const ggml_cuda_graph_query & graph, const int i, const ggml_tensor * t, ggml_cuda_tensors & nodes) {
    const auto is_slot = [&](const ggml_tensor * view, const int64_t slot) {
        return view->op == GGML_OP_VIEW && view->src[0] == t && view->view_offs == slot*t->nb[1] && ggml_is_matrix(view) &&
               view->ne[0] == t->ne[0] && view->ne[1] == t->ne[2] && view->nb[1] == t->nb[2];
    };
    const int              position = graph.find(t, i);
    const std::vector<int> adds     = position < 0 ? std::vector<int>() : graph.readers(position).value_or(std::vector<int>());

    const ggml_tensor * sum = nullptr;
    for (size_t k = 0; k < adds.size() && (int64_t) adds.size() + 1 == t->ne[1]; ++k) {
        const ggml_tensor * add = graph.node(adds[k]);
        if (add->op != GGML_OP_ADD || !(sum ? add->src[0] == sum : is_slot(add->src[0], 0)) || !is_slot(add->src[1], k + 1) || !ggml_cuda_is_packed_f32(add)) {
            return nullptr;
        }
        nodes.push_back(sum = add);
    }
    return sum;
}

// Node i is the down product.
static std::optional<moe_experts> moe_find_experts(const ggml_cuda_graph_query & graph, const int i) {
    const ggml_tensor * t = graph.node(i);
    if (!ggml_cuda_is_experts_product(t) || !ggml_cuda_is_split_glu(t->src[1]) || t->ne[0] % 4 != 0) {
        return std::nullopt;
    }
    const ggml_tensor * glu = t->src[1];

    moe_experts e;
    e.nodes = {t, glu};
    e.ids   = t->src[2];
    e.gated = {{}, glu};
    e.down  = {{{t->src[0], nullptr, 0, t->ne[0]}}};
    if (!e.take_operand(glu->src[1]) || !e.take_operand(glu->src[0]) || !moe_is_pair(e.gated.matrices[0].weights, e.gated.matrices[1].weights)) {
        return std::nullopt;
    }

    const ggml_tensor * next = moe_reader(graph, t, i);
    if (next && next->op == GGML_OP_ADD_ID && next->src[0] == t && e.is_bias(next)) {
        e.down.matrices[0].bias = next->src[1];
        e.nodes.push_back(t = next);
        next = moe_reader(graph, t, i);
    }
    if (!next || next->op != GGML_OP_MUL || next->src[0] != t || !ggml_cuda_is_packed_f32(next->src[1]) ||
            next->src[1]->ne[0] != 1 || !std::equal(t->ne + 1, t->ne + 4, next->src[1]->ne + 1)) {
        return std::nullopt;
    }
    e.nodes.push_back(next);
    e.weights = next->src[1];
    e.sum     = moe_take_sum(graph, i, next, e.nodes);
    return e.sum ? std::optional(std::move(e)) : std::nullopt;
}

// From the logits to the ids and weights.
struct moe_router {
    ggml_cuda_tensors nodes;

    const ggml_tensor * logits;
    const ggml_tensor * bias           = nullptr;
    const ggml_tensor * selection_bias = nullptr;
    experts_router      args           = {}; // the steps alone
};

static std::optional<moe_router> moe_find_router(const moe_experts & e) {
    const int64_t n_experts = e.down.matrices[0].weights->ne[2];

    moe_router r;
    r.args.scale = 1.0f;

    const ggml_tensor * t = ggml_cuda_skip_reshapes(e.weights);
    const auto take = [&] {
        r.nodes.push_back(t);
        t = ggml_cuda_skip_reshapes(t->src[0]);
    };

    if (moe_is_scale(t)) {
        r.args.scale = ggml_get_op_params_f32(t, 0);
        take();
    }
    if (t->op == GGML_OP_DIV && t->ne[0] == e.ids->ne[0]) {
        const ggml_tensor * clamp = t->src[1];
        if (clamp->op != GGML_OP_CLAMP || ggml_get_op_params_f32(clamp, 1) != INFINITY || clamp->src[0]->op != GGML_OP_SUM_ROWS || clamp->src[0]->src[0] != t->src[0]) {
            return std::nullopt;
        }
        r.args.normalize = true;
        r.args.min_sum   = ggml_get_op_params_f32(clamp, 0);
        r.nodes.insert(r.nodes.end(), {clamp, clamp->src[0]});
        take();
    }
    if (moe_is_softmax(t) && t->ne[0] == e.ids->ne[0]) {
        r.args.softmax = true;
        take();
    }

    const ggml_tensor * sort = e.ids->op == GGML_OP_VIEW && e.ids->view_offs == 0 ? e.ids->src[0] : nullptr;
    if (t->op != GGML_OP_GET_ROWS || t->src[1] != e.ids || t->src[0]->ne[1] != n_experts || !sort || sort->op != GGML_OP_ARGSORT ||
            ggml_get_op_params_i32(sort, 0) != GGML_SORT_ORDER_DESC || sort->ne[0] != n_experts || ggml_nrows(sort) != e.ids->ne[1] || e.ids->nb[1] != sort->nb[1]) {
        return std::nullopt;
    }
    take();
    r.nodes.push_back(sort);

    if (const ggml_tensor * ranked = sort->src[0]; ranked != t) {
        if (ranked->op != GGML_OP_ADD || ranked->src[0] != t || !moe_is_vector(ranked->src[1], n_experts)) {
            return std::nullopt;
        }
        r.selection_bias = ranked->src[1];
        r.nodes.push_back(ranked);
    }
    if (moe_is_softmax(t) || ggml_cuda_is_unary(t, GGML_UNARY_OP_SIGMOID)) {
        r.args.score = t->op == GGML_OP_SOFT_MAX ? EXPERTS_SCORE_SOFTMAX : EXPERTS_SCORE_SIGMOID;
        take();
    }
    if (t->op == GGML_OP_ADD && t->src[1]->op == GGML_OP_NONE && moe_is_vector(t->src[1], n_experts)) {
        r.bias = t->src[1];
        take();
    }
    r.logits = t;
    return ggml_cuda_is_packed_f32(t) && t->ne[0] == n_experts ? std::optional(std::move(r)) : std::nullopt;
}

// An expert of the same size that all tokens take, and its ADD to the others.
struct moe_shared {
    ggml_cuda_tensors nodes;

    const ggml_tensor * add;
    const ggml_tensor * gate = nullptr; // the row of its weight
    const ggml_tensor * matrices[3];    // up, gate and down
};

static std::optional<moe_shared> moe_find_shared(const ggml_cuda_graph_query & graph, const int i, const moe_experts & e) {
    moe_shared s;
    s.add = moe_reader(graph, e.sum, i);

    const ggml_tensor * t = moe_summand(s.add, e.sum);
    if (t && t->op == GGML_OP_MUL && ggml_cuda_is_unary(t->src[1], GGML_UNARY_OP_SIGMOID) && t->src[1]->ne[0] == 1 && moe_is_projection(t->src[1]->src[0], e.input)) {
        s.nodes = {t, t->src[1], t->src[1]->src[0]};
        s.gate  = t->src[1]->src[0]->src[0];
        t       = t->src[0];
    }
    if (!t || !ggml_cuda_is_product(t) || !ggml_cuda_is_split_glu(t->src[1])) {
        return std::nullopt;
    }
    const ggml_tensor * glu = t->src[1];

    const auto reads_input = [&](const ggml_tensor * product) {
        return ggml_cuda_is_product(product) && product->src[1]->ne[0] == e.input->ne[0] && ggml_cuda_skip_reshapes(product->src[1]) == ggml_cuda_skip_reshapes(e.input);
    };
    if (glu->ne[0] != e.gated.rows() || memcmp(glu->op_params, e.gated.glu->op_params, GGML_MAX_OP_PARAMS) != 0 || glu->src[0] == glu->src[1] ||
            !reads_input(glu->src[0]) || !reads_input(glu->src[1]) || !moe_is_pair(glu->src[1]->src[0], glu->src[0]->src[0])) {
        return std::nullopt;
    }
    s.nodes.insert(s.nodes.end(), {s.add, t, glu, glu->src[0], glu->src[1]});
    s.matrices[0] = glu->src[1]->src[0];
    s.matrices[1] = glu->src[0]->src[0];
    s.matrices[2] = t->src[0];
    return s;
}

// What follows the sum: a scale and a residual, each optional.
struct moe_tail {
    ggml_cuda_tensors nodes;

    const ggml_tensor * result;
    const ggml_tensor * residual = nullptr;
    float               scale    = 1.0f;

    moe_tail(const ggml_cuda_graph_query & graph, const int i, const ggml_tensor * sum) : result(sum) {
        if (const ggml_tensor * t = moe_reader(graph, result, i); t && moe_is_scale(t) && t->src[0] == result && !t->view_src) {
            scale = ggml_get_op_params_f32(t, 0);
            nodes.push_back(result = t);
        }
        if (const ggml_tensor * t = moe_reader(graph, result, i); t && !t->view_src && (residual = moe_summand(t, result))) {
            nodes.push_back(result = t);
        }
    }
};

// The RMS norm, with or without a weight, that makes the input.
struct moe_norm {
    ggml_cuda_tensors nodes; // empty if there is none

    const ggml_tensor * x      = nullptr;
    const ggml_tensor * weight = nullptr;

    explicit moe_norm(const ggml_tensor * input) {
        const ggml_tensor * t    = ggml_cuda_skip_reshapes(input);
        const ggml_tensor * norm = t->op == GGML_OP_MUL && moe_is_vector(t->src[1], input->ne[0]) ? t->src[0] : t;
        if (norm->op == GGML_OP_RMS_NORM && norm->ne[0] == input->ne[0] && ggml_cuda_is_packed_f32(norm->src[0])) {
            nodes  = norm == t ? ggml_cuda_tensors{norm} : ggml_cuda_tensors{norm, t};
            x      = norm->src[0];
            weight = norm == t ? nullptr : t->src[1];
        }
    }
};
