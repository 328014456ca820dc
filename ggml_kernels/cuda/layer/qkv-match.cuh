#pragma once

// Finds the nodes between the projections of an attention layer and its operands. Nothing here depends on the batch size or on addresses.

#include "ggml-cuda/fwht.cuh"
#include "ggml-cuda/plan/graph-query.cuh"
#include "qkv-kernel.cuh"

#include <array>

// The nodes of one of Q, K and V, as far as they are stages of the kernel.
struct qkv_chain {
    ggml_cuda_tensors nodes; // from the last to the first

    const ggml_tensor * transform = nullptr;
    const ggml_tensor * scale     = nullptr;
    const ggml_tensor * rope      = nullptr;
    const ggml_tensor * weight    = nullptr;
    const ggml_tensor * norm      = nullptr;
    const ggml_tensor * bias      = nullptr;
    const ggml_tensor * x         = nullptr;
};

// Q, K and V. A chain with no nodes is left to the backend.
using qkv_layer = std::array<qkv_chain, QKV_PARTS>;

static bool qkv_is_transform(const ggml_tensor * t) {
    const int64_t n = t->ne[0];
    return t->op == GGML_OP_MUL_MAT && ggml_cuda_op_mul_mat_use_fwht(t) && t->src[1]->type == GGML_TYPE_F32 && n >= 4 && (n & (n - 1)) == 0;
}

static bool qkv_is_scale(const ggml_tensor * t) {
    return t->op == GGML_OP_SCALE && ggml_get_op_params_f32(t, 1) == 0.0f;
}

static bool qkv_is_vector(const ggml_tensor * t, const int64_t ne0) {
    return ggml_cuda_is_packed_f32(t) && ggml_is_vector(t) && t->ne[0] == ne0;
}

static bool qkv_same_rotation(const ggml_tensor * a, const ggml_tensor * b) {
    return a->ne[0] == b->ne[0] && a->ne[2] == b->ne[2] && a->ne[3] == b->ne[3] && a->src[1] == b->src[1] && a->src[2] == b->src[2] &&
           memcmp(a->op_params, b->op_params, GGML_MAX_OP_PARAMS) == 0;
}

// Whether the kernel can do this SET_ROWS, for heads like those of the ROPE. The transposed V of attention without FLASH_ATTN_EXT is not one.
static bool qkv_is_store(const ggml_tensor * t, const ggml_tensor * rope) {
    const ggml_tensor * values = t->src[0];
    const ggml_tensor * rows   = t->src[1];

    return (t->type == GGML_TYPE_F16 || t->type == GGML_TYPE_F32 || (t->type == GGML_TYPE_Q8_0 && rope->ne[0] % QK8_0 == 0)) &&
           ggml_is_matrix(values) && values->ne[1] == rope->ne[2] && rows->type == GGML_TYPE_I64 && ggml_is_contiguous(rows);
}

// Walks back from the tensor end, which the store reads if there is one. Only the last node is written, so any other with a second reader ends the walk.
static qkv_chain qkv_walk(const ggml_cuda_graph_query & graph, const int i, const ggml_tensor * rope, const ggml_tensor * end, const ggml_tensor * store) {
    const int64_t head_size = rope->ne[0];
    const int64_t n_tokens  = rope->ne[2];

    qkv_chain chain;
    chain.x = end;
    if (store) {
        chain.nodes = {store};
    }

    const auto next = [&] { return ggml_cuda_skip_reshapes(chain.x); };
    const auto take = [&](const ggml_tensor * t, const ggml_tensor * x) {
        const int j = ggml_cuda_is_packed_f32(t) && !t->view_src && x->type == GGML_TYPE_F32 ? graph.find(t, i) : -1;
        if (j < 0 || (!chain.nodes.empty() && graph.escapes(j, chain.nodes))) {
            return false;
        }
        chain.nodes.push_back(t);
        chain.x = x;
        return true;
    };

    if (const ggml_tensor * t = next(); qkv_is_transform(t) && head_size % t->ne[0] == 0 && take(t, t->src[1])) {
        chain.transform = t;

        // The V of a fused projection is copied first.
        if (t = next(); t->op == GGML_OP_CONT && t->src[0]->ne[0] == head_size && t->src[0]->nb[0] == sizeof(float)) {
            take(t, t->src[0]);
        }
    }
    if (const ggml_tensor * t = next(); qkv_is_scale(t) && take(t, t->src[0])) {
        chain.scale = t;
    }
    if (const ggml_tensor * t = next(); t->op == GGML_OP_ROPE && qkv_same_rotation(t, rope) && take(t, t->src[0])) {
        chain.rope = t;
    }
    if (const ggml_tensor * t = next(); t->op == GGML_OP_MUL && t->ne[0] == head_size && qkv_is_vector(t->src[1], head_size) && take(t, t->src[0])) {
        chain.weight = t->src[1];
    }
    if (const ggml_tensor * t = next(); t->op == GGML_OP_RMS_NORM && t->ne[0] == head_size && take(t, t->src[0])) {
        chain.norm = t;
    }

    // At one token the sum with an adapter's product has the shape of a bias too.
    if (const ggml_tensor * t = next(); t->op == GGML_OP_ADD && t->src[1]->op == GGML_OP_NONE && ggml_nrows(t) == n_tokens &&
            qkv_is_vector(t->src[1], t->ne[0]) && take(t, t->src[0])) {
        chain.bias = t->src[1];
    }
    return chain;
}

// The ROPE behind the values of a SET_ROWS, or nullptr.
static const ggml_tensor * qkv_rope_before(const ggml_tensor * store) {
    const ggml_tensor * t = ggml_cuda_skip_reshapes(store->src[0]);
    t = qkv_is_transform(t) ? ggml_cuda_skip_reshapes(t->src[1]) : t;
    t = qkv_is_scale(t)     ? ggml_cuda_skip_reshapes(t->src[0]) : t;
    return t->op == GGML_OP_ROPE && t->ne[0] <= QKV_MAX_HEAD && t->ne[0] % 4 == 0 && qkv_rope_is_covered(t) ? t : nullptr;
}

// The nearest position from i in the direction step whose node is a SET_ROWS, attention, or a ROPE other than this one. -1 if there is none.
static int qkv_neighbor(const ggml_cuda_graph_query & graph, const int i, const int step, const ggml_tensor * rope) {
    for (int j = i + step; j >= 0 && j < graph.size() && abs(j - i) < graph.reach; j += step) {
        const ggml_op op = graph.node(j)->op;
        if (op == GGML_OP_SET_ROWS || op == GGML_OP_FLASH_ATTN_EXT || op == GGML_OP_SOFT_MAX || (op == GGML_OP_ROPE && graph.node(j) != rope)) {
            return j;
        }
    }
    return -1;
}

// Matches the layer whose K is stored at position i. Where a store is not taken, the chain ends in the floats that it reads.
static std::optional<qkv_layer> qkv_find(const ggml_cuda_graph_query & graph, const int i, const bool with_stores) {
    const ggml_tensor * k_store = graph.node(i);
    const ggml_tensor * rope    = qkv_rope_before(k_store);
    if (!rope) {
        return std::nullopt;
    }

    qkv_layer layer;
    auto & [q, k, v] = layer;

    const bool stores_k = with_stores && qkv_is_store(k_store, rope);
    if (k = qkv_walk(graph, i, rope, k_store->src[0], stores_k ? k_store : nullptr); !k.rope) {
        return std::nullopt;
    }

    // The launch has to come before a store that it leaves out, so it cannot take a later one.
    if (const int j = qkv_neighbor(graph, i, 1, rope); j >= 0 && graph.node(j)->op == GGML_OP_SET_ROWS) {
        const ggml_tensor * v_store = graph.node(j);
        v = qkv_walk(graph, i, rope, v_store->src[0], stores_k && qkv_is_store(v_store, rope) ? v_store : nullptr);
    }

    if (int j = qkv_neighbor(graph, i, -1, rope); j >= 0 && graph.node(j)->op == GGML_OP_ROPE) {
        for (const auto is_stage : {qkv_is_scale, qkv_is_transform}) {
            const int reader = graph.sole_reader(j);
            j = reader >= 0 && reader < i && is_stage(graph.node(reader)) ? reader : j;
        }
        q = qkv_walk(graph, i, rope, graph.node(j), nullptr);
    }
    return layer;
}
