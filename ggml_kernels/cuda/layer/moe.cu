#include "moe.cuh"

#include "ggml-cuda/device/launch.cuh"
#include "moe-kernel.cuh"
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

static void moe_launch(ggml_backend_cuda_context & ctx, moe_logits_args args, experts_job job) {
    const experts_choices & choices = job.choices;

    ggml_cuda_pool_alloc<float> results(ctx.pool(), (size_t) choices.n_tokens*choices.n_slots()*job.sum.ne0);
    ggml_cuda_pool_alloc<float> logits(ctx.pool(), (size_t) choices.n_tokens*(choices.n_experts + 1));

    if (args.router) {
        job.router.logits = args.logits = logits.get() + choices.n_tokens;
    }
    if (args.shared_gate) {
        job.router.shared_logits = args.shared_logits = logits.get();
    }
    if (const int blocks = args.router_blocks() + (args.shared_gate != nullptr)) {
        ggml_cuda_share_sm(experts_logits);
        ggml_cuda_kernel_launch(experts_logits, {dim3(blocks, choices.n_tokens), dim3(MOE_THREADS), 0, ctx.stream()}, args);
    }
    ggml_cuda_experts_run(ctx, job, results.get());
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

    job.sum = {floats(tail.result), floats(e.weights), floats(tail.residual), tail.scale, e.down.rows()};

    moe_logits_args logits = {};
    if (reach >= MOE_CHOICE) {
        add(router->nodes);
        job.choices.ids           = nullptr;
        job.router                = router->args;
        job.router.logits         = floats(router->logits);
        job.router.bias           = floats(router->bias);
        job.router.selection_bias = floats(router->selection_bias);
    }
    if (reach >= MOE_PROJECTION) {
        if (job.choices.n_tokens > MOE_MAX_PROJECTED_TOKENS || !moe_is_projection(router->logits, e.input) || !aligned(router->logits->src[0])) {
            return false;
        }
        add({router->logits});
        logits.router = floats(router->logits->src[0]);
        logits.bias   = floats(router->bias ? router->bias : router->selection_bias);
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
        logits.shared_gate = floats(shared->gate);
    }
    if (!ggml_cuda_experts_can_run(plan, job) || !aligned(tail.result) || !aligned(tail.residual) || (shared && !aligned(shared->gate))) {
        return false;
    }

    logits.input     = job.input;
    logits.n_experts = job.choices.n_experts;

    const auto constant = [](const ggml_tensor * t) { return !t || ggml_cuda_is_constant(t); };
    logits.constant = constant(norm.weight) && constant(shared ? shared->gate : nullptr) && (!logits.router || constant(router->logits->src[0]));

    // Only the last launch writes to the graph, and it no longer reads the input.
    fusion.may_alias = [&](const ggml_tensor * output, const ggml_tensor * input) {
        const ggml_tensor * owner = ggml_cuda_skip_reshapes(input);
        return input == tail.residual ? input->data == output->data : owner == ggml_cuda_skip_reshapes(e.input) || input == norm.x;
    };
    fusion.launch = [=](ggml_backend_cuda_context & ctx) { moe_launch(ctx, logits, job); };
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
