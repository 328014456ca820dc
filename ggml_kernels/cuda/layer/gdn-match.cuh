#pragma once

// Finds a gated delta net layer in a graph, and describes its parts for the kernels.

#include "gdn-step-kernel.cuh"
#include "ggml-cuda/mmvf.cuh"
#include "ggml-cuda/plan/plan.cuh"

// The nodes of a layer from the projections to the new state, as llm_build_delta_net_base builds them.
struct gdn_layer {
    ggml_cuda_tensors nodes;

    const ggml_tensor * gdn;
    const ggml_tensor * norm[2];  // of q and k
    const ggml_tensor * scale[2];
    const ggml_tensor * silu;
    const ggml_tensor * conv;
    const ggml_tensor * window;   // the CONCAT of the old convolution state and the tokens
    const ggml_tensor * conv_get;
    const ggml_tensor * state_get;
    const ggml_tensor * decay;    // a*softplus(alpha + dt_bias)
    const ggml_tensor * biased;
    const ggml_tensor * sigmoid;

    const ggml_tensor * qkv()   const { return window->src[1]; }
    const ggml_tensor * alpha() const { return biased->src[0]; }
    const ggml_tensor * beta()  const { return sigmoid->src[0]; }
};

// Matches the ops alone, which do not depend on the batch size.
static std::optional<gdn_layer> gdn_step_walk(const ggml_tensor * gdn) {
    gdn_layer l = {};

    const auto is = [&](const ggml_tensor * & slot, const ggml_tensor * t, const ggml_op op) {
        slot = t;
        l.nodes.push_back(t);
        return t->op == op && t->type == GGML_TYPE_F32;
    };
    const auto is_unary = [&](const ggml_tensor * & slot, const ggml_tensor * t, const ggml_unary_op op) {
        return is(slot, t, GGML_OP_UNARY) && ggml_cuda_is_unary(t, op);
    };
    const auto is_norm = [&](const int i) {
        return is(l.scale[i], gdn->src[i], GGML_OP_SCALE) && is(l.norm[i], l.scale[i]->src[0], GGML_OP_RMS_NORM) && l.norm[i]->src[0]->view_src == l.silu;
    };

    const ggml_tensor * softplus;
    const bool found =
        is(l.gdn, gdn, GGML_OP_GATED_DELTA_NET) && gdn->src[2]->ne[0] == GDN_STEP_HEAD && gdn->src[3]->ne[0] == 1 &&
        is_unary(l.silu, ggml_cuda_skip_views(gdn->src[2]), GGML_UNARY_OP_SILU) && is_norm(0) && is_norm(1) &&
        is(l.conv, l.silu->src[0], GGML_OP_SSM_CONV) && l.conv->src[1]->ne[0] == GDN_STEP_TAPS &&
        is(l.window, l.conv->src[0], GGML_OP_CONCAT) && ggml_get_op_params_i32(l.window, 0) == 0 &&
        is(l.conv_get, ggml_cuda_skip_views(l.window->src[0]), GGML_OP_GET_ROWS) &&
        is(l.state_get, ggml_cuda_skip_views(gdn->src[5]), GGML_OP_GET_ROWS) &&
        is(l.decay, ggml_cuda_skip_reshapes(gdn->src[3]), GGML_OP_MUL) &&
        is_unary(softplus, l.decay->src[0], GGML_UNARY_OP_SOFTPLUS) &&
        is(l.biased, softplus->src[0], GGML_OP_ADD) &&
        is_unary(l.sigmoid, ggml_cuda_skip_reshapes(gdn->src[4]), GGML_UNARY_OP_SIGMOID);

    return found ? std::optional(l) : std::nullopt;
}

// The MUL_MAT that t is a view of, if its weights are F32 or BF16. Those in F16 stay with mul_mat_vec_f, which sums them in F16.
static const ggml_tensor * gdn_step_projection(const ggml_tensor * t) {
    const ggml_tensor * mul_mat = ggml_cuda_skip_views(t);
    if (mul_mat->op != GGML_OP_MUL_MAT || ggml_get_op_params_i32(mul_mat, 1) != GGML_HINT_NONE) {
        return nullptr;
    }
    const ggml_tensor * w = mul_mat->src[0];
    const bool is_float = w->type == GGML_TYPE_F32 || w->type == GGML_TYPE_BF16;
    return is_float && ggml_is_matrix(w) && ggml_is_contiguous(w) && w->ne[0] % 4 == 0 && ggml_cuda_is_packed_f32(mul_mat->src[1]) ? mul_mat : nullptr;
}

// The stride between the columns of t, if they are evenly spaced, and each is n consecutive floats along this dimension.
static std::optional<int64_t> gdn_step_stride(const ggml_tensor * t, const int along, const int64_t n, const int64_t ncols) {
    size_t  nb    = n*sizeof(float);
    int64_t count = 1;
    for (int d = 0; d < GGML_MAX_DIMS; ++d) {
        if (d == along || t->ne[d] == 1) {
            continue;
        }
        nb = count == 1 ? t->nb[d] : nb;
        if (t->nb[d] != count*nb) {
            return std::nullopt;
        }
        count *= t->ne[d];
    }
    const bool fits = t->type == GGML_TYPE_F32 && t->ne[along] == n && t->nb[along] == sizeof(float) && count == ncols;
    return fits ? std::optional<int64_t>(nb/sizeof(float)) : std::nullopt;
}

// Describes the input t of a gate. With nodes, its projection is added to them if the kernel can compute it.
static bool gdn_step_describe_gate(const ggml_cuda_plan & plan, const ggml_tensor * t, const gdn_step_args & args, ggml_cuda_tensors * nodes, gdn_step_gate & gate) {
    const auto stride = gdn_step_stride(t, t->ne[0] == 1, args.v_heads, args.ncols());
    if (!stride) {
        return false;
    }
    gate = {(const float *) t->data, *stride, nullptr, 0, GGML_TYPE_F32, 0};

    const ggml_tensor * mul_mat = nodes ? gdn_step_projection(t) : nullptr;

    // With more columns the backend uses tensor cores, which round the input. Those products stay with it, to keep its results.
    if (!mul_mat || !ggml_cuda_should_use_mmvf(mul_mat->src[0], plan.device().cc, plan.device().warp_size, args.ncols())) {
        return true;
    }
    const ggml_tensor * w   = mul_mat->src[0];
    const ggml_tensor * x   = mul_mat->src[1];
    const int64_t       row = t->view_offs / sizeof(float);

    if (ggml_nrows(x) == args.ncols() && row + args.v_heads <= w->ne[1] && (args.ncols() == 1 || *stride == w->ne[1]) &&
            ((uintptr_t) w->data | (uintptr_t) x->data) % sizeof(float4) == 0) {
        gate = {(const float *) x->data, x->ne[0], (const char *) w->data + row*w->nb[1], (int64_t) w->nb[1], w->type, (int) w->ne[0]};
        if (!ggml_cuda_contains(*nodes, mul_mat)) {
            nodes->push_back(mul_mat);
        }
    }
    return true;
}

// Where a node writes the new states: the first sequence's last one, and the bytes to the next sequence's and to the snapshot before.
struct gdn_step_target {
    const ggml_tensor * node;
    size_t              nb_seq;
    size_t              nb_snapshot;
};

// Describes a state of this size that get gathers from a cache, that view hands to the layer, and that goes back to consecutive cells.
static bool gdn_step_describe_cache(const ggml_tensor * get, const ggml_tensor * view, const gdn_step_target & target, const int64_t size,
        const gdn_step_args & args, gdn_step_cache & cache) {
    const ggml_tensor * cells = get->src[0];
    const ggml_tensor * ids   = get->src[1];

    if (!ggml_cuda_is_packed_f32(cells) || !ggml_is_matrix(cells) || cells->ne[0] != size || (uintptr_t) cells->data % sizeof(float4) != 0 ||
            !ggml_is_vector(ids) || !ggml_is_contiguous(ids) || !ggml_is_contiguous(view) || view->data != get->data ||
            target.node->type != GGML_TYPE_F32 || (args.n_seqs > 1 && target.nb_seq != cells->nb[1]) || target.nb_snapshot % cells->nb[1] != 0) {
        return false;
    }
    const int64_t offset = (const char *) target.node->data - (const char *) cells->data;
    cache = {(float *) cells->data, (const int32_t *) ids->data, size, (int64_t) (target.nb_snapshot/sizeof(float)), (int) (offset / (int64_t) cells->nb[1])};
    return offset >= 0 && offset % cells->nb[1] == 0 && offset + ggml_nbytes(target.node) <= ggml_nbytes(cells);
}

// The target of a CPY of whole states, as [state, sequence, snapshot].
static std::optional<gdn_step_target> gdn_step_copy_target(const ggml_tensor * cpy, const int64_t size, const gdn_step_args & args) {
    if (args.n_snapshots == 1 && ggml_is_contiguous(cpy) && ggml_nelements(cpy) == size*args.n_seqs) {
        return gdn_step_target{cpy, size*sizeof(float), 0};
    }
    const bool fits = ggml_is_contiguous_rows(cpy) && cpy->ne[0] == size && cpy->ne[1] == args.n_seqs && cpy->ne[2] == args.n_snapshots && cpy->ne[3] == 1;
    return fits ? std::optional(gdn_step_target{cpy, cpy->nb[1], cpy->nb[2]}) : std::nullopt;
}

// The one CPY or SET_ROWS among the readers of t, or nullptr.
static const ggml_tensor * gdn_step_store_of(const ggml_cuda_graph_query & graph, const ggml_tensor * t, const int i) {
    const int  position = graph.find(t, i);
    const auto readers  = position < 0 ? std::nullopt : graph.readers(position);

    ggml_cuda_tensors stores;
    for (const int j : readers.value_or(std::vector<int>())) {
        if ((graph.node(j)->op == GGML_OP_CPY || graph.node(j)->op == GGML_OP_SET_ROWS) && graph.node(j)->src[0]->view_src == t) {
            stores.push_back(graph.node(j));
        }
    }
    return stores.size() == 1 ? stores[0] : nullptr;
}

// The result of a recurrent op is an output of the size of x, followed by the new state.
// Returns the CPY of that state if nothing else needs it, so that it may be written to the cache alone.
static const ggml_tensor * gdn_step_state_copy(const ggml_cuda_plan & plan, const int i, const ggml_tensor * x) {
    const size_t nbytes_output = ggml_nelements(x)*sizeof(float);

    const ggml_tensor * cpy = nullptr;
    for (const int j : plan.readers(i).value_or(std::vector<int>())) {
        const ggml_tensor * reader = plan.node(j);

        for (int k = 0; k < GGML_MAX_SRC; ++k) {
            const ggml_tensor * src = reader->src[k];
            if (!src || ggml_cuda_skip_views(src) != plan.node(i) || src->view_offs + ggml_nbytes(src) <= nbytes_output) {
                continue;
            }
            if (cpy || reader->op != GGML_OP_CPY || k != 0 || src->view_offs != nbytes_output || !ggml_is_contiguous(src)) {
                return nullptr;
            }
            cpy = reader;
        }
    }
    return cpy;
}

// Whether q, k and v lie one after the other in the output of the convolution.
static bool gdn_step_splits_channels(const gdn_layer & l, const gdn_step_args & args) {
    size_t offset = 0;
    for (const ggml_tensor * t : {l.norm[0]->src[0], l.norm[1]->src[0], l.gdn->src[2]}) {
        if (t->view_offs != offset || t->ne[0] != GDN_STEP_HEAD || t->ne[3] != args.n_seqs || t->nb[0] != sizeof(float) ||
                t->nb[1] != GDN_STEP_HEAD*sizeof(float) || t->ne[2] != args.n_tokens.z ||
                (t->ne[2] > 1 && t->nb[2] != args.channels*sizeof(float)) || (t->ne[3] > 1 && t->nb[3] != t->ne[2]*args.channels*sizeof(float))) {
            return false;
        }
        offset += t->ne[1]*t->nb[1];
    }
    return offset == args.channels*sizeof(float) && l.norm[1]->ne[1] == args.k_heads;
}

// The nodes behind these rows of a SET_ROWS, if they count down to 0.
static std::optional<ggml_cuda_tensors> gdn_step_countdown(const ggml_tensor * rows) {
    const ggml_tensor * cast = rows->view_src;
    if (!cast || cast->op != GGML_OP_CPY || cast->type != GGML_TYPE_I32 || cast->src[0]->op != GGML_OP_SCALE || cast->src[0]->src[0]->op != GGML_OP_ARANGE) {
        return std::nullopt;
    }
    const ggml_tensor * scale = cast->src[0];
    const ggml_tensor * range = scale->src[0];

    const bool counts = ggml_get_op_params_f32(range, 0) == 0.0f && ggml_get_op_params_f32(range, 2) == 1.0f &&
                        ggml_get_op_params_f32(scale, 0) == -1.0f && ggml_get_op_params_f32(scale, 1) == range->ne[0] - 1;
    const bool is_end = ggml_is_vector(rows) && ggml_is_contiguous(rows) && rows->view_offs + ggml_nbytes(rows) == ggml_nbytes(cast);
    return counts && is_end ? std::optional(ggml_cuda_tensors{cast, scale, range}) : std::nullopt;
}

// The target of the node that saves the window's newest values: a CPY, or with snapshots a SET_ROWS, whose nodes it adds.
static std::optional<gdn_step_target> gdn_step_window_target(const ggml_tensor * store, const ggml_tensor * window, const gdn_step_args & args, ggml_cuda_tensors & nodes) {
    constexpr int64_t kept = GDN_STEP_TAPS - 1;

    const ggml_tensor * saved = store->src[0];
    const int           along = store->op == GGML_OP_SET_ROWS; // the dimension of snapshots comes before that of channels

    if (window->ne[0] != kept + args.n_tokens.z || saved->view_offs != (args.n_tokens.z - args.n_snapshots + 1)*sizeof(float) ||
            saved->ne[0] != kept || saved->nb[0] != sizeof(float) || ggml_nelements(saved) != kept*args.channels*args.n_seqs*args.n_snapshots ||
            !std::equal(window->ne + 1, window->ne + 3, saved->ne + 1 + along) || !std::equal(window->nb + 1, window->nb + 3, saved->nb + 1 + along)) {
        return std::nullopt;
    }
    if (store->op == GGML_OP_CPY) {
        return args.n_snapshots == 1 ? gdn_step_copy_target(store, kept*args.channels, args) : std::nullopt;
    }
    const auto countdown = gdn_step_countdown(store->src[1]);
    if (!countdown || saved->nb[1] != sizeof(float) || store->nb[0] != sizeof(float) || store->nb[2] != kept*sizeof(float)) {
        return std::nullopt;
    }
    nodes.insert(nodes.end(), countdown->begin(), countdown->end());
    return gdn_step_target{store, store->nb[3], store->nb[1]};
}

// Describes the sizes and all from the convolution to the norms. Returns the node that saves its state, which joins the nodes, or nullptr.
static const ggml_tensor * gdn_step_describe_conv(const ggml_cuda_plan & plan, const int i, const gdn_layer & l, gdn_step_args & args, ggml_cuda_tensors & nodes) {
    const ggml_tensor * v     = l.gdn->src[2];
    const ggml_tensor * taps  = l.conv->src[1];
    const ggml_tensor * store = gdn_step_store_of(plan, l.window, i);
    if (!store) {
        return nullptr;
    }

    args.n_seqs      = v->ne[3];
    args.n_tokens    = init_fastdiv_values(v->ne[2]);
    args.n_snapshots = std::min<int>(v->ne[2], ggml_get_op_params_i32(l.gdn, 0));
    args.k_heads     = l.norm[0]->ne[1];
    args.v_heads     = v->ne[1];
    args.channels    = taps->ne[1];

    const auto stride = gdn_step_stride(l.qkv(), 1, args.channels, args.ncols());
    const auto target = gdn_step_window_target(store, l.window, args, nodes);
    if (!stride || !target || l.qkv()->ne[0] != v->ne[2] || !ggml_cuda_is_packed_f32(taps) || (uintptr_t) taps->data % sizeof(float4) != 0 ||
            ggml_get_op_params_f32(l.scale[0], 1) != 0.0f || ggml_get_op_params_f32(l.scale[1], 1) != 0.0f || !gdn_step_splits_channels(l, args) ||
            !gdn_step_describe_cache(l.conv_get, l.window->src[0], *target, args.channels*(GDN_STEP_TAPS - 1), args, args.conv)) {
        return nullptr;
    }

    args.qkv        = (const float *) l.qkv()->data;
    args.stride_qkv = *stride;
    args.taps       = (const float *) taps->data;
    for (int k = 0; k < 2; ++k) {
        args.eps[k]   = ggml_get_op_params_f32(l.norm[k], 0);
        args.scale[k] = ggml_get_op_params_f32(l.scale[k], 0);
    }
    nodes.push_back(store);
    return store;
}
