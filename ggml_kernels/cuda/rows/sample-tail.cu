#include "sample-tail.cuh"

#include "ggml-cpp.h"
#include "ggml-impl.h"
#include "sample-kernel.cuh"
#include "ggml-cuda/device/toggle.cuh"

#include <cstring>
#include <unordered_map>

// The nodes of ggml_sample_tail after a TOP_K. They are recognized by building them again, so the pattern is written down once.

struct sample_pattern {
    const ggml_tensor * logits;
    const ggml_tensor * top;
    const ggml_tensor * settings;
    const ggml_tensor * top_f32 = nullptr;
    const ggml_tensor * result;
    int                 last;

    ggml_cuda_tensors nodes;
};

using sample_bindings = std::unordered_map<const ggml_tensor *, const ggml_tensor *>;

// Whether t is computed as the model is. A leaf of the model stands for any one tensor of its layout.
static bool sample_same(const ggml_tensor * model, const ggml_tensor * t, sample_bindings & bound) {
    if (!model || !t) {
        return model == t;
    }
    if (const auto [it, is_new] = bound.try_emplace(model, t); !is_new) {
        return it->second == t;
    }
    if (model->type != t->type || !ggml_are_same_shape(model, t) || !ggml_are_same_stride(model, t)) {
        return false;
    }
    if (model->op == GGML_OP_NONE) {
        return true;
    }
    return model->op == t->op && memcmp(model->op_params, t->op_params, GGML_MAX_OP_PARAMS) == 0 &&
           std::equal(model->src, model->src + GGML_MAX_SRC, t->src, [&](const ggml_tensor * a, const ggml_tensor * b) { return sample_same(a, b, bound); });
}

static std::optional<sample_pattern> sample_walk(const ggml_cuda_graph_query & graph, const int i) {
    sample_pattern p;
    p.top    = graph.node(i);
    p.logits = p.top->src[0];

    const int64_t k      = p.top->ne[0];
    const int64_t n_rows = p.top->ne[1];
    if (k > GGML_SAMPLE_MAX_K || !ggml_is_matrix(p.logits) || p.logits->ne[0] > 1 << 24) {
        return std::nullopt;
    }

    const int end = std::min(graph.size(), i + GGML_SAMPLE_TAIL_TENSORS);
    for (p.last = i; p.last < end && (graph.node(p.last)->op != GGML_OP_CONCAT || graph.node(p.last)->ne[0] != 2*k + 1); ++p.last) {}
    if (p.last == end) {
        return std::nullopt;
    }
    p.result = graph.node(p.last);

    const ggml_context_ptr ctx(ggml_init({GGML_SAMPLE_TAIL_TENSORS*ggml_tensor_overhead(), nullptr, /*no_alloc =*/ true}));

    ggml_tensor * logits   = ggml_new_tensor_2d(ctx.get(), GGML_TYPE_F32, p.logits->ne[0], n_rows);
    ggml_tensor * top      = ggml_new_tensor_2d(ctx.get(), GGML_TYPE_I32, k, n_rows);
    ggml_tensor * settings = ggml_new_tensor_2d(ctx.get(), GGML_TYPE_F32, sizeof(ggml_sample_settings)/sizeof(float), n_rows);

    sample_bindings bound;
    if (!sample_same(ggml_sample_tail(ctx.get(), logits, top, settings), p.result, bound) || bound[logits] != p.logits || bound[top] != p.top) {
        return std::nullopt;
    }
    p.settings = bound[settings];

    for (const auto & [model, t] : bound) {
        if (!ggml_op_is_empty(model->op)) {
            p.nodes.push_back(t);
        }
        if (model->op == GGML_OP_CPY) {
            p.top_f32 = t;
        }
    }
    return p;
}

static void sample_match(ggml_cuda_plan & plan, const int i) {
    const auto p = sample_walk(plan, i);
    if (!p) {
        return;
    }

    const sample_args args = {
        (const float *) p->logits->data, (const int32_t *) p->top->data, (const ggml_sample_settings *) p->settings->data,
        (float *) p->top_f32->data, (float *) p->result->data, p->logits->ne[0], (int) p->top->ne[0],
    };
    const dim3 blocks(p->top->ne[1]);
    const dim3 threads(GGML_PAD(args.k, plan.device().warp_size));

    // A cast is its own source, so the plan cannot prove it unread, and the kernel writes it too.
    ggml_cuda_fusion fusion;
    fusion.nodes   = p->nodes;
    fusion.inputs  = {p->logits, p->top, p->settings};
    fusion.outputs = {p->top_f32, p->result};
    fusion.launch  = [=](ggml_backend_cuda_context & ctx) {
        ggml_cuda_kernel_launch(sample_tail, {blocks, threads, 0, ctx.stream()}, args);
    };
    plan.claim(i, std::move(fusion));
}

// All of these are accessed when the last node runs.
static void sample_arrange(const ggml_cuda_graph_layout & graph, const int i) {
    if (const auto p = sample_walk(graph, i)) {
        for (const ggml_tensor * t : {p->logits, p->top, p->settings, p->top_f32}) {
            graph.keep_alive(t, p->last);
        }
    }
}

static bool sample_enabled() {
    static const bool enabled = !ggml_cuda_legacy("GGML_CUDA_SAMPLE_TAIL_LEGACY") && !ggml_cuda_legacy("GGML_CUDA_SAMPLING_LEGACY");
    return enabled;
}

ggml_cuda_pass ggml_cuda_sample_tail_pass() {
    return {GGML_CUDA_PASS_LAYER, GGML_OP_TOP_K, sample_enabled, sample_match, sample_arrange};
}
