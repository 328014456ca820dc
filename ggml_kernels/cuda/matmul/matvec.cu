#include "matvec.cuh"

#include "ggml-cuda/device/launch.cuh"
#include "ggml-cuda/device/read-once.cuh"
#include "ggml-cuda/device/toggle.cuh"
#include "ggml-cuda/mmq-few.cuh"
#include "matvec-config.cuh"

#include <memory>
#include <utility>

bool ggml_cuda_matvec_takes_weights(const ggml_tensor * node, const int cc) {
    if (node->op != GGML_OP_MUL_MAT) {
        return false;
    }
    const ggml_tensor * x = node->src[0];
    return quant_layout_of(x->type).block_bytes > 0 && ggml_is_matrix(x) && ggml_is_contiguous_rows(x) &&
           x->ne[0] > 0 && x->ne[0] <= (1 << 24) && x->nb[1] <= INT_MAX/(2*MATVEC_TILE_ROWS) && x->ne[1] <= INT_MAX/2 &&
           node->src[1]->type == GGML_TYPE_F32 && node->type == GGML_TYPE_F32 && ampere_mma_available(cc);
}

std::optional<ggml_cuda_matvec_product> ggml_cuda_matvec_find(const ggml_cuda_plan & plan, const int i, const bool with_add) {
    if (!plan.is_free(i) || !ggml_cuda_matvec_takes_weights(plan.node(i), plan.device().cc)) {
        return std::nullopt;
    }
    const ggml_tensor * dst = plan.node(i);
    const ggml_tensor * x   = dst->src[0];
    const ggml_tensor * y   = dst->src[1];

    const bool even_columns = ggml_is_contiguous(y) || (ggml_is_matrix(y) && ggml_is_contiguous_rows(y));
    const bool whole_blocks = quant_alignment((uintptr_t) x->data | x->nb[1]) >= quant_alignment(x->nb[0]);
    if (ggml_nrows(y) > MATVEC_MAX_COLS || !even_columns || !whole_blocks || !ggml_is_contiguous(dst)) {
        return std::nullopt;
    }
    if (y->ne[1] >= MATVEC_MMQ_FEW_COLS && ggml_cuda_should_use_mmq_few(x, y, nullptr, plan.device().cc)) {
        return std::nullopt;
    }

    if (const int j = with_add ? plan.sole_reader(i) : -1; plan.is_free(j) && plan.node(j)->op == GGML_OP_ADD) {
        const ggml_tensor * add  = plan.node(j);
        const ggml_tensor * bias = add->src[add->src[0] == dst];

        const bool fits = ggml_are_same_shape(bias, dst) || (ggml_is_vector(bias) && bias->ne[0] == dst->ne[0]);
        if ((add->src[0] == dst || add->src[1] == dst) && fits && ggml_are_same_shape(add, dst) &&
                ggml_cuda_is_packed_f32(bias) && ggml_cuda_is_packed_f32(add)) {
            return ggml_cuda_matvec_product{dst, add, bias};
        }
    }
    return ggml_cuda_matvec_product{dst};
}

// What a launch with one column can read as floats: its input, or that of the RMS norm in front of it.
struct matvec_source {
    const ggml_tensor * x;
    const ggml_tensor * weight = nullptr;
    const ggml_tensor * norm   = nullptr;

    bool is_readable() const {
        const auto is_vector = [&](const ggml_tensor * t) {
            return ggml_cuda_is_packed_f32(t) && ggml_is_vector(t) && t->ne[0] == x->ne[0] && (uintptr_t) t->data % sizeof(float4) == 0;
        };
        return is_vector(x) && (!weight || is_vector(weight));
    }
};

// The RMS norm, with or without a weight, whose result is t.
static std::optional<matvec_source> matvec_norm_of(const ggml_tensor * t) {
    const ggml_tensor * norm = t->op == GGML_OP_MUL ? t->src[0] : t;
    if (norm->op != GGML_OP_RMS_NORM) {
        return std::nullopt;
    }
    return matvec_source{norm->src[0], t != norm ? t->src[1] : nullptr, norm};
}

// Whether t is a sum that no mat-vec's epilogue can do. That takes a launch anyway, which may as well do the norm and quantize once.
static bool matvec_is_loose_sum(const ggml_tensor * t) {
    return t->op == GGML_OP_ADD && t->src[0]->op != GGML_OP_MUL_MAT && t->src[1]->op != GGML_OP_MUL_MAT;
}

// The weights of the mat-vecs that read the first input after y, near position i.
static std::vector<matvec_weights> matvec_next_weights(const ggml_cuda_plan & plan, const int i, const ggml_tensor * y) {
    std::vector<matvec_weights> weights;
    const ggml_tensor * input = nullptr;

    for (int j = i + 1; j < std::min(plan.size(), i + plan.reach) && weights.size() < MATVEC_MAX_MATRICES; ++j) {
        const ggml_tensor * node = plan.node(j);
        if (!ggml_cuda_matvec_takes_weights(node, plan.device().cc) || node->src[1] == y) {
            continue;
        }
        if (input && node->src[1] != input) {
            break;
        }
        input = node->src[1];
        if (const ggml_tensor * x = node->src[0]; ggml_cuda_is_constant(x) && (uintptr_t) x->data % 16 == 0 && !ggml_is_empty(x)) {
            weights.push_back({(const char *) x->data, ggml_nbytes(x)});
        }
    }
    return weights;
}

static matvec_args matvec_describe(const std::vector<ggml_cuda_matvec_product> & products, const ggml_tensor * glu) {
    const ggml_tensor * y = products[0].mul_mat->src[1];

    matvec_args args = {};
    args.ne0              = y->ne[0];
    args.ncols            = ggml_nrows(y);
    args.y                = {GGML_CUDA_Q8_PLANAR, y->ne[0]};
    args.constant_weights = true;

    for (const ggml_cuda_matvec_product & p : products) {
        const ggml_tensor * x = p.mul_mat->src[0];

        matvec_matrix & m = args.matrices[args.n_matrices++];
        m.x           = (const char *) x->data;
        m.dst         = (float *) (glu ? glu : p.result())->data;
        m.bias        = p.bias ? (const float *) p.bias->data : nullptr;
        m.stride_x    = x->nb[1];
        m.stride_bias = p.bias && !ggml_is_vector(p.bias) ? x->ne[1] : 0;
        m.rows        = x->ne[1];
        m.type        = x->type;

        args.constant_weights &= ggml_cuda_is_constant(x);
    }
    if (glu) {
        args.gated     = true;
        args.glu_op    = ggml_get_glu_op(glu);
        args.glu_limit = ggml_get_op_params_f32(glu, 3);
    }
    return args;
}

static bool matvec_claim_from(ggml_cuda_plan & plan, const int i, const std::vector<ggml_cuda_matvec_product> & products, const ggml_tensor * glu,
        const matvec_source & source, const matvec_selector select) {
    const ggml_tensor * y = products[0].mul_mat->src[1];

    ggml_cuda_fusion fusion;
    for (const ggml_cuda_matvec_product & p : products) {
        fusion.inputs.push_back(p.bias);
        fusion.nodes.push_back(p.mul_mat);
        if (p.add) {
            fusion.nodes.push_back(p.add);
        }
        if (!glu) {
            fusion.outputs.push_back(p.result());
        }
    }
    if (glu) {
        fusion.nodes.push_back(glu);
        fusion.outputs.push_back(glu);
    }
    if (source.norm) {
        fusion.inputs.insert(fusion.inputs.end(), {source.x, source.weight});
        fusion.nodes.push_back(source.norm);
        if (source.weight) {
            fusion.nodes.push_back(y);
        }
    }

    // Some blocks write their results while others still read the floats.
    const ggml_cuda_features & device = ggml_cuda_features_of(ggml_cuda_get_device());

    const bool overwrites_source = std::any_of(fusion.outputs.begin(), fusion.outputs.end(), [&](const ggml_tensor * output) {
        return ggml_cuda_overlap(output, source.x) || (source.weight && ggml_cuda_overlap(output, source.weight));
    });
    const bool reads_floats = source.is_readable() && matvec_can_quantize(y->ne[0], device) && !overwrites_source;
    if (source.norm && !reads_floats) {
        return false;
    }

    // Any other input is quantized before the launch. A result can replace its own residual, which only the thread that writes it reads.
    fusion.may_alias = [&](const ggml_tensor * output, const ggml_tensor * input) {
        return std::all_of(products.begin(), products.end(), [&](const ggml_cuda_matvec_product & p) {
            const bool in_place = output == p.add && input->data == output->data && ggml_are_same_shape(input, output);
            return input != p.mul_mat->src[0] && (input != p.bias || in_place);
        });
    };

    // The input is shared only once the claim holds.
    const auto q8 = std::make_shared<ggml_cuda_q8_input *>();
    fusion.launch = [=, &device, args = matvec_describe(products, glu), next = matvec_next_weights(plan, i, y)](ggml_backend_cuda_context & ctx) mutable {
        if (reads_floats && !(*q8 && (*q8)->ready)) {
            args.floats.x      = (const float *) source.x->data;
            args.floats.weight = source.weight ? (const float *) source.weight->data : nullptr;
            args.floats.eps    = source.norm ? ggml_get_op_params_f32(source.norm, 0) : 0.0f;
            args.floats.norm   = source.norm != nullptr;
        } else {
            args.y = (*q8)->columns;
            if (!std::exchange((*q8)->ready, true)) {
                ggml_cuda_matvec_quantize(y, args.y, ctx.stream());
            }
        }

        const ggml_cuda_kernel_launch_params params = matvec_configure(args, next, device, ctx.stream());
        const matvec_weights                 window = matvec_window(args, device);
        const matvec_kernel                  kernel = select(args.ncols);
        ggml_cuda_share_sm(kernel, matvec_shared_budget(device));
        ggml_cuda_launch_reading_once(kernel, params, window.x, window.nbytes, args);
    };

    const int position = plan.claim(i, std::move(fusion));
    if (position >= 0 && !source.norm) {
        *q8 = plan.share_q8(y, GGML_CUDA_Q8_PLANAR, position);
        for (const ggml_cuda_matvec_product & p : products) {
            (*q8)->readers.push_back(p.mul_mat);
        }
    }
    return position >= 0;
}

bool ggml_cuda_matvec_claim(ggml_cuda_plan & plan, const int i, const std::vector<ggml_cuda_matvec_product> & products, const ggml_tensor * glu,
        const matvec_selector select) {
    const ggml_tensor * y = products[0].mul_mat->src[1];

    const auto norm = matvec_norm_of(y);
    return (norm && !matvec_is_loose_sum(norm->x) && matvec_claim_from(plan, i, products, glu, *norm, select)) ||
           matvec_claim_from(plan, i, products, glu, {y}, select);
}

// The GLUs with two operands that ggml_cuda_op_glu_single computes.
static bool matvec_takes_glu(const ggml_tensor * glu) {
    if (glu->op != GGML_OP_GLU || !glu->src[1] || ggml_get_op_params_i32(glu, 1) || !ggml_cuda_is_packed_f32(glu)) {
        return false;
    }
    switch (ggml_get_glu_op(glu)) {
        case GGML_GLU_OP_SWIGLU:
        case GGML_GLU_OP_GEGLU:
        case GGML_GLU_OP_SWIGLU_CLAMP:
            return true;
        case GGML_GLU_OP_SWIGLU_OAI:
            return ggml_get_op_params_f32(glu, 2) == 1.702f && ggml_get_op_params_f32(glu, 3) == 7.0f;
        default:
            return false;
    }
}

// The product whose result is t, near position i.
static std::optional<ggml_cuda_matvec_product> matvec_product_of(const ggml_cuda_plan & plan, const ggml_tensor * t, const int i) {
    const bool with_add = t->op == GGML_OP_ADD;
    const ggml_tensor * mul_mat = with_add ? t->src[t->src[0]->op != GGML_OP_MUL_MAT] : t;
    if (!ggml_cuda_matvec_takes_weights(mul_mat, plan.device().cc)) {
        return std::nullopt;
    }
    const auto product = ggml_cuda_matvec_find(plan, plan.find(mul_mat, i), with_add);
    return product && product->result() == t ? product : std::nullopt;
}

static void matvec_match_gated(ggml_cuda_plan & plan, const int i) {
    const ggml_tensor * glu = plan.node(i);
    if (!matvec_takes_glu(glu)) {
        return;
    }
    const auto gate = matvec_product_of(plan, glu->src[0], i);
    const auto up   = matvec_product_of(plan, glu->src[1], i);
    if (!gate || !up || gate->mul_mat == up->mul_mat || gate->mul_mat->src[1] != up->mul_mat->src[1]) {
        return;
    }
    // A block has one format. Any other pair runs as siblings.
    if (const ggml_tensor * x = up->mul_mat->src[0]; gate->mul_mat->src[0]->type == x->type && gate->mul_mat->src[0]->nb[1] == x->nb[1]) {
        ggml_cuda_matvec_claim(plan, i, {*up, *gate}, glu, ggml_cuda_matvec_rows_kernel);
    }
}

static void matvec_match(ggml_cuda_plan & plan, const int i) {
    for (const bool with_add : {true, false}) {
        const auto product = ggml_cuda_matvec_find(plan, i, with_add);
        if (!product || ggml_cuda_matvec_claim(plan, i, {*product}, nullptr, ggml_cuda_matvec_rows_kernel)) {
            return;
        }
    }
}

// A launch that quantizes its input reads it while it writes its result, so the ADD must not get the input's memory.
static void matvec_arrange(const ggml_cuda_graph_layout & graph, const int i) {
    const ggml_tensor * next = i + 1 < graph.size() ? graph.node(i + 1) : nullptr;
    if (next && next->op == GGML_OP_ADD && ggml_cuda_matvec_takes_weights(graph.node(i), graph.cc)) {
        graph.keep_alive(graph.node(i)->src[1], i + 1);
    }
}

bool ggml_cuda_matvec_enabled() {
    static const bool enabled = !ggml_cuda_legacy("GGML_CUDA_MATVEC_LEGACY");
    return enabled;
}

ggml_cuda_pass ggml_cuda_matvec_gated_pass() {
    return {GGML_CUDA_PASS_MATVEC_GATED, GGML_OP_GLU, ggml_cuda_matvec_enabled, matvec_match_gated, nullptr};
}

ggml_cuda_pass ggml_cuda_matvec_pass() {
    return {GGML_CUDA_PASS_MATVEC, GGML_OP_MUL_MAT, ggml_cuda_matvec_enabled, matvec_match, matvec_arrange};
}
