#include "graph-query.cuh"

#include "ggml-backend.h"

#include <climits>

bool ggml_cuda_is_constant(const ggml_tensor * t) {
    t = ggml_cuda_skip_views(t);
    return t->op == GGML_OP_NONE && !(t->flags & GGML_TENSOR_FLAG_PARAM) && t->buffer &&
           ggml_backend_buffer_get_usage(t->buffer) == GGML_BACKEND_BUFFER_USAGE_WEIGHTS;
}

bool ggml_cuda_is_packed_f32(const ggml_tensor * t) {
    return t->type == GGML_TYPE_F32 && ggml_is_contiguous(t);
}

bool ggml_cuda_are_signs(const ggml_tensor * x, const ggml_tensor * signs, const int64_t n) {
    return ggml_cuda_is_packed_f32(x) && ggml_cuda_is_packed_f32(signs) && ggml_is_vector(signs) && signs->ne[0] % n == 0;
}

bool ggml_cuda_is_unary(const ggml_tensor * t, const ggml_unary_op op) {
    return t->op == GGML_OP_UNARY && ggml_get_unary_op(t) == op;
}

bool ggml_cuda_overlap(const ggml_tensor * a, const ggml_tensor * b) {
    const uintptr_t a0 = (uintptr_t) a->data;
    const uintptr_t b0 = (uintptr_t) b->data;
    return a0 < b0 ? b0 < a0 + ggml_nbytes(a) && !ggml_is_empty(b) : a0 < b0 + ggml_nbytes(b) && !ggml_is_empty(a);
}

const ggml_tensor * ggml_cuda_skip_reshapes(const ggml_tensor * t) {
    while (ggml_cuda_is_view(t) && t->view_offs == t->src[0]->view_offs && ggml_nelements(t) == ggml_nelements(t->src[0]) &&
            ggml_is_contiguous(t) && ggml_is_contiguous(t->src[0])) {
        t = t->src[0];
    }
    return t;
}

// Two kinds are known to be whole: a graph as it was built, which has leaves, and a split of the scheduler, which is a view with an id.
// The graphs of RPC and of a tensor split are copies, which no longer show where they came from.
bool ggml_cuda_may_be_partial(const ggml_cgraph * cgraph) {
    return cgraph->n_leafs == 0 && !(cgraph->size == 0 && cgraph->uid != 0);
}

int ggml_cuda_graph_query::find(const ggml_tensor * t, const int hint) const {
    if (!t || t->op == GGML_OP_NONE) {
        return -1;
    }
    // Most searches are for an operand.
    for (int i = std::min(hint, size() - 1); i >= std::max(0, hint - reach + 1); --i) {
        if (node(i) == t) {
            return i;
        }
    }
    for (int i = hint + 1; i < std::min(size(), hint + reach); ++i) {
        if (node(i) == t) {
            return i;
        }
    }
    return -1;
}

// Gives visit the position of each reader, perhaps more than once, until it returns false. Returns whether there are no other readers.
template <typename Visit>
bool ggml_cuda_graph_query::visit_readers(const int i, const Visit & visit) const {
    const ggml_tensor * t = node(i);

    // A node that nothing reads is in the graph because the caller wants its value.
    int uses = ggml_node_get_use_count(cgraph, i) - (t->src[1] == t); // a cast names itself
    if (uses == 0 || (t->flags & GGML_TENSOR_FLAG_OUTPUT)) {
        return false;
    }

    for (int j = i + 1; uses > 0 && j < std::min(size(), i + reach); ++j) {
        const ggml_tensor * reader = node(j);

        const int count = std::count(reader->src, reader->src + GGML_MAX_SRC, t);
        uses -= count;
        if (count == 0 || ggml_is_empty(reader)) {
            continue;
        }
        if (j == stop || !(ggml_cuda_is_view(reader) ? visit_readers(j, visit) : visit(j))) {
            return false;
        }
    }
    return uses == 0;
}

std::optional<std::vector<int>> ggml_cuda_graph_query::readers(const int i) const {
    std::vector<int> found;
    if (!visit_readers(i, [&](const int j) { found.push_back(j); return true; })) {
        return std::nullopt;
    }
    std::sort(found.begin(), found.end());
    found.erase(std::unique(found.begin(), found.end()), found.end());
    return found;
}

std::vector<int> ggml_cuda_graph_query::later_uses(const ggml_tensor * t, const int i) const {
    const auto uses_by = [&](const int j) { return (int) std::count(node(j)->src, node(j)->src + GGML_MAX_SRC, t); };

    // The count ends the search early, once the uses up to node i are taken off.
    const size_t slot = ggml_hash_find(&cgraph->visited_hash_set, t);
    int uses = slot != GGML_HASHSET_FULL && ggml_bitset_get(cgraph->visited_hash_set.used, slot) ? cgraph->use_counts[slot] : INT_MAX;
    for (int j = i; uses > 0 && j >= std::max(0, i - reach) && node(j) != t; --j) {
        uses -= uses_by(j);
    }

    std::vector<int> found;
    for (int j = i + 1; uses > 0 && j < std::min(size(), i + reach); ++j) {
        if (const int count = uses_by(j)) {
            uses -= count;
            found.push_back(j);
        }
    }
    return found;
}

int ggml_cuda_graph_query::sole_reader(const int i) const {
    int found = -1;
    return visit_readers(i, [&](const int j) { return found < 0 ? (found = j, true) : found == j; }) ? found : -1;
}

bool ggml_cuda_graph_query::escapes(const int i, const ggml_cuda_tensors & nodes) const {
    return !visit_readers(i, [&](const int j) { return ggml_cuda_contains(nodes, node(j)); });
}
