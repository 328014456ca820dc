#pragma once

// Finds the ADD of a residual in front of a norm, with the norm of its other operand and the GET_ROWS of a last layer.

#include "ggml-cuda/plan/graph-query.cuh"
#include "prep-residual-kernel.cuh"

// One operand of the ADD: the rows of x, or those that ids name.
struct prep_summand {
    const ggml_tensor * x   = nullptr;
    const ggml_tensor * ids = nullptr;
};

struct prep_residual {
    ggml_cuda_tensors nodes; // empty if there is no such ADD

    const ggml_tensor * add    = nullptr;
    const ggml_tensor * norm   = nullptr;
    const ggml_tensor * weight = nullptr;
    prep_summand        branch;
    prep_summand        residual;

    ggml_cuda_tensors inputs() const { return {branch.x, branch.ids, residual.x, residual.ids, weight}; }
};

// Walks back from add, the input of a norm near position i. Only the sum can be written out, so the walk stops at any other node with a second reader.
static prep_residual prep_residual_walk(const ggml_cuda_graph_query & graph, const int i, const ggml_tensor * add) {
    prep_residual chain;

    const auto take = [&](const ggml_tensor * t, const ggml_op op) {
        const int j = t->op == op && ggml_cuda_is_packed_f32(t) && !t->view_src && t->src[0]->type == GGML_TYPE_F32 ? graph.find(t, i) : -1;
        if (j < 0 || (t != add && graph.escapes(j, chain.nodes))) {
            return false;
        }
        chain.nodes.push_back(t);
        return true;
    };
    const auto summand = [&](const ggml_tensor * t) {
        const bool chosen = t->op == GGML_OP_GET_ROWS && ggml_is_vector(t->src[1]) && ggml_is_contiguous(t->src[1]) && take(t, GGML_OP_GET_ROWS);
        return chosen ? prep_summand{t->src[0], t->src[1]} : prep_summand{t, nullptr};
    };

    if (add->ne[0] > PREP_RESIDUAL_MAX_TILES*PREP_TILE || !take(add, GGML_OP_ADD)) {
        return chain;
    }
    chain.add = add;

    const ggml_tensor * t = add->src[0];
    if (t->op == GGML_OP_MUL && t->src[0]->op == GGML_OP_RMS_NORM && ggml_cuda_is_packed_f32(t->src[1]) && ggml_is_vector(t->src[1]) &&
            t->src[1]->ne[0] == t->ne[0] && take(t, GGML_OP_MUL)) {
        chain.weight = t->src[1];
        t            = t->src[0];
    }
    if (take(t, GGML_OP_RMS_NORM)) {
        chain.norm = t;
        t          = t->src[0];
    }
    chain.branch   = summand(t);
    chain.residual = summand(add->src[1]);
    return chain;
}

// Describes an operand of add, if the kernel can load it four values at a time. A single row serves every column, so its ids are not read.
static bool prep_residual_describe(const prep_summand & summand, const ggml_tensor * add, prep_columns & columns) {
    const ggml_tensor * x = summand.x;

    const bool   single  = ggml_nrows(x) == 1;
    const size_t nb1     = single ? 0 : x->nb[1];
    const bool   is_even = ggml_is_matrix(x) || ggml_is_contiguous(x);
    const bool   is_full = summand.ids ? summand.ids->ne[0] == ggml_nrows(add) && ggml_is_matrix(add) : single || ggml_are_same_shape(x, add);

    columns = {(const float *) x->data, (int64_t) (nb1 / sizeof(float)), summand.ids && !single ? (const int32_t *) summand.ids->data : nullptr};
    return x->type == GGML_TYPE_F32 && x->ne[0] == add->ne[0] && x->nb[0] == sizeof(float) && is_even && is_full &&
           x->ne[0] % 4 == 0 && ((uintptr_t) x->data | nb1) % sizeof(float4) == 0;
}

// The arguments for a chain whose later nodes are described by the arguments of the plain kernel.
static std::optional<prep_residual_args> prep_residual_describe(const prep_residual & chain, const prep_args & norm) {
    prep_residual_args args = {};
    args.ne0              = norm.ne0;
    args.branch_has_norm  = chain.norm != nullptr;
    args.branch_eps       = chain.norm ? ggml_get_op_params_f32(chain.norm, 0) : 0.0f;
    args.branch_weight    = chain.weight ? (const float *) chain.weight->data : nullptr;
    args.eps              = norm.eps;
    args.weight           = norm.weight;
    args.constant_vectors = norm.constant_vectors && (!chain.weight || ggml_cuda_is_constant(chain.weight));
    args.input            = norm.value;

    const bool loadable = prep_residual_describe(chain.branch, chain.add, args.branch) && prep_residual_describe(chain.residual, chain.add, args.residual) &&
        (uintptr_t) args.branch_weight % sizeof(float4) == 0;
    return loadable ? std::optional(args) : std::nullopt;
}

// The kernel for columns of this many tiles.
template <int most = PREP_RESIDUAL_MAX_TILES>
static auto prep_residual_select(const int tiles) -> void (*)(prep_residual_args) {
    if constexpr (most > 2) {
        if (tiles <= most - 2) {
            return prep_residual_select<most - 2>(tiles);
        }
    }
    return prep_activations_residual<most>;
}
