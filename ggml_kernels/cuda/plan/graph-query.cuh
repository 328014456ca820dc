#pragma once

// Read-only questions about a graph, for matching patterns whose nodes need not be adjacent.

#include "ggml-impl.h"

#include <algorithm>
#include <optional>
#include <vector>

using ggml_cuda_tensors = std::vector<const ggml_tensor *>;

static inline bool ggml_cuda_contains(const ggml_cuda_tensors & tensors, const ggml_tensor * t) {
    return std::find(tensors.begin(), tensors.end(), t) != tensors.end();
}

// Whether t only gives a new shape to the memory of its first source.
static inline bool ggml_cuda_is_view(const ggml_tensor * t) {
    return t->op != GGML_OP_NONE && ggml_op_is_empty(t->op);
}

// Whether evaluating the node launches anything.
static inline bool ggml_cuda_does_work(const ggml_tensor * node) {
    return !ggml_op_is_empty(node->op) && (node->flags & GGML_TENSOR_FLAG_COMPUTE) && std::count(node->ne, node->ne + GGML_MAX_DIMS, 0) == 0;
}

// Whether no kernel writes t, so that it may be read before the dependent-launch wait.
bool ggml_cuda_is_constant(const ggml_tensor * t);

bool ggml_cuda_is_packed_f32(const ggml_tensor * t);

// Whether signs is an F32 vector that a MUL repeats along the contiguous F32 tensor x, in whole Hadamard transforms of width n.
bool ggml_cuda_are_signs(const ggml_tensor * x, const ggml_tensor * signs, int64_t n);
bool ggml_cuda_is_unary(const ggml_tensor * t, ggml_unary_op op);
bool ggml_cuda_overlap(const ggml_tensor * a, const ggml_tensor * b);

// The tensor behind any number of views.
static inline const ggml_tensor * ggml_cuda_skip_views(const ggml_tensor * t) {
    while (ggml_cuda_is_view(t)) {
        t = t->src[0];
    }
    return t;
}

// The tensor behind the views that keep all of its elements in order.
const ggml_tensor * ggml_cuda_skip_reshapes(const ggml_tensor * t);

// Whether the graph may be a part that ends where an evaluation callback stops, which can then read the last node's operands.
bool ggml_cuda_may_be_partial(const ggml_cgraph * cgraph);

class ggml_cuda_graph_query {
public:
    explicit ggml_cuda_graph_query(const ggml_cgraph * cgraph) : cgraph(cgraph) {}

    int                 size() const            { return cgraph->n_nodes; }
    const ggml_tensor * node(const int i) const { return cgraph->nodes[i]; }

    // The position of t if it is a node near position hint, else -1. Patterns are local, so this bounds the cost of a match.
    int find(const ggml_tensor * t, int hint) const;

    // The positions of the nodes that read node i, directly or through views, in order.
    // Nothing if the value may also be read from outside this graph.
    std::optional<std::vector<int>> readers(int i) const;

    // The positions of the nodes after position i that have t itself as a source. t may be a leaf.
    std::vector<int> later_uses(const ggml_tensor * t, int i) const;

    // The position of the one node that reads node i, else -1.
    int sole_reader(int i) const;

    // Whether the value of node i is needed by anything but the given nodes.
    bool escapes(int i, const ggml_cuda_tensors & nodes) const;

    // Far more than the nodes of one layer.
    static constexpr int reach = 256;

protected:
    const ggml_cgraph * cgraph;
    int                 stop = -1; // the position of a node whose operands the caller may read afterwards

private:
    template <typename Visit>
    bool visit_readers(int i, const Visit & visit) const;
};
