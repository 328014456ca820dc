#include "qkv-store.cuh"

#include "ggml-cuda/device/launch.cuh"
#include "ggml-cuda/device/toggle.cuh"
#include "qkv-match.cuh"

// Prompts take this launch too. rope.cu's frequencies are a few bits off, and far into a context its keys would be out of phase with our queries.

// Up to here a block is one warp, so that it finds room on an SM that the mat-vecs fill.
static constexpr int QKV_FEW_TOKENS = 8;

// From here on there are warps enough for each to take several tokens.
static constexpr int QKV_MANY_TOKENS = 128;
static constexpr int QKV_TURNS       = 4;

template <int turns>
static auto qkv_select(const int head_size) {
    return head_size <= QKV_CHUNK ? qkv_store<1, turns> : head_size <= 2*QKV_CHUNK ? qkv_store<2, turns> : qkv_store<QKV_MAX_HEAD/QKV_CHUNK, turns>;
}

// Describes the chain's input as heads, if the kernel can load it four values at a time.
static bool qkv_describe_input(const ggml_tensor * x, const qkv_args & args, qkv_part & part) {
    const int64_t width = ggml_nelements(x) / args.n_tokens;

    size_t nb_head  = args.head_size*sizeof(float);
    size_t nb_token = width*sizeof(float);
    if (x->ne[0] == args.head_size && x->ne[2] == args.n_tokens && x->ne[3] == 1) {
        nb_head  = x->nb[1];
        nb_token = x->nb[2];
    } else if (x->ne[0] == width && x->ne[1] == args.n_tokens) {
        nb_token = x->nb[1];
    } else if (!ggml_is_contiguous(x)) {
        return false;
    }

    part.heads        = width / args.head_size;
    part.x            = (const float *) x->data;
    part.stride_head  = nb_head / sizeof(float);
    part.stride_token = nb_token / sizeof(float);
    return x->type == GGML_TYPE_F32 && x->nb[0] == sizeof(float) && width <= INT_MAX/QKV_PARTS &&
           (int64_t) part.heads*args.head_size*args.n_tokens == ggml_nelements(x) && ((uintptr_t) x->data | nb_head | nb_token) % sizeof(float4) == 0;
}

static bool qkv_describe(const qkv_chain & chain, const qkv_args & args, qkv_part & part) {
    if (!qkv_describe_input(chain.x, args, part)) {
        return false;
    }
    const ggml_tensor * last     = chain.nodes.front();
    const bool          is_store = last->op == GGML_OP_SET_ROWS;

    part.bias     = chain.bias ? (const float *) chain.bias->data : nullptr;
    part.has_norm = chain.norm != nullptr;
    part.eps      = chain.norm ? ggml_get_op_params_f32(chain.norm, 0) : 0.0f;
    part.weight   = chain.weight ? (const float *) chain.weight->data : nullptr;
    part.has_rope = chain.rope != nullptr;
    part.fwht     = chain.transform ? chain.transform->ne[0] : 0;
    part.scale    = (chain.scale ? ggml_get_op_params_f32(chain.scale, 0) : 1.0f) / sqrtf(std::max(part.fwht, 1));
    part.dst      = (char *) last->data;
    part.type     = last->type;
    part.rows     = is_store ? (const int64_t *) last->src[1]->data : nullptr;
    part.nb_head  = ggml_row_size(last->type, args.head_size);
    part.nb_row   = is_store ? last->nb[1] : part.heads*part.nb_head;

    const size_t written = ggml_is_quantized(last->type) ? sizeof(uint16_t) : ggml_row_size(last->type, 4);
    return ((uintptr_t) part.bias | (uintptr_t) part.weight) % sizeof(float4) == 0 && ((uintptr_t) part.dst | part.nb_row) % written == 0;
}

static bool qkv_claim(ggml_cuda_plan & plan, const int i, const qkv_layer & layer) {
    const ggml_tensor * rope = layer[1].rope;

    const auto is_constant = [](const ggml_tensor * t) { return !t || ggml_cuda_is_constant(t); };

    qkv_args args = {};
    args.rope             = qkv_rope_of(rope);
    args.head_size        = rope->ne[0];
    args.n_tokens         = rope->ne[2];
    args.constant_vectors = is_constant(rope->src[2]);

    const int  turns = args.n_tokens < QKV_MANY_TOKENS ? 1 : QKV_TURNS;
    const dim3 threads(WARP_SIZE, args.n_tokens <= QKV_FEW_TOKENS ? 1 : QKV_MAX_WARPS);
    dim3       blocks(0, (args.n_tokens - 1)/(threads.y*turns) + 1);

    ggml_cuda_fusion fusion;
    fusion.inputs = {rope->src[1], rope->src[2]};
    for (int p = 0; p < QKV_PARTS; ++p) {
        const qkv_chain & chain = layer[p];
        if (chain.nodes.empty()) {
            continue;
        }
        if (!qkv_describe(chain, args, args.parts[p])) {
            return false;
        }
        blocks.x              += args.parts[p].heads;
        args.constant_vectors &= is_constant(chain.bias) && is_constant(chain.weight);

        const ggml_tensor * last = chain.nodes.front();
        fusion.nodes.insert(fusion.nodes.end(), chain.nodes.begin(), chain.nodes.end());
        fusion.inputs.insert(fusion.inputs.end(), {chain.x, chain.bias, chain.weight, args.parts[p].rows ? last->src[1] : nullptr});
        fusion.outputs.push_back(last);
    }

    const auto kernel = turns == 1 ? qkv_select<1>(args.head_size) : qkv_select<QKV_TURNS>(args.head_size);

    fusion.may_alias = [](const ggml_tensor * output, const ggml_tensor * input) { return output->op == GGML_OP_SET_ROWS && input == output->src[2]; };
    fusion.launch    = [=](ggml_backend_cuda_context & ctx) {
        ggml_cuda_share_sm(kernel);
        ggml_cuda_kernel_launch(kernel, {blocks, threads, 0, ctx.stream()}, args);
    };
    return blocks.y <= UINT16_MAX && plan.claim(i, std::move(fusion)) >= 0;
}

static void qkv_match(ggml_cuda_plan & plan, const int i) {
    for (const bool with_stores : {true, false}) {
        const auto layer = qkv_find(plan, i, with_stores);
        if (!layer) {
            continue;
        }
        const auto & [q, k, v] = *layer;
        if (qkv_claim(plan, i, *layer) || qkv_claim(plan, i, {q, k, {}}) || qkv_claim(plan, i, {{{}, k, v}})) {
            return;
        }
    }
}

// All operands are read when the last node runs.
static void qkv_arrange(const ggml_cuda_graph_layout & graph, const int i) {
    const auto layer = qkv_find(graph, i, /*with_stores =*/ true);
    if (!layer) {
        return;
    }
    int last = i;
    for (const qkv_chain & chain : *layer) {
        last = chain.nodes.empty() ? last : std::max(last, graph.find(chain.nodes.front(), i));
    }
    for (const qkv_chain & chain : *layer) {
        for (const ggml_tensor * node : chain.nodes) {
            for (const ggml_tensor * src : node->src) {
                if (src && !ggml_cuda_is_constant(src) && !ggml_cuda_contains(chain.nodes, ggml_cuda_skip_views(src))) {
                    graph.keep_alive(src, last);
                }
            }
        }
    }
}

static bool qkv_enabled() {
    static const bool enabled = !ggml_cuda_legacy("GGML_CUDA_QKV_LEGACY");
    return enabled;
}

ggml_cuda_pass ggml_cuda_qkv_store_pass() {
    return {GGML_CUDA_PASS_LAYER, GGML_OP_SET_ROWS, qkv_enabled, qkv_match, qkv_arrange};
}
