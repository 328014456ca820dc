#include "matvec.cuh"

#include "matvec-config.cuh"
#include "ggml-cuda/device/launch.cuh"
#include "ggml-cuda/device/toggle.cuh"

#include <memory>
#include <utility>

template <typename dot>
MATVEC_LAUNCH_BOUNDS(dot)
static __global__ void matvec_2bit(const matvec_args args) {
    matvec_block<dot, 1>(args);
}

template <typename dot>
struct matvec_kernels {
    static constexpr matvec_kernel kernel = matvec_2bit<dot>;
};

static constexpr int MATVEC_QUANTIZE_THREADS = MATRIX_ROW_PADDING/4;

// For an input that no earlier launch has quantized.
__launch_bounds__(MATVEC_QUANTIZE_THREADS)
static __global__ void matvec_quantize(const float * x, const int ne0, const int64_t s1, const ggml_cuda_q8_columns y) {
    const int i = 4*(blockIdx.x*MATVEC_QUANTIZE_THREADS + threadIdx.x);
    x += blockIdx.y*s1 + i;

    ggml_cuda_pdl_lc();
    ggml_cuda_pdl_sync();
    ggml_cuda_q8_store(i < ne0 ? make_float4(x[0], x[1], x[2], x[3]) : make_float4(0.0f, 0.0f, 0.0f, 0.0f), y, blockIdx.y, i);
}

bool ggml_cuda_matvec_takes_weights(const ggml_tensor * node, const int cc) {
    if (node->op != GGML_OP_MUL_MAT) {
        return false;
    }
    const ggml_tensor * x = node->src[0];
    return (x->type == GGML_TYPE_Q2_0 || x->type == GGML_TYPE_Q1_0) && ggml_is_matrix(x) && ggml_is_contiguous_rows(x) &&
           x->ne[0] <= (1 << 24) && x->ne[1] <= INT_MAX/(2*MATVEC_MAX_MATRICES) &&
           node->src[1]->type == GGML_TYPE_F32 && node->type == GGML_TYPE_F32 && ampere_mma_available(cc);
}

std::optional<ggml_cuda_matvec_product> ggml_cuda_matvec_find(const ggml_cuda_plan & plan, const int i, const bool with_add) {
    if (!plan.is_free(i) || !ggml_cuda_matvec_takes_weights(plan.node(i), plan.device().cc)) {
        return std::nullopt;
    }
    const ggml_tensor * dst = plan.node(i);
    const ggml_tensor * y   = dst->src[1];

    const bool even_columns = ggml_is_contiguous(y) || (ggml_is_matrix(y) && ggml_is_contiguous_rows(y));
    if (ggml_nrows(y) > MATVEC_MAX_COLS || !even_columns || !ggml_is_contiguous(dst)) {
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

// The weights of the mat-vecs that read the first input after y, near position i.
static ggml_cuda_tensors matvec_next_weights(const ggml_cuda_plan & plan, const int i, const ggml_tensor * y) {
    ggml_cuda_tensors weights;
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
        if (ggml_cuda_is_constant(node->src[0]) && (uintptr_t) node->src[0]->data % 16 == 0) {
            weights.push_back(node->src[0]);
        }
    }
    return weights;
}

bool ggml_cuda_matvec_claim(ggml_cuda_plan & plan, const int i, const std::vector<ggml_cuda_matvec_product> & products, const ggml_tensor * glu,
        const ggml_cuda_matvec_selector select) {
    const ggml_tensor * x0 = products[0].mul_mat->src[0];
    const ggml_tensor * y  = products[0].mul_mat->src[1];

    matvec_args args = {};
    args.ncols            = ggml_nrows(y);
    args.row_bytes        = ggml_row_size(x0->type, x0->ne[0]);
    args.aligned          = true;
    args.constant_weights = true;

    ggml_cuda_fusion fusion;
    for (size_t k = 0; k < products.size(); ++k) {
        const auto & [mul_mat, add, bias] = products[k];
        const ggml_tensor * x   = mul_mat->src[0];
        const ggml_tensor * dst = glu ? glu : products[k].result();

        args.matrices[k] = {
            (const char *) x->data, (float *) dst->data, bias ? (const float *) bias->data : nullptr,
            (int64_t) x->nb[1], bias && !ggml_is_vector(bias) ? (int) x->ne[1] : 0, (int) x->ne[1],
        };
        args.rows             += x->ne[1];
        args.aligned          &= (uintptr_t) x->data % 16 == 0 && x->nb[1] % 16 == 0;
        args.constant_weights &= ggml_cuda_is_constant(x);

        fusion.inputs.push_back(bias);
        fusion.nodes.push_back(mul_mat);
        if (add) {
            fusion.nodes.push_back(add);
        }
        if (!glu) {
            fusion.outputs.push_back(dst);
        }
    }
    if (glu) {
        args.gated     = true;
        args.glu_op    = ggml_get_glu_op(glu);
        args.glu_limit = ggml_get_op_params_f32(glu, 3);
        fusion.nodes.push_back(glu);
        fusion.outputs.push_back(glu);
    }

    // The input is quantized before the launch. A result can replace its own residual, which only the thread that writes it reads.
    fusion.may_alias = [&](const ggml_tensor * output, const ggml_tensor * input) {
        return std::all_of(products.begin(), products.end(), [&](const ggml_cuda_matvec_product & p) {
            const bool in_place = output == p.add && input->data == output->data && ggml_are_same_shape(input, output);
            return input != p.mul_mat->src[0] && (input != p.bias || in_place);
        });
    };

    ggml_cuda_kernel_launch_params params = matvec_configure(args, x0->type, plan.device());
    const matvec_kernel            kernel = select(x0->type, args);

    args.next = matvec_configure_lookahead(matvec_next_weights(plan, i, y), params.block_nums.x, plan.device().cc);

    // The input is shared only once the claim holds.
    const auto q8 = std::make_shared<ggml_cuda_q8_input *>();
    fusion.launch = [=](ggml_backend_cuda_context & ctx) mutable {
        args.y        = (*q8)->columns;
        params.stream = ctx.stream();

        if (!std::exchange((*q8)->ready, true)) {
            const dim3 blocks(args.y.padded / MATRIX_ROW_PADDING, args.ncols);
            ggml_cuda_share_sm(matvec_quantize);
            ggml_cuda_kernel_launch(matvec_quantize, {blocks, dim3(MATVEC_QUANTIZE_THREADS), 0, params.stream},
                (const float *) y->data, (int) y->ne[0], ggml_is_contiguous(y) ? y->ne[0] : (int64_t) (y->nb[1] / sizeof(float)), args.y);
        }
        ggml_cuda_share_sm(kernel, matvec_shared_budget(ggml_cuda_info().devices[ctx.device]));
        ggml_cuda_kernel_launch(kernel, params, args);
    };

    const int position = plan.claim(i, std::move(fusion));
    if (position < 0) {
        return false;
    }
    *q8 = plan.share_q8(y, GGML_CUDA_Q8_CRUMBS, position);
    for (const ggml_cuda_matvec_product & p : products) {
        (*q8)->readers.push_back(p.mul_mat);
    }
    return true;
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
    if (gate && up && gate->mul_mat != up->mul_mat && gate->mul_mat->src[1] == up->mul_mat->src[1] &&
            gate->mul_mat->src[0]->type == up->mul_mat->src[0]->type) {
        ggml_cuda_matvec_claim(plan, i, {*up, *gate}, glu, matvec_select<matvec_kernels>);
    }
}

static void matvec_match(ggml_cuda_plan & plan, const int i) {
    for (const bool with_add : {true, false}) {
        const auto product = ggml_cuda_matvec_find(plan, i, with_add);
        if (!product || ggml_cuda_matvec_claim(plan, i, {*product}, nullptr, matvec_select<matvec_kernels>)) {
            return;
        }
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
    return {GGML_CUDA_PASS_MATVEC, GGML_OP_MUL_MAT, ggml_cuda_matvec_enabled, matvec_match, nullptr};
}
