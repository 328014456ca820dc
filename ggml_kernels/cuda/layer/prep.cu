#include "prep.cuh"

#include "ggml-cuda/fwht.cuh"
#include "ggml-cuda/mmvq.cuh"
#include "prep-kernel.cuh"
#include "prep-residual.cuh"
#include "ggml-cuda/device/launch.cuh"
#include "ggml-cuda/device/toggle.cuh"

#include <memory>

static constexpr int PREP_LOG_MIN = 6;  // as for the warp kernel in fwht.cu
static constexpr int PREP_LOG_MAX = 13; // beyond this the blocks read too much of the same input

// The nodes in front of a mat-vec, as far as they are stages of the kernel.
struct prep_chain {
    ggml_cuda_tensors nodes;

    const ggml_tensor * input     = nullptr; // the last node
    const ggml_tensor * transform = nullptr;
    const ggml_tensor * signs     = nullptr;
    const ggml_tensor * heads     = nullptr; // the value as [head, groups, repeats, columns], if they are permuted
    const ggml_tensor * value     = nullptr; // the node before the permutation and the signs, if it is in the chain
    const ggml_tensor * unary     = nullptr;
    const ggml_tensor * gate      = nullptr;
    const ggml_tensor * weight    = nullptr;
    const ggml_tensor * norm      = nullptr;
    const ggml_tensor * x_fwht    = nullptr;
    const ggml_tensor * x         = nullptr;
};

// Whether the product t is a transform no wider than most, that tiles the columns of y.
static bool prep_is_transform(const ggml_tensor * t, const ggml_tensor * y, const int64_t most) {
    const int64_t n = t->ne[0];
    return ggml_cuda_op_mul_mat_use_fwht(t) && t->src[1]->type == GGML_TYPE_F32 && (n & (n - 1)) == 0 && n >= 1 << PREP_LOG_MIN && n <= most && y->ne[0] % n == 0;
}

// Walks back from the input y of the mat-vec at position i. With with_value off it stops short of the norm and the gate.
// Only the input and the value can be written out, so the walk also stops at any other node with a second reader.
static prep_chain prep_walk(const ggml_cuda_graph_query & graph, const int i, const ggml_tensor * y, const bool with_value) {
    prep_chain chain;
    chain.input = ggml_cuda_skip_reshapes(y);
    chain.x     = y;

    const auto take = [&](const ggml_tensor * t, const bool may_escape = false) {
        const int j = ggml_cuda_is_packed_f32(t) && !t->view_src ? graph.find(t, i) : -1;
        if (j < 0 || !(may_escape || t == chain.input || !graph.escapes(j, chain.nodes))) {
            return false;
        }
        chain.nodes.push_back(t);
        return true;
    };
    const auto next = [&] { return ggml_cuda_skip_reshapes(chain.x); };

    if (const ggml_tensor * t = next(); t->op == GGML_OP_MUL_MAT) {
        const int64_t n = t->ne[0];
        if (!prep_is_transform(t, y, 1 << PREP_LOG_MAX) || !take(t)) {
            return chain;
        }
        chain.transform = t;
        chain.x         = t->src[1];

        // A norm's weight also looks like signs, but as the value it may have other readers.
        if (t = next(); t->op == GGML_OP_MUL && t->src[0]->op != GGML_OP_RMS_NORM && t->src[1]->ne[0] == y->ne[0] &&
                ggml_cuda_are_signs(t->src[0], t->src[1], n) && take(t)) {
            chain.signs = t->src[1];
            chain.x     = t->src[0];
        }

        if (t = next(); t->op == GGML_OP_CONT && t->src[0]->op == GGML_OP_PERMUTE) {
            const ggml_tensor * heads = t->src[0]->src[0];
            const int32_t *     axes  = t->src[0]->op_params;
            if (axes[0] == 0 && axes[1] == 2 && axes[2] == 1 && ggml_cuda_is_packed_f32(heads) && heads->ne[0] % PREP_HEAD == 0 &&
                    heads->ne[0]*heads->ne[1]*heads->ne[2] == y->ne[0] && take(t)) {
                chain.heads = heads;
                chain.x     = heads;
            }
        }
    }
    if (!with_value) {
        return chain;
    }

    const auto take_value = [&](const ggml_tensor * t) {
        if (!take(t, /*may_escape =*/ !chain.value)) {
            return false;
        }
        chain.value = chain.value ? chain.value : t;
        return true;
    };

    // A stage of two nodes is taken whole or not at all.
    if (const ggml_tensor * t = next(); t->op == GGML_OP_MUL && ggml_are_same_shape(t->src[0], t->src[1]) &&
            (ggml_cuda_is_unary(t->src[1], GGML_UNARY_OP_SILU) || ggml_cuda_is_unary(t->src[1], GGML_UNARY_OP_SIGMOID))) {
        const prep_chain before = chain;
        if (!take_value(t) || !take(t->src[1])) {
            return before;
        }
        chain.unary = t->src[1];
        chain.gate  = chain.unary->src[0];
        chain.x     = t->src[0];

        // Attention gates are copied out of the rows of Q.
        if (chain.gate->op == GGML_OP_CONT && take(chain.gate)) {
            chain.gate = chain.gate->src[0];
        }

        if (t = next(); t->op == GGML_OP_MUL_MAT && prep_is_transform(t, y, PREP_HEAD) && take(t)) {
            chain.x_fwht = t;
            chain.x      = t->src[1];
            return chain;
        }
    }

    const ggml_tensor * t    = next();
    const ggml_tensor * norm = t->op == GGML_OP_MUL ? t->src[0] : t;
    if (norm->op == GGML_OP_RMS_NORM && (norm->ne[0] == y->ne[0] || (norm->ne[0] == PREP_HEAD && y->ne[0] % PREP_HEAD == 0))) {
        const ggml_tensor * weight = t != norm ? t->src[1] : nullptr;
        if (weight && !(ggml_cuda_is_packed_f32(weight) && ggml_is_vector(weight) && weight->ne[0] == norm->ne[0])) {
            return chain;
        }
        const prep_chain before = chain;
        if (!take_value(t) || (weight && !take(norm))) {
            return before;
        }
        chain.weight = weight;
        chain.norm   = norm;
        chain.x      = norm->src[0];
    }
    return chain;
}

// Describes t as columns of ne0 values, if the kernel can load it four values at a time.
static bool prep_describe(const ggml_tensor * t, const int64_t ne0, prep_operand & operand) {
    if (t->type != GGML_TYPE_F32 || t->nb[0] != sizeof(float)) {
        return false;
    }

    int64_t run = ne0;
    size_t  nb_run = 0;
    size_t  nb_col = ne0*sizeof(float);

    if (!ggml_is_contiguous(t)) {
        // The dimensions from first on count the columns, and must do so with one stride.
        const int first = t->ne[0] == ne0 ? 1 : 2;
        if (first == 2 && t->ne[0]*t->ne[1] != ne0) {
            return false;
        }
        run    = t->ne[0];
        nb_run = first == 2 ? t->nb[1] : 0;

        int64_t ncols = 1;
        for (int d = first; d < GGML_MAX_DIMS; ncols *= t->ne[d++]) {
            if (t->ne[d] > 1 && ncols == 1) {
                nb_col = t->nb[d];
            } else if (t->ne[d] > 1 && t->nb[d] != ncols*nb_col) {
                return false;
            }
        }
    }

    operand = {(const float *) t->data, init_fastdiv_values(run), (int) (nb_run / sizeof(float)), (int64_t) (nb_col / sizeof(float))};
    return run % 4 == 0 && ((uintptr_t) t->data | nb_run | nb_col) % sizeof(float4) == 0 && nb_run*(ne0/run) <= INT_MAX;
}

// The kernel for transforms of width n, which is 1 for none.
template <int LOG_N = PREP_LOG_MAX>
static auto prep_select(const int64_t n, const bool gated) -> void (*)(prep_args) {
    if constexpr (LOG_N < PREP_LOG_MIN) {
        GGML_ASSERT(n == 1);
        return gated ? prep_activations<0, true> : prep_activations<0, false>;
    } else {
        return n != 1 << LOG_N ? prep_select<LOG_N - 1>(n, gated) : gated ? prep_activations<LOG_N, true> : prep_activations<LOG_N, false>;
    }
}

// The ADD in front of a chain that is only a norm of whole columns.
static prep_residual prep_residual_of(const ggml_cuda_graph_query & graph, const int i, const ggml_tensor * y, const prep_chain & chain) {
    const bool is_norm = chain.norm && chain.norm->ne[0] == y->ne[0] && !chain.transform && !chain.gate;
    return is_norm ? prep_residual_walk(graph, i, chain.x) : prep_residual{};
}

static bool prep_claim(ggml_cuda_plan & plan, const int i, const ggml_tensor * y, const prep_chain & chain, const prep_residual & residual = {}) {
    const auto floats  = [](const ggml_tensor * t) { return t ? (float *) t->data : nullptr; };
    const auto aligned = [](const ggml_tensor * t) { return !t || (uintptr_t) t->data % sizeof(float4) == 0; };

    prep_args args = {};
    args.ne0 = y->ne[0];
    if (chain.nodes.empty() || !prep_describe(chain.x, args.ne0, args.x) || (chain.gate && !prep_describe(chain.gate, args.ne0, args.gate)) ||
            !aligned(chain.weight) || !aligned(chain.signs) || !aligned(chain.value) || !aligned(chain.input)) {
        return false;
    }

    const int64_t n = chain.transform ? chain.transform->ne[0] : 1;

    args.x_fwht           = chain.x_fwht ? chain.x_fwht->ne[0] : 0;
    args.norm             = !chain.norm ? PREP_NORM_NONE : chain.norm->ne[0] == args.ne0 ? PREP_NORM_ROW : PREP_NORM_HEAD;
    args.eps              = chain.norm ? ggml_get_op_params_f32(chain.norm, 0) : 0.0f;
    args.weight           = floats(chain.weight);
    args.gate_is_silu     = chain.unary && ggml_cuda_is_unary(chain.unary, GGML_UNARY_OP_SILU);
    args.head             = init_fastdiv_values(chain.heads ? chain.heads->ne[0] : args.ne0);
    args.repeats          = init_fastdiv_values(chain.heads ? chain.heads->ne[2] : 1);
    args.groups           = chain.heads ? chain.heads->ne[1] : 1;
    args.signs            = floats(chain.signs);
    args.scale            = 1.0f / sqrtf(n);
    args.constant_vectors = (!chain.weight || ggml_cuda_is_constant(chain.weight)) && (!chain.signs || ggml_cuda_is_constant(chain.signs));

    // Products that are in the plan have asked for a layout and need nothing else. mul_mat_vec_q is offered its blocks beside the floats.
    const int                position = plan.find(chain.input, i);
    ggml_cuda_shared_input * asked    = plan.find_input(y);
    if (asked && !plan.unchanged(y, position, asked->first)) {
        return false;
    }

    ggml_cuda_fusion fusion;
    fusion.nodes  = chain.nodes;
    fusion.inputs = {chain.x, chain.gate, chain.weight, chain.signs};
    fusion.served = asked ? asked->readers : ggml_cuda_tensors{};

    if (plan.escapes(position, fusion.served)) {
        fusion.outputs.push_back(chain.input);
        (chain.transform ? args.input : args.value) = floats(chain.input);
    }
    if (chain.transform && chain.value && plan.escapes(plan.find(chain.value, i), chain.nodes)) {
        fusion.outputs.push_back(chain.value);
        args.value = floats(chain.value);
    }

    const auto copy = std::make_shared<ggml_cuda_shared_input *>(asked);
    const dim3 blocks((args.ne0 + PREP_TILE - 1) / PREP_TILE, ggml_nrows(y));

    const auto launch_of = [&](const auto kernel, auto kernel_args) {
        return [=](ggml_backend_cuda_context & ctx) mutable {
            kernel_args.columns = (*copy)->columns;
            (*copy)->ready   = true;
            ggml_cuda_share_sm(kernel);
            ggml_cuda_kernel_launch(kernel, {blocks, dim3(PREP_THREADS), 0, ctx.stream()}, kernel_args);
        };
    };

    if (residual.add) {
        std::optional<prep_residual_args> residual_args = prep_residual_describe(residual, args);
        if (!residual_args) {
            return false;
        }
        if (plan.escapes(plan.find(residual.add, i), chain.nodes)) {
            fusion.outputs.push_back(residual.add);
            residual_args->sum = floats(residual.add);
        }
        fusion.nodes.insert(fusion.nodes.end(), residual.nodes.begin(), residual.nodes.end());
        fusion.inputs = residual.inputs();
        fusion.inputs.push_back(chain.weight);
        fusion.launch = launch_of(prep_residual_select(blocks.x), *residual_args);
    } else {
        fusion.launch = launch_of(prep_select(n, chain.gate != nullptr), args);
    }
    if (plan.claim(i, std::move(fusion)) < 0) {
        return false;
    }

    if (!asked) {
        *copy = plan.share_input(y, GGML_CUDA_Q8_BLOCKS, position);

        // The blocks are on offer until the last reader, unless something changes the floats first.
        std::vector<int> uses = plan.later_uses(y, i);
        uses.insert(uses.begin(), i);
        for (const int j : uses) {
            if (plan.unchanged(y, (*copy)->last, j)) {
                (*copy)->last = j;
            }
        }
    }
    (*copy)->first = position;
    return true;
}

static bool prep_feeds(const ggml_tensor * mul_mat) {
    const ggml_tensor * y = mul_mat->src[1];
    return mul_mat->op == GGML_OP_MUL_MAT && ggml_is_quantized(mul_mat->src[0]->type) && ggml_cuda_is_packed_f32(y) && y->ne[0] <= (1 << 24);
}

static void prep_match(ggml_cuda_plan & plan, const int i) {
    const ggml_tensor * mul_mat = plan.node(i);
    if (!prep_feeds(mul_mat)) {
        return;
    }
    const ggml_tensor * y = mul_mat->src[1];

    const bool for_mmvq = ggml_nrows(y) <= MMVQ_MAX_BATCH_SIZE && ggml_cuda_should_use_mmvq(mul_mat->src[0]->type, plan.device().cc, y->ne[1]);
    if (!plan.is_free(plan.find(ggml_cuda_skip_reshapes(y), i)) || !(for_mmvq || plan.find_input(y))) {
        return;
    }

    const prep_chain    chain    = prep_walk(plan, i, y, /*with_value =*/ true);
    const prep_residual residual = prep_residual_of(plan, i, y, chain);
    if (residual.add && prep_claim(plan, i, y, chain, residual)) {
        return;
    }
    if (!prep_claim(plan, i, y, chain)) {
        prep_claim(plan, i, y, prep_walk(plan, i, y, /*with_value =*/ false));
    }
}

// The operands are read when the last node of the chain runs, by blocks that are already writing its results.
static void prep_arrange(const ggml_cuda_graph_layout & graph, const int i) {
    if (!prep_feeds(graph.node(i))) {
        return;
    }
    const ggml_tensor * y     = graph.node(i)->src[1];
    const prep_chain    chain = prep_walk(graph, i, y, /*with_value =*/ true);
    if (chain.nodes.empty()) {
        return;
    }
    ggml_cuda_tensors operands = prep_residual_of(graph, i, y, chain).inputs();
    operands.insert(operands.end(), {chain.x, chain.gate});
    for (const ggml_tensor * t : operands) {
        if (t && !ggml_cuda_is_constant(t)) {
            graph.keep_alive(t, graph.find(chain.input, i));
        }
    }
}

static bool prep_enabled() {
    static const bool enabled = !ggml_cuda_legacy("GGML_CUDA_PREP_LEGACY");
    return enabled;
}

ggml_cuda_pass ggml_cuda_prep_pass() {
    return {GGML_CUDA_PASS_MATVEC_INPUT, GGML_OP_MUL_MAT, prep_enabled, prep_match, prep_arrange};
}
