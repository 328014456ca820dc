#include "gdn-step.cuh"

#include "gdn-match.cuh"
#include "gdn-prompt-kernel.cuh"
#include "ggml-cuda/device/launch.cuh"
#include "ggml-cuda/device/toggle.cuh"

// The kernel whose threads have at least so many columns or sequences each.
#define GDN_STEP_SELECT(kernel, own) ((own) <= 1 ? kernel<1> : (own) <= 2 ? kernel<2> : (own) <= 4 ? kernel<4> : kernel<GDN_STEP_MAX_OWN>)

static void gdn_step_cuda(gdn_step_args args, cudaStream_t stream) {
    const auto power_of_two = [](const int n) { return n <= 2 ? n : n <= 4 ? 4 : 8; };
    const auto log_warps    = [](const int n, const int own) { return n <= own ? 0 : n <= 2*own ? 1 : n <= 4*own ? 2 : 3; };

    const int own_cols = power_of_two(std::max(std::min(args.ncols(), 2), (args.ncols() + GDN_STEP_WARPS - 1)/GDN_STEP_WARPS));
    const int own_seqs = power_of_two(std::max(std::min(args.n_seqs, 2),  (args.n_seqs + GDN_STEP_WARPS - 1)/GDN_STEP_WARPS));

    args.log_conv_warps  = log_warps(args.ncols(), own_cols);
    args.log_state_warps = log_warps(args.n_seqs, own_seqs);

    const int gates        = 2*args.v_heads*args.ncols();
    const int conv_blocks  = args.conv_blocks() + (args.projects() ? gates : (gates + GDN_STEP_THREADS - 1)/GDN_STEP_THREADS);
    const int state_blocks = (args.v_heads*GDN_STEP_HEAD << args.log_state_warps) / (gdn_step_rows(own_seqs)*GDN_STEP_WARPS);

    for (const auto & [kernel, blocks] : {std::pair(GDN_STEP_SELECT(gdn_step_conv, own_cols), conv_blocks), std::pair(GDN_STEP_SELECT(gdn_step_state, own_seqs), state_blocks)}) {
        ggml_cuda_share_sm(kernel);
        ggml_cuda_kernel_launch(kernel, {dim3(blocks), dim3(GDN_STEP_THREADS), 0, stream}, args);
    }
}

static bool gdn_step_claim(ggml_cuda_plan & plan, const int i, const gdn_layer & l, const bool with_projections) {
    gdn_step_args    args = {};
    ggml_cuda_fusion fusion;
    fusion.nodes = l.nodes;

    const ggml_tensor * dt_bias    = l.biased->src[1];
    const ggml_tensor * a          = l.decay->src[1];
    const ggml_tensor * conv_store = gdn_step_describe_conv(plan, i, l, args, fusion.nodes);
    const ggml_tensor * state_cpy  = gdn_step_state_copy(plan, i, l.gdn->src[2]);
    if (!conv_store || !state_cpy) {
        return false;
    }

    const auto per_head = [&](const ggml_tensor * t) { return ggml_cuda_is_packed_f32(t) && ggml_is_vector(t) && t->ne[0] == args.v_heads; };

    ggml_cuda_tensors * projections = with_projections ? &fusion.nodes : nullptr;

    const int64_t state_size   = args.v_heads*GDN_STEP_HEAD*GDN_STEP_HEAD;
    const auto    state_target = gdn_step_copy_target(state_cpy, state_size, args);
    if (!state_target || !per_head(dt_bias) || !per_head(a) ||
            !gdn_step_describe_cache(l.state_get, l.gdn->src[5], *state_target, state_size, args, args.state) ||
            !gdn_step_describe_gate(plan, l.alpha(), args, projections, args.alpha) ||
            !gdn_step_describe_gate(plan, l.beta(),  args, projections, args.beta)) {
        return false;
    }

    args.dt_bias = (const float *) dt_bias->data;
    args.a       = (const float *) a->data;
    args.dst     = (float *) l.gdn->data;

    fusion.nodes.push_back(state_cpy);
    fusion.inputs  = {l.qkv(), l.conv->src[1], dt_bias, a, args.alpha.weights ? nullptr : l.alpha(), args.beta.weights ? nullptr : l.beta()};
    fusion.outputs = {l.gdn, conv_store, state_cpy};

    // The output is written by the second kernel, which reads only the state and its ids from the graph.
    fusion.may_alias = [&](const ggml_tensor * output, const ggml_tensor * input) {
        if (output == l.gdn) {
            return input != l.state_get->src[0] && input != l.state_get->src[1];
        }
        return input == output->src[output->op == GGML_OP_CPY ? 1 : 2] || input == (output == conv_store ? l.conv_get : l.state_get)->src[0];
    };
    fusion.launch = [=](ggml_backend_cuda_context & ctx) mutable {
        ggml_cuda_pool_alloc<float> mixed(ctx.pool(), args.ncols()*args.stride_mixed());
        args.mixed = mixed.get();
        gdn_step_cuda(args, ctx.stream());
    };
    return plan.claim(i, std::move(fusion)) >= 0;
}

// The delta rule, its gates and the gathering of the states stay with the backend.
static void gdn_prompt_claim(ggml_cuda_plan & plan, const int i, const gdn_layer & l) {
    gdn_step_args    args = {};
    ggml_cuda_fusion fusion;
    fusion.nodes = {l.window, l.conv, l.silu, l.norm[0], l.norm[1], l.scale[0], l.scale[1]};

    const auto is_f32x4 = [](const ggml_tensor * t) { return ggml_cuda_is_packed_f32(t) && (uintptr_t) t->data % sizeof(float4) == 0; };

    const ggml_tensor * store = gdn_step_describe_conv(plan, i, l, args, fusion.nodes);
    if (!store || ((uintptr_t) args.qkv | args.stride_qkv*sizeof(float)) % sizeof(float4) != 0 ||
            !is_f32x4(l.silu) || !is_f32x4(l.scale[0]) || !is_f32x4(l.scale[1]) || (int64_t) args.n_seqs*args.channels/GDN_STEP_HEAD > UINT16_MAX) {
        return;
    }

    const gdn_prompt_args prompt = {(const float *) l.conv_get->data, (float *) l.silu->data, {(float *) l.scale[0]->data, (float *) l.scale[1]->data}};

    const int  runs = (args.n_tokens.z - 1)/GDN_PROMPT_TOKENS + 1;
    const dim3 threads(WARP_SIZE, std::min(runs, GDN_PROMPT_WARPS));
    const dim3 blocks((runs - 1)/threads.y + 1, args.n_seqs*(args.channels/GDN_STEP_HEAD));

    fusion.inputs    = {l.qkv(), l.conv->src[1], l.conv_get};
    fusion.outputs   = {l.silu, l.scale[0], l.scale[1], store};
    fusion.may_alias = [&](const ggml_tensor * output, const ggml_tensor * input) { return output == store && input == store->src[store->op == GGML_OP_CPY ? 1 : 2]; };
    fusion.launch    = [=](ggml_backend_cuda_context & ctx) {
        ggml_cuda_kernel_launch(gdn_prompt_conv, {blocks, threads, 0, ctx.stream()}, args, prompt);
    };
    plan.claim(i, std::move(fusion));
}

// The backend fuses such an op with the copy of its state, and does not ask whether the state has another reader.
static bool gdn_step_guard_state(ggml_cuda_plan & plan, const int i, const ggml_tensor * x) {
    const bool is_private = gdn_step_state_copy(plan, i, x);
    if (!is_private) {
        plan.cut_after(i);
    }
    return is_private;
}

static void gdn_step_match(ggml_cuda_plan & plan, const int i) {
    const ggml_tensor * v = plan.node(i)->src[2];

    const bool is_private = gdn_step_guard_state(plan, i, v);
    const auto layer      = gdn_step_walk(plan.node(i));
    if (!layer) {
        return;
    }
    if (v->ne[2]*v->ne[3] > GDN_STEP_MAX_COLS) {
        gdn_prompt_claim(plan, i, *layer);
    } else if (is_private && !gdn_step_claim(plan, i, *layer, true)) {
        gdn_step_claim(plan, i, *layer, false);
    }
}

// The inputs are read when the last node runs. Whether those of a gate are its own or its projection's depends on the batch size.
static void gdn_step_arrange(const ggml_cuda_graph_layout & graph, const int i) {
    const auto layer = gdn_step_walk(graph.node(i));
    if (!layer) {
        return;
    }
    graph.keep_alive(layer->qkv(), i);
    graph.keep_alive(layer->conv_get, i);
    for (const ggml_tensor * gate : {layer->alpha(), layer->beta()}) {
        graph.keep_alive(gate, i);
        if (const ggml_tensor * projection = gdn_step_projection(gate)) {
            graph.keep_alive(projection->src[1], i);
        }
    }
}

static bool gdn_step_enabled() {
    static const bool enabled = !ggml_cuda_legacy("GGML_CUDA_GDN_LEGACY");
    return enabled;
}

ggml_cuda_pass ggml_cuda_gdn_step_pass() {
    return {GGML_CUDA_PASS_LAYER, GGML_OP_GATED_DELTA_NET, gdn_step_enabled, gdn_step_match, gdn_step_arrange};
}

ggml_cuda_pass ggml_cuda_ssm_scan_guard_pass() {
    const auto match = [](ggml_cuda_plan & plan, const int i) { gdn_step_guard_state(plan, i, plan.node(i)->src[1]); };
    return {GGML_CUDA_PASS_LAYER, GGML_OP_SSM_SCAN, gdn_step_enabled, match, nullptr};
}
