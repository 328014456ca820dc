#include "plan.cuh"

#include "declined.cuh"
#include "ggml-backend-impl.h"
#include "ggml-cuda/device/launch.cuh"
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

// With none, the evaluation has to be upstream's in every respect.
static bool any_pass_enabled() {
    static const bool enabled = std::any_of(all_passes().begin(), all_passes().end(), [](const ggml_cuda_pass & pass) { return pass.enabled(); });
    return enabled;
}

// A pass looks at few of the nodes, and finds them much sooner in this list than in the tensors.
static std::vector<ggml_op> ops_of(const ggml_cgraph * cgraph) {
    std::vector<ggml_op> ops(cgraph->n_nodes);
    std::transform(cgraph->nodes, cgraph->nodes + cgraph->n_nodes, ops.begin(), [](const ggml_tensor * t) { return t->op; });
    return ops;
}

ggml_cuda_graph_layout::ggml_cuda_graph_layout(const int device, ggml_cgraph * cgraph, ggml_backend_graph_optimize_params * params) :
        ggml_cuda_graph_query(cgraph), device_id(device), cc(ggml_cuda_info().devices[device].cc), params(params), ops(ops_of(cgraph)) {}

void ggml_cuda_arrange_graph(const int device, ggml_cgraph * cgraph, ggml_backend_graph_optimize_params * params) {
    if (!any_pass_enabled()) {
        return;
    }
    const ggml_cuda_graph_layout graph(device, cgraph, params);

    for (const ggml_cuda_pass & pass : all_passes()) {
        if (!pass.arrange || !pass.enabled()) {
            continue;
        }
        for (int i = 0; i < graph.size(); ++i) {
            if (graph.op(i) == pass.anchor) {
                pass.arrange(graph, i);
            }
        }
    }
}

void ggml_cuda_graph_layout::keep_alive(const ggml_tensor * t, const int i) const {
    params->add_alloc_dep(params->user_data, const_cast<ggml_tensor *>(t), cgraph->nodes[i]);
}

// Whether a writes in place to memory that b reads or writes. Most tensors have no address yet, so they go by their owner.
static bool writes_under(const ggml_tensor * a, const ggml_tensor * b) {
    if (ggml_op_is_empty(a->op) || (!a->view_src && !a->data)) {
        return false;
    }
    const auto owner   = [](const ggml_tensor * t) { return t->view_src ? t->view_src : t; };
    const auto touches = [&](const ggml_tensor * t) { return t && (owner(t) == owner(a) || (a->data && t->data && ggml_cuda_overlap(a, t))); };
    return touches(b) || std::any_of(b->src, b->src + GGML_MAX_SRC, touches);
}

bool ggml_cuda_graph_layout::hoist(const int from, const int to) const {
    const ggml_tensor * moved = node(from);

    for (int i = to; i < from; ++i) {
        if (std::count(moved->src, moved->src + GGML_MAX_SRC, node(i)) || writes_under(node(i), moved) || writes_under(moved, node(i))) {
            return false;
        }
    }
    std::rotate(cgraph->nodes + to, cgraph->nodes + from, cgraph->nodes + from + 1);
    std::rotate(ops.begin()   + to, ops.begin()   + from, ops.begin()   + from + 1);
    return true;
}

// The backend compares the nodes themselves, with their flags, and the addresses and shapes of their sources.
int64_t ggml_cuda_plan_key(const ggml_cgraph * cgraph, const int i) {
    if (!any_pass_enabled()) {
        return 0;
    }
    int64_t key = 2*(int64_t) ggml_node_get_use_count(cgraph, i) + ggml_cuda_may_be_partial(cgraph);
    for (const ggml_tensor * src : cgraph->nodes[i]->src) {
        key = 2*key + (src && ggml_cuda_is_constant(src));
    }
    return key;
}

static void log_declined(const ggml_cuda_plan & plan) {
    for (int i = 0; i < plan.size(); ++i) {
        const auto looked_at_it = [&](const ggml_cuda_pass & pass) { return pass.anchor == plan.node(i)->op && pass.enabled(); };
        if (plan.is_free(i) && std::any_of(all_passes().begin(), all_passes().end(), looked_at_it)) {
            ggml_cuda_log_declined(plan.node(i));
        }
    }
    ggml_cuda_reasons().clear();
}

// A refused claim says more than any pass that did not get so far.
static int refuse(const ggml_cuda_fusion & fusion, const char * reason) {
    if (ggml_cuda_logs_declined()) {
        for (const ggml_tensor * t : fusion.nodes) {
            ggml_cuda_reasons()[t] = reason;
        }
    }
    return -1;
}

static thread_local const ggml_cuda_plan * running_plan = nullptr;

ggml_cuda_plan::ggml_cuda_plan(ggml_backend_cuda_context & ctx, const ggml_cgraph * cgraph, const bool may_fuse, const bool one_stream) :
        ggml_cuda_graph_query(cgraph), ctx(ctx), may_fuse(may_fuse), one_stream(one_stream), step_of(cgraph->n_nodes, -1) {
    if (!any_pass_enabled()) {
        return;
    }
    if (ggml_cuda_may_be_partial(cgraph)) {
        stop = size() - 1;
        cuts.push_back(stop);
    }

    const std::vector<ggml_op> ops = ops_of(cgraph);
    for (const ggml_cuda_pass & pass : all_passes()) {
        if (!pass.enabled()) {
            continue;
        }
        for (int i = 0; i < size(); ++i) {
            if (ops[i] == pass.anchor && ggml_cuda_does_work(node(i))) {
                pass.match(*this, i);
            }
        }
    }
    if (ggml_cuda_logs_declined()) {
        log_declined(*this);
    }
    std::sort(cuts.begin(), cuts.end());
    find_expiries();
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

void ggml_cuda_plan::cut_after(const int i) {
    cuts.push_back(i + 1);
}

int ggml_cuda_plan::claim(const int hint, ggml_cuda_fusion fusion) {
    if (!one_stream || (!may_fuse && fusion.nodes.size() > 1)) {
        return refuse(fusion, one_stream ? "fusion is off" : "the graph runs on several streams");
    }

    const auto is_replaced = [&](const ggml_tensor * t) { return t && ggml_cuda_contains(fusion.nodes, ggml_cuda_skip_views(t)); };
    if (std::any_of(fusion.inputs.begin(), fusion.inputs.end(), is_replaced)) {
        return refuse(fusion, "an operand is itself among the fused nodes");
    }

    std::vector<int> positions;
    positions.reserve(fusion.nodes.size());
    for (const ggml_tensor * t : fusion.nodes) {
        positions.push_back(find(t, hint));
        if (!is_free(positions.back())) {
            return -1;
        }
    }
    std::sort(positions.begin(), positions.end());

    step s = {{}, std::move(fusion.outputs), positions.back(), std::move(fusion.launch)};
    s.reads.reserve(2*positions.size());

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

    ggml_cuda_tensors & satisfied = fusion.served;
    satisfied.insert(satisfied.end(), fusion.nodes.begin(), fusion.nodes.end());

    for (const int i : positions) {
        const ggml_tensor * n = node(i);

        // An in-place node changes another tensor, so it cannot be left out.
        if (ggml_cuda_contains(s.writes, n) ? !can_defer(i, n, true) : n->view_src || escapes(i, satisfied)) {
            return refuse(fusion, "a node outside the fusion needs one of its results");
        }
        for (const ggml_tensor * src : n->src) {
            if (!src || is_replaced(src)) {
                continue;
            }
            if (!can_defer(i, src, false)) {
                return refuse(fusion, "a node in between overwrites an operand");
            }
            s.reads.push_back(src);
        }
    }

    for (const ggml_tensor * output : s.writes) {
        for (const ggml_tensor * other : s.writes) {
            if (other != output && ggml_cuda_overlap(output, other)) {
                return refuse(fusion, "two results overlap");
            }
        }
        for (const ggml_tensor * input : s.reads) {
            if (ggml_cuda_overlap(output, input) && !(fusion.may_alias && fusion.may_alias(output, input))) {
                return refuse(fusion, "a result overlaps an operand");
            }
        }
    }

    for (const int i : positions) {
        step_of[i] = steps.size();
        cuts.push_back(i);
    }
    steps.push_back(std::move(s));
    return positions.back();
}

ggml_cuda_shared_input * ggml_cuda_plan::share_input(const ggml_tensor * t, const ggml_cuda_columns_layout layout, const int position) {
    for (auto it = shared_inputs.rbegin(); it != shared_inputs.rend(); ++it) {
        if (it->tensor == t && it->columns.layout == layout) {
            it->first = std::min(it->first, position);
            it->last  = std::max(it->last,  position);
            return &*it;
        }
    }
    return &shared_inputs.emplace_back(ggml_cuda_shared_input{t, {layout, t->ne[0], ggml_nrows(t)}, {}, position, position});
}

ggml_cuda_shared_input * ggml_cuda_plan::find_input(const ggml_tensor * t) {
    const auto it = std::find_if(shared_inputs.begin(), shared_inputs.end(), [&](const ggml_cuda_shared_input & copy) { return copy.tensor == t; });
    return it == shared_inputs.end() ? nullptr : &*it;
}

// Claims put writes off, so only after the last of them is it known what runs while a copy is in use.
void ggml_cuda_plan::find_expiries() {
    for (ggml_cuda_shared_input & copy : shared_inputs) {
        const ggml_tensor * source = ggml_cuda_skip_views(copy.tensor);

        int made_at = find(source, copy.first);
        if (made_at >= 0 && step_of[made_at] >= 0) {
            const step & maker = steps[step_of[made_at]];

            // A write in place would have been one more reader, so floats that are left out never change.
            if (!ggml_cuda_contains(maker.writes, source)) {
                continue;
            }
            made_at = maker.position;
        }
        for (int i = copy.first; i < copy.last; ++i) {
            if (i != made_at && conflicts(i, copy.tensor, /*t_is_written =*/ false)) {
                expiries.emplace_back(i, &copy);
            }
        }
    }
    std::sort(expiries.begin(), expiries.end(), [](const auto & a, const auto & b) { return a.first > b.first; });
}

// Inputs that are not alive at the same time share a slot, so a whole model needs one or two.
void ggml_cuda_plan::place_inputs() {
    if (shared_inputs.empty()) {
        return;
    }

    std::vector<ggml_cuda_shared_input *> inputs;
    size_t slot_size = 0;
    for (ggml_cuda_shared_input & copy : shared_inputs) {
        inputs.push_back(&copy);
        slot_size = std::max<size_t>(slot_size, GGML_PAD(copy.columns.nbytes(ggml_nrows(copy.tensor)), 256));
    }
    std::sort(inputs.begin(), inputs.end(), [](const auto * a, const auto * b) { return a->first < b->first; });

    std::vector<int>    busy_until;
    std::vector<size_t> slots;
    for (const ggml_cuda_shared_input * copy : inputs) {
        const size_t slot = std::find_if(busy_until.begin(), busy_until.end(), [&](const int last) { return last < copy->first; }) - busy_until.begin();
        busy_until.resize(std::max(busy_until.size(), slot + 1));
        busy_until[slot] = copy->last;
        slots.push_back(slot);
    }

    scratch.alloc(ctx.pool(), busy_until.size()*slot_size);
    for (size_t i = 0; i < inputs.size(); ++i) {
        inputs[i]->columns.data = scratch.get() + slots[i]*slot_size;
    }
}

bool ggml_cuda_plan::run(const int i) {
    current = i;
    for (; !expiries.empty() && expiries.back().first < i; expiries.pop_back()) {
        expiries.back().second->ready = false;
    }
    if (step_of[i] < 0) {
        return false;
    }
    if (const step & s = steps[step_of[i]]; s.position == i) {
        // Until now the pool was as upstream has it.
        if (!scratch.get()) {
            place_inputs();
        }
        ++ggml_cuda_launch_count;
        s.launch(ctx);
    }
    return true;
}

int ggml_cuda_plan::free_until(const int i) const {
    const auto next = std::upper_bound(cuts.begin(), cuts.end(), i);
    return next == cuts.end() ? size() : *next;
}

const char * ggml_cuda_plan::prepared_q8_1(const ggml_tensor * src1) const {
    for (const ggml_cuda_shared_input & copy : shared_inputs) {
        if (copy.tensor == src1 && copy.ready && current <= copy.last && copy.columns.layout == GGML_CUDA_Q8_BLOCKS) {
            return copy.columns.data;
        }
    }
    return nullptr;
}

const char * ggml_cuda_prepared_q8_1(const ggml_tensor * src1) {
    return running_plan ? running_plan->prepared_q8_1(src1) : nullptr;
}
