#include "plan.cuh"

#include "ggml-backend-impl.h"
#include "q8-prepared.cuh"

static std::vector<ggml_cuda_pass> & all_passes() {
    static std::vector<ggml_cuda_pass> passes;
    return passes;
}

bool ggml_cuda_add_pass(const ggml_cuda_pass & pass) {
    std::vector<ggml_cuda_pass> & passes = all_passes();
    passes.insert(std::find_if(passes.begin(), passes.end(), [&](const ggml_cuda_pass & p) { return p.order > pass.order; }), pass);
    return true;
}

void ggml_cuda_arrange_graph(const int device, ggml_cgraph * cgraph, ggml_backend_graph_optimize_params * params) {
    const ggml_cuda_graph_layout graph(device, cgraph, params);

    for (const ggml_cuda_pass & pass : all_passes()) {
        if (!pass.arrange || !pass.enabled()) {
            continue;
        }
        for (int i = 0; i < graph.size(); ++i) {
            if (graph.node(i)->op == pass.anchor) {
                pass.arrange(graph, i);
            }
        }
    }
}

void ggml_cuda_graph_layout::keep_alive(const ggml_tensor * t, const int i) const {
    params->add_alloc_dep(params->user_data, const_cast<ggml_tensor *>(t), cgraph->nodes[i]);
}

void ggml_cuda_graph_layout::hoist(const int from, const int to) const {
    std::rotate(cgraph->nodes + to, cgraph->nodes + from, cgraph->nodes + from + 1);
}

static thread_local const ggml_cuda_plan * running_plan = nullptr;

ggml_cuda_plan::ggml_cuda_plan(ggml_backend_cuda_context & ctx, const ggml_cgraph * cgraph, const bool may_fuse, const bool one_stream) :
        ggml_cuda_graph_query(cgraph), ctx(ctx), may_fuse(may_fuse), step_of(cgraph->n_nodes, -1) {
    for (const ggml_cuda_pass & pass : all_passes()) {
        if (!one_stream || !pass.enabled()) {
            continue;
        }
        for (int i = 0; i < size(); ++i) {
            if (node(i)->op == pass.anchor && ggml_cuda_does_work(node(i))) {
                pass.match(*this, i);
            }
        }
    }
    std::sort(claimed.begin(), claimed.end());
    place_q8_inputs();
    running_plan = this;
}

ggml_cuda_plan::~ggml_cuda_plan() {
    running_plan = nullptr;
}

bool ggml_cuda_plan::is_free(const int i) const {
    return i >= 0 && step_of[i] < 0 && ggml_cuda_does_work(node(i));
}

// Whether what runs at this position writes t, or reads it although it is written.
bool ggml_cuda_plan::conflicts(const int position, const ggml_tensor * t, const bool t_is_written) const {
    const auto overlaps = [&](const ggml_tensor * other) { return other && ggml_cuda_overlap(t, other); };

    if (step_of[position] >= 0) {
        const step & s = steps[step_of[position]];
        return s.position == position && (std::any_of(s.writes.begin(), s.writes.end(), overlaps) ||
                         (t_is_written && std::any_of(s.reads.begin(),  s.reads.end(),  overlaps)));
    }
    const ggml_tensor * n = node(position);
    return ggml_cuda_does_work(n) && (overlaps(n) || (t_is_written && std::any_of(n->src, n->src + GGML_MAX_SRC, overlaps)));
}

bool ggml_cuda_plan::unchanged(const ggml_tensor * t, const int after, const int before) const {
    for (int i = after + 1; i < before; ++i) {
        if (conflicts(i, t, /*t_is_written =*/ false)) {
            return false;
        }
    }
    return true;
}

// The flash attention kernels are compiled with their loads of Q ahead of the dependent-launch wait, so they must not start early.
bool ggml_cuda_plan::precedes_attention(const int position) const {
    for (int i = position + 1; i < size(); ++i) {
        if (ggml_cuda_does_work(node(i))) {
            return node(i)->op == GGML_OP_FLASH_ATTN_EXT;
        }
    }
    return false;
}

int ggml_cuda_plan::claim(const int hint, ggml_cuda_fusion fusion) {
    if (!may_fuse && fusion.nodes.size() > 1) {
        return -1;
    }

    const auto is_replaced = [&](const ggml_tensor * t) { return t && ggml_cuda_contains(fusion.nodes, ggml_cuda_skip_views(t)); };
    if (std::any_of(fusion.inputs.begin(), fusion.inputs.end(), is_replaced)) {
        return -1;
    }

    std::vector<int> positions;
    for (const ggml_tensor * t : fusion.nodes) {
        positions.push_back(find(t, hint));
        if (!is_free(positions.back())) {
            return -1;
        }
    }
    std::sort(positions.begin(), positions.end());
    if (!fusion.holds_next_launch && precedes_attention(positions.back())) {
        return -1;
    }

    step s = {{}, fusion.outputs, positions.back(), std::move(fusion.launch)};

    std::vector<int> between;
    for (int i = positions.front(); i < s.position; ++i) {
        if (ggml_cuda_does_work(node(i)) && !std::binary_search(positions.begin(), positions.end(), i)) {
            between.push_back(i);
        }
    }

    // A node's accesses are put off until the launch, so they must commute with all that runs in between.
    const auto can_defer = [&](const int from, const ggml_tensor * t, const bool is_written) {
        return std::none_of(between.begin(), between.end(), [&](const int i) { return i > from && conflicts(i, t, is_written); });
    };

    ggml_cuda_tensors satisfied = fusion.nodes;
    satisfied.insert(satisfied.end(), fusion.served.begin(), fusion.served.end());

    for (const int i : positions) {
        const ggml_tensor * n = node(i);

        // An in-place node changes another tensor, so it cannot be left out.
        if (ggml_cuda_contains(s.writes, n) ? !can_defer(i, n, true) : n->view_src || escapes(i, satisfied)) {
            return -1;
        }
        for (const ggml_tensor * src : n->src) {
            if (!src || is_replaced(src)) {
                continue;
            }
            if (!can_defer(i, src, false)) {
                return -1;
            }
            s.reads.push_back(src);
        }
    }

    for (const ggml_tensor * output : s.writes) {
        for (const ggml_tensor * other : s.writes) {
            if (other != output && ggml_cuda_overlap(output, other)) {
                return -1;
            }
        }
        for (const ggml_tensor * input : s.reads) {
            if (ggml_cuda_overlap(output, input) && !(fusion.may_alias && fusion.may_alias(output, input))) {
                return -1;
            }
        }
    }

    for (const int i : positions) {
        step_of[i] = steps.size();
        claimed.push_back(i);
    }
    steps.push_back(std::move(s));
    return positions.back();
}

ggml_cuda_q8_input * ggml_cuda_plan::share_q8(const ggml_tensor * t, const ggml_cuda_q8_layout layout, const int position) {
    for (auto it = q8_inputs.rbegin(); it != q8_inputs.rend(); ++it) {
        if (it->tensor == t && it->columns.layout == layout &&
                unchanged(t, std::min(it->first, position) - 1, std::max(it->last, position))) {
            it->first = std::min(it->first, position);
            it->last  = std::max(it->last,  position);
            return &*it;
        }
    }
    return &q8_inputs.emplace_back(ggml_cuda_q8_input{t, {layout, t->ne[0]}, {}, position, position});
}

ggml_cuda_q8_input * ggml_cuda_plan::find_q8(const ggml_tensor * t) {
    const auto it = std::find_if(q8_inputs.begin(), q8_inputs.end(), [&](const ggml_cuda_q8_input & q8) { return q8.tensor == t; });
    return it == q8_inputs.end() ? nullptr : &*it;
}

// Inputs that are not alive at the same time share a slot, so a whole model needs one or two.
void ggml_cuda_plan::place_q8_inputs() {
    if (q8_inputs.empty()) {
        return;
    }

    std::vector<ggml_cuda_q8_input *> inputs;
    size_t slot_size = 0;
    for (ggml_cuda_q8_input & q8 : q8_inputs) {
        inputs.push_back(&q8);
        slot_size = std::max<size_t>(slot_size, GGML_PAD(q8.columns.stride*ggml_nrows(q8.tensor), 256));
    }
    std::sort(inputs.begin(), inputs.end(), [](const auto * a, const auto * b) { return a->first < b->first; });

    std::vector<int>    busy_until;
    std::vector<size_t> slots;
    for (const ggml_cuda_q8_input * q8 : inputs) {
        const size_t slot = std::find_if(busy_until.begin(), busy_until.end(), [&](const int last) { return last < q8->first; }) - busy_until.begin();
        busy_until.resize(std::max(busy_until.size(), slot + 1));
        busy_until[slot] = q8->last;
        slots.push_back(slot);
    }

    scratch.alloc(ctx.pool(), busy_until.size()*slot_size);
    for (size_t i = 0; i < inputs.size(); ++i) {
        inputs[i]->columns.data = scratch.get() + slots[i]*slot_size;
    }
}

bool ggml_cuda_plan::run(const int i) {
    current = i;
    if (step_of[i] < 0) {
        return false;
    }
    if (const step & s = steps[step_of[i]]; s.position == i) {
        s.launch(ctx);
    }
    return true;
}

int ggml_cuda_plan::free_until(const int i) const {
    const auto next = std::upper_bound(claimed.begin(), claimed.end(), i);
    return next == claimed.end() ? size() : *next;
}

const char * ggml_cuda_plan::prepared_q8_1(const ggml_tensor * src1) const {
    for (const ggml_cuda_q8_input & q8 : q8_inputs) {
        if (q8.tensor == src1 && q8.ready && current <= q8.last && q8.columns.layout == GGML_CUDA_Q8_BLOCKS) {
            return q8.columns.data;
        }
    }
    return nullptr;
}

const char * ggml_cuda_prepared_q8_1(const ggml_tensor * src1) {
    return running_plan ? running_plan->prepared_q8_1(src1) : nullptr;
}
