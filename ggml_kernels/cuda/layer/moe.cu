#include "moe.cuh"

#include "ggml-cuda/device/launch.cuh"
#include "moe-match.cuh"

// Each token reads the router for itself, so with more than this the backend's own product is quicker.
static constexpr int MOE_MAX_PROJECTED_TOKENS = 16;

// How far back a claim reaches. Each includes those before it.
enum moe_reach {
    MOE_EXPERTS,
    MOE_CHOICE,
    MOE_PROJECTION,
    MOE_NORM,
};

static void moe_launch(ggml_backend_cuda_context & ctx, std::optional<moe_route_args> route, experts_job job, moe_sum_args sum) {
    const experts_choices & choices = job.choices;

    const size_t n_pairs = (size_t) choices.n_tokens*choices.n_slots();

    ggml_cuda_pool_alloc<float>   floats(ctx.pool(), n_pairs*(sum.ne0 + 1) + (size_t) choices.n_tokens*choices.n_experts);
    ggml_cuda_pool_alloc<int32_t> ids(ctx.pool(), n_pairs);

    if (route) {
        job.choices.ids    = ids.get();
        job.choices.stride = choices.n_used;

        route->choices  = choices;
        route->input    = job.input;
        route->ids      = ids.get();
        route->weights  = floats.get() + n_pairs*sum.ne0;
        route->logits   = route->router ? route->weights + n_pairs : route->logits;
        route->counters = ggml_cuda_counters(ctx);
        sum.weights     = route->weights;

        const dim3 blocks(std::max(1, route->router_blocks() + (route->shared_gate != nullptr)), choices.n_tokens);
        ggml_cuda_share_sm(experts_route);
        ggml_cuda_kernel_launch(experts_route, {blocks, dim3(MOE_THREADS), 0, ctx.stream()}, *route);
    }

    ggml_cuda_experts_run(ctx, job, floats.get());

    sum.terms   = floats.get();
    sum.n_slots = choices.n_slots();
    ggml_cuda_share_sm(experts_sum);
    ggml_cuda_kernel_launch(experts_sum, {dim3((sum.ne0 - 1)/(4*MOE_SUM_THREADS) + 1, choices.n_tokens), dim3(MOE_SUM_THREADS), 0, ctx.stream()}, sum);
}

static bool moe_claim(ggml_cuda_plan & plan, const int i, const moe_experts & e, const std::optional<moe_router> & router, const std::optional<moe_shared> & shared,
        const moe_reach reach) {
    const auto floats  = [](const ggml_tensor * t) { return t ? (float *) t->data : nullptr; };
    const auto aligned = [](const ggml_tensor * t) { return !t || (uintptr_t) t->data % sizeof(float4) == 0; };

    const moe_tail tail(plan, i, shared ? shared->add : e.sum);
    const moe_norm norm(e.input);

    ggml_cuda_fusion fusion;
    const auto add = [&](const ggml_cuda_tensors & nodes) { fusion.nodes.insert(fusion.nodes.end(), nodes.begin(), nodes.end()); };
    add(e.nodes);
    add(tail.nodes);
    fusion.outputs = {tail.result};
    fusion.inputs  = {tail.residual, reach < MOE_NORM ? e.input : nullptr};

    experts_job job = {
        {(const int32_t *) e.ids->data, (int) (e.ids->nb[1]/sizeof(int32_t)), (int) e.ids->ne[0], (int) e.down.matrices[0].weights->ne[2], (int) e.ids->ne[1], shared.has_value()},
        ggml_cuda_experts_input_of(e.input),
        {e.gated, e.down},
    };

    std::optional<moe_route_args> route;
    if (reach >= MOE_CHOICE) {
        add(router->nodes);
        route                 = router->args;
        route->logits         = floats(router->logits);
        route->bias           = floats(router->bias);
        route->selection_bias = floats(router->selection_bias);
    }
    if (reach >= MOE_PROJECTION) {
        if (job.choices.n_tokens > MOE_MAX_PROJECTED_TOKENS || !moe_is_projection(router->logits, e.input) || !aligned(router->logits->src[0])) {
            return false;
        }
        add({router->logits});
        route->router = floats(router->logits->src[0]);
    }
    if (reach >= MOE_NORM) {
        if (!norm.x) {
            return false;
        }
        add(norm.nodes);
        job.input = {floats(norm.x), norm.x->ne[0], 0, (int) norm.x->ne[0], floats(norm.weight), ggml_get_op_params_f32(norm.nodes[0], 0), true};
    }
    if (shared) {
        add(shared->nodes);
        for (int k = 0; k < 3; ++k) {
            job.products[k/2].matrices.push_back({shared->matrices[k], nullptr, 0, shared->matrices[k]->ne[1]});
        }
        route->shared_gate = floats(shared->gate);
    }
    if (!ggml_cuda_experts_can_run(plan, job) || !aligned(tail.result) || !aligned(tail.residual) || (shared && !aligned(shared->gate))) {
        return false;
    }

    // Only the last launch writes to the graph, and it reads nothing of it but the residual and any weights that are given.
    fusion.may_alias = [&](const ggml_tensor * output, const ggml_tensor * input) {
        return (input != tail.residual || input->data == output->data) && (route || input != e.weights);
    };
    const moe_sum_args sum = {nullptr, floats(e.weights), floats(tail.residual), floats(tail.result), tail.scale, e.down.rows(), 0};
    fusion.launch = [=](ggml_backend_cuda_context & ctx) { moe_launch(ctx, route, job, sum); };
    return plan.claim(i, std::move(fusion)) >= 0;
}

static void moe_match(ggml_cuda_plan & plan, const int i) {
    const auto experts = moe_find_experts(plan, i);
    if (!experts) {
        return;
    }
    const auto router = moe_find_router(*experts);

    for (auto shared = router ? moe_find_shared(plan, i, *experts) : std::nullopt; router; shared.reset()) {
        for (const moe_reach reach : {MOE_NORM, MOE_PROJECTION, MOE_CHOICE}) {
            if (moe_claim(plan, i, *experts, router, shared, reach)) {
                return;
            }
        }
        if (!shared) {
            break;
        }
    }
    moe_claim(plan, i, *experts, std::nullopt, std::nullopt, MOE_EXPERTS);
}

// All operands are read when the last node runs, and which they are depends on the batch size.
static void moe_arrange(const ggml_cuda_graph_layout & graph, const int i) {
    const auto experts = moe_find_experts(graph, i);
    if (!experts) {
        return;
    }
    const auto router = moe_find_router(*experts);
    const auto shared = moe_find_shared(graph, i, *experts);
    const int  last   = graph.find(moe_tail(graph, i, shared ? shared->add : experts->sum).result, i);

    for (const ggml_tensor * t : {experts->input, moe_norm(experts->input).x, experts->ids, experts->weights, router ? router->logits : nullptr}) {
        if (t && last >= 0) {
            graph.keep_alive(t, last);
        }
    }
}

ggml_cuda_pass ggml_cuda_moe_pass() {
    return {GGML_CUDA_PASS_LAYER, GGML_OP_MUL_MAT_ID, ggml_cuda_experts_enabled, moe_match, moe_arrange};
}
