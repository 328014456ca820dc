#include "matvec.cuh"

#include "ggml-cuda/device/launch.cuh"
#include "ggml-cuda/device/read-once.cuh"
#include "ggml-cuda/device/toggle.cuh"
#include "ggml-cuda/mmq-few.cuh"
#include "matvec-config.cuh"

#include <memory>

bool ggml_cuda_matvec_takes(const ggml_cuda_plan & plan, const ggml_tensor * mul_mat) {
    const ggml_tensor * y = mul_mat->src[1];
    return ampere_mma_available(plan.device().cc) && ggml_nrows(y) <= MATVEC_MAX_COLS &&
           !(y->ne[1] >= MATVEC_MMQ_FEW_COLS && ggml_cuda_should_use_mmq_few(mul_mat->src[0], y, nullptr, plan.device().cc));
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

// Whether t is a sum that no product's epilogue does. That takes a launch anyway, which may as well do the norm and quantize once.
static bool matvec_is_loose_sum(const ggml_cuda_plan & plan, const int i, const ggml_tensor * t) {
    return t->op == GGML_OP_ADD && t->src[0]->op != GGML_OP_MUL_MAT && t->src[1]->op != GGML_OP_MUL_MAT && plan.is_free(plan.find(t, i));
}

static matvec_args matvec_describe(const ggml_cuda_products & products) {
    const ggml_tensor * y = products.input();

    matvec_args args = {};
    args.ne0              = y->ne[0];
    args.ncols            = ggml_nrows(y);
    args.y                = {GGML_CUDA_Q8_PLANAR, y->ne[0], args.ncols};
    args.constant_weights = products.have_constant_weights();

    for (const ggml_cuda_product & p : products.all) {
        products.describe(p, args.matrices[args.n_matrices++]);
    }
    products.describe_glu(args);
    return args;
}

static bool matvec_claim_from(ggml_cuda_plan & plan, const int i, const ggml_cuda_products & products, const matvec_source & source, const matvec_selector select) {
    const ggml_tensor * y = products.input();

    ggml_cuda_fusion fusion = products.fusion();
    if (source.norm) {
        fusion.inputs.insert(fusion.inputs.end(), {source.x, source.weight});
        fusion.nodes.push_back(source.norm);
        if (source.weight) {
            fusion.nodes.push_back(y);
        }
    }

    // Some blocks write their results while others still read the floats. Any other input is quantized before the launch.
    const ggml_cuda_features & device = ggml_cuda_features_of(plan.device_id());

    const bool overwrites_source = std::any_of(fusion.outputs.begin(), fusion.outputs.end(), [&](const ggml_tensor * output) {
        return ggml_cuda_overlap(output, source.x) || (source.weight && ggml_cuda_overlap(output, source.weight));
    });
    const bool reads_floats = source.is_readable() && matvec_can_quantize(y->ne[0], device) && !overwrites_source;
    if (source.norm && !reads_floats) {
        return false;
    }

    // The input is shared only once the claim holds.
    const auto copy   = std::make_shared<ggml_cuda_shared_input *>();
    const auto window = products.window(device.window_bytes);
    fusion.launch = [=, &device, args = matvec_describe(products), next = ggml_cuda_next_weights(plan, i, y)](ggml_backend_cuda_context & ctx) mutable {
        if (reads_floats && !(*copy && (*copy)->ready)) {
            args.floats.x      = (const float *) source.x->data;
            args.floats.weight = source.weight ? (const float *) source.weight->data : nullptr;
            args.floats.eps    = source.norm ? ggml_get_op_params_f32(source.norm, 0) : 0.0f;
            args.floats.norm   = source.norm != nullptr;
        } else {
            args.y = (*copy)->columns;
            ggml_cuda_matvec_quantize(**copy, ctx.stream());
        }

        const ggml_cuda_kernel_launch_params params = matvec_configure(args, next, device, ctx.stream());
        const matvec_kernel                  kernel = select(args.ncols);
        ggml_cuda_share_sm(kernel, matvec_shared_budget(device));
        ggml_cuda_launch_reading_once(kernel, params, window.x, window.nbytes, args);
    };

    const int position = plan.claim(i, std::move(fusion));
    if (position >= 0 && !source.norm) {
        *copy = products.share_input(plan, GGML_CUDA_Q8_PLANAR, position);
    }
    return position >= 0;
}

bool ggml_cuda_matvec_claim(ggml_cuda_plan & plan, const int i, const ggml_cuda_products & products, const matvec_selector select) {
    if (products.is_quicker_upstream(plan.device().cc)) {
        return false;
    }
    const auto norm = matvec_norm_of(products.input());
    return (norm && !matvec_is_loose_sum(plan, i, norm->x) && matvec_claim_from(plan, i, products, *norm, select)) ||
           matvec_claim_from(plan, i, products, {products.input()}, select);
}

static constexpr ggml_cuda_product_kernel matvec_of_rows = {
    ggml_cuda_matvec_takes,
    [](ggml_cuda_plan & plan, const int i, const ggml_cuda_products & products) { return ggml_cuda_matvec_claim(plan, i, products, ggml_cuda_matvec_rows_kernel); },
};

// A launch that quantizes its input reads it while it writes its result, so the ADD must not get the input's memory.
static void matvec_arrange(const ggml_cuda_graph_layout & graph, const int i) {
    const ggml_tensor * next = i + 1 < graph.size() ? graph.node(i + 1) : nullptr;
    if (next && next->op == GGML_OP_ADD && ggml_cuda_is_product(graph.node(i)) && ampere_mma_available(graph.cc)) {
        graph.keep_alive(graph.node(i)->src[1], i + 1);
    }
}

bool ggml_cuda_matvec_enabled() {
    static const bool enabled = !ggml_cuda_legacy("GGML_CUDA_MATVEC_LEGACY");
    return enabled;
}

ggml_cuda_pass ggml_cuda_matvec_gated_pass() {
    const auto match = [](ggml_cuda_plan & plan, const int i) { ggml_cuda_match_gated(plan, i, matvec_of_rows); };
    return {GGML_CUDA_PASS_MATVEC_GATED, GGML_OP_GLU, ggml_cuda_matvec_enabled, match, nullptr};
}

ggml_cuda_pass ggml_cuda_matvec_pass() {
    const auto match = [](ggml_cuda_plan & plan, const int i) { ggml_cuda_match_product(plan, i, matvec_of_rows); };
    return {GGML_CUDA_PASS_MATVEC, GGML_OP_MUL_MAT, ggml_cuda_matvec_enabled, match, matvec_arrange};
}
