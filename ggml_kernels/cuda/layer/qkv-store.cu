#include "qkv-store.cuh"

#include "ggml-impl.h"
#include "ggml-cuda/device/launch.cuh"
#include "ggml-cuda/device/toggle.cuh"

// From the projections of an attention layer to its operands, in one launch:
// the heads of Q and K are normalized and rotated, and those of K and V go to their rows of an F16 cache.

static constexpr int QKV_MAX_HEAD   = 512;
static constexpr int QKV_MAX_TOKENS = 8; // with more, the separate ops are no longer mostly latency

struct qkv_part {
    const float * src;
    int64_t       stride_head;
    int64_t       stride_token;
    int           heads;

    const float * weight; // nullptr for V, which is only converted
    float         eps;

    void *          dst;
    const int64_t * rows; // of the cache; nullptr for Q, which stays F32
    int64_t         stride_dst;
};

struct qkv_args {
    qkv_part q, k, v;

    const int32_t * pos;
    int             n_pairs;     // that are rotated: value i with value i + n_pairs
    int             sections[4]; // the pairs of each axis of the position
    bool            interleaved; // the first three axes take turns
    float           theta_scale;
    float           freq_scale;
    float           attn_factor;
};

static __device__ __forceinline__ int qkv_axis_of(const qkv_args & args, const int pair) {
    const int * n = args.sections;
    const int   i = pair % (n[0] + n[1] + n[2] + n[3]);

    if (args.interleaved) {
        return i/3 < (i % 3 == 0 ? n[0] : i % 3 == 1 ? n[1] : n[2]) ? i % 3 : 3;
    }
    return (i >= n[0]) + (i >= n[0] + n[1]) + (i >= n[0] + n[1] + n[2]);
}

// One block for each head of each token, and one thread for two of its values.
__launch_bounds__(QKV_MAX_HEAD/2)
static __global__ void qkv_store(const qkv_args args) {
    __shared__ float sums[QKV_MAX_HEAD/2/WARP_SIZE];

    const int  token = blockIdx.y;
    const int  size  = 2*blockDim.x;
    const bool is_q  = (int) blockIdx.x < args.q.heads;
    const bool is_v  = (int) blockIdx.x >= args.q.heads + args.k.heads;
    const int  head  = blockIdx.x - (is_q ? 0 : args.q.heads) - (is_v ? args.k.heads : 0);

    const qkv_part part = is_q ? args.q : is_v ? args.v : args.k;

    const int  pair    = threadIdx.x;
    const bool rotated = !is_v && pair < args.n_pairs;
    const int  i0      = rotated ? pair : 2*pair;
    const int  i1      = rotated ? pair + args.n_pairs : 2*pair + 1;

    const float *   src = part.src + token*part.stride_token + head*part.stride_head;
    const int32_t * pos = args.pos + qkv_axis_of(args, pair)*gridDim.y + token;

    if (!is_v) {
        ggml_cuda_prefetch_l2(part.weight + 2*pair);
    }
    ggml_cuda_pdl_sync();

    float2        x   = make_float2(src[i0], src[i1]);
    const int64_t row = is_q ? token : part.rows[token];

    if (!is_v) {
        const float2 weight = make_float2(part.weight[i0], part.weight[i1]);
        const float  theta  = args.freq_scale * (*pos * powf(args.theta_scale, pair));

        float sum = warp_reduce_sum<WARP_SIZE>(x.x*x.x + x.y*x.y);
        if (threadIdx.x % WARP_SIZE == 0) {
            sums[threadIdx.x / WARP_SIZE] = sum;
        }
        __syncthreads();

        sum = 0.0f;
        for (int i = 0; i < (int) blockDim.x/WARP_SIZE; ++i) {
            sum += sums[i];
        }
        const float scale = rsqrtf(sum/size + part.eps);
        x = make_float2(scale*x.x*weight.x, scale*x.y*weight.y);

        if (rotated) {
            const float c = cosf(theta) * args.attn_factor;
            const float s = sinf(theta) * args.attn_factor;
            x = make_float2(x.x*c - x.y*s, x.x*s + x.y*c);
        }
    }

    const int64_t at = row*part.stride_dst + head*size;
    if (is_q) {
        ((float *) part.dst)[at + i0] = x.x;
        ((float *) part.dst)[at + i1] = x.y;
    } else {
        ((half *) part.dst)[at + i0] = __float2half(x.x);
        ((half *) part.dst)[at + i1] = __float2half(x.y);
    }

    // Flash attention comes next, and must not start before Q is in memory.
    __threadfence();
    __syncthreads();
    ggml_cuda_pdl_lc();
}

// The nodes of a layer, in the order in which build_attn adds them.
struct qkv_layer {
    const ggml_tensor * q_rope;
    const ggml_tensor * k_rope;
    const ggml_tensor * k_store;
    const ggml_tensor * v_store;
    int                 last; // the position of v_store
};

// The input of the norm in front of a ROPE, or nullptr.
static const ggml_tensor * qkv_source_of(const ggml_tensor * rope) {
    const bool normed = rope->op == GGML_OP_ROPE && rope->src[0]->op == GGML_OP_MUL && rope->src[0]->src[0]->op == GGML_OP_RMS_NORM;
    return normed ? rope->src[0]->src[0]->src[0] : nullptr;
}

// Matches the ops around the SET_ROWS of K at position i. They do not depend on the batch size.
static std::optional<qkv_layer> qkv_walk(const ggml_cuda_graph_query & graph, const int i) {
    qkv_layer l = {nullptr, ggml_cuda_skip_reshapes(graph.node(i)->src[0]), graph.node(i), nullptr, i + 1};
    if (!qkv_source_of(l.k_rope)) {
        return std::nullopt;
    }

    while (l.last < graph.size() && ggml_cuda_is_view(graph.node(l.last))) {
        ++l.last;
    }
    if (l.last == graph.size() || graph.node(l.last)->op != GGML_OP_SET_ROWS) {
        return std::nullopt;
    }
    l.v_store = graph.node(l.last);

    for (int j = i - 1; j >= std::max(0, i - graph.reach) && !l.q_rope; --j) {
        if (graph.node(j)->op == GGML_OP_ROPE && graph.node(j) != l.k_rope) {
            l.q_rope = graph.node(j);
        }
    }
    const bool alike = l.q_rope && qkv_source_of(l.q_rope) && l.q_rope->ne[0] == l.k_rope->ne[0] && l.q_rope->src[1] == l.k_rope->src[1] &&
        l.q_rope->src[2] == l.k_rope->src[2] && memcmp(l.q_rope->op_params, l.k_rope->op_params, GGML_MAX_OP_PARAMS) == 0;
    return alike && l.k_store->type == GGML_TYPE_F16 && l.v_store->type == GGML_TYPE_F16 ? std::optional(l) : std::nullopt;
}

// The plain rotation of NeoX pairs, with one axis or several. YaRN, frequency factors and offsets stay with rope.cu.
static bool qkv_describe_rotation(const ggml_tensor * rope, qkv_args & args) {
    const int mode = ggml_get_op_params_i32(rope, 2);

    args.pos         = (const int32_t *) rope->src[1]->data;
    args.n_pairs     = ggml_get_op_params_i32(rope, 1) / 2;
    args.interleaved = mode == GGML_ROPE_TYPE_IMROPE;
    args.theta_scale = powf(ggml_get_op_params_f32(rope, 5), -1.0f / args.n_pairs);
    args.freq_scale  = ggml_get_op_params_f32(rope, 6);
    args.attn_factor = ggml_get_op_params_f32(rope, 8);
    for (int axis = 0; axis < 4; ++axis) {
        args.sections[axis] = mode == GGML_ROPE_TYPE_NEOX ? axis == 0 : ggml_get_op_params_i32(rope, 11 + axis);
    }

    return (mode == GGML_ROPE_TYPE_NEOX || mode == GGML_ROPE_TYPE_MROPE || mode == GGML_ROPE_TYPE_IMROPE) && !rope->src[2] &&
           ggml_get_op_params_f32(rope, 7) == 0.0f && ggml_get_op_params_i32(rope, 15) == 0 &&
           args.sections[0] + args.sections[1] + args.sections[2] > 0;
}

static bool qkv_describe_normed(const ggml_tensor * rope, const int64_t n_tokens, qkv_part & part) {
    const ggml_tensor * x      = qkv_source_of(rope);
    const ggml_tensor * weight = rope->src[0]->src[1];

    part = {
        (const float *) x->data, (int64_t) (x->nb[1] / sizeof(float)), (int64_t) (x->nb[2] / sizeof(float)), (int) x->ne[1],
        (const float *) weight->data, ggml_get_op_params_f32(rope->src[0]->src[0], 0), rope->data, nullptr, x->ne[0]*x->ne[1],
    };
    return x->type == GGML_TYPE_F32 && x->nb[0] == sizeof(float) && x->ne[2] == n_tokens && x->ne[3] == 1 && ggml_cuda_is_packed_f32(rope) &&
           ggml_cuda_is_packed_f32(weight) && ggml_is_vector(weight) && weight->ne[0] == x->ne[0];
}

// Sends a part to the cache, one row a token.
static bool qkv_describe_store(const ggml_tensor * store, const int64_t n_tokens, qkv_part & part) {
    const ggml_tensor * rows = store->src[1];

    part.dst        = store->data;
    part.rows       = (const int64_t *) rows->data;
    part.stride_dst = store->nb[1] / sizeof(half);
    return store->src[0]->type == GGML_TYPE_F32 && ggml_is_matrix(store->src[0]) && store->src[0]->ne[1] == n_tokens &&
           rows->type == GGML_TYPE_I64 && ggml_is_contiguous(rows);
}

static void qkv_match(ggml_cuda_plan & plan, const int i) {
    const auto l = qkv_walk(plan, i);
    if (!l) {
        return;
    }
    const ggml_tensor * v = l->v_store->src[0];

    const int64_t size     = l->q_rope->ne[0];
    const int64_t n_tokens = l->q_rope->ne[2];

    qkv_args args = {};
    args.v = {(const float *) v->data, size, (int64_t) (v->nb[1] / sizeof(float)), (int) (v->ne[0] / size), nullptr, 0.0f, nullptr, nullptr, 0};

    if (n_tokens > QKV_MAX_TOKENS || size > QKV_MAX_HEAD || size % (2*WARP_SIZE) != 0 || v->ne[0] % size != 0 || !qkv_describe_rotation(l->k_rope, args) ||
            !qkv_describe_normed(l->q_rope, n_tokens, args.q) || !qkv_describe_normed(l->k_rope, n_tokens, args.k) ||
            !qkv_describe_store(l->k_store, n_tokens, args.k) || !qkv_describe_store(l->v_store, n_tokens, args.v)) {
        return;
    }

    ggml_cuda_fusion fusion;
    fusion.inputs  = {v};
    fusion.outputs = {l->q_rope, l->k_store, l->v_store};
    fusion.nodes   = {l->k_store, l->v_store};
    for (const ggml_tensor * rope : {l->q_rope, l->k_rope}) {
        fusion.nodes.insert(fusion.nodes.end(), {rope, rope->src[0], rope->src[0]->src[0]});
        fusion.inputs.insert(fusion.inputs.end(), {qkv_source_of(rope), rope->src[0]->src[1]});
    }

    fusion.holds_next_launch = true;

    fusion.may_alias = [](const ggml_tensor * output, const ggml_tensor * input) { return output->op == GGML_OP_SET_ROWS && input == output->src[2]; };
    fusion.launch    = [=](ggml_backend_cuda_context & ctx) {
        ggml_cuda_share_sm(qkv_store);
        ggml_cuda_kernel_launch(qkv_store, {dim3(args.q.heads + args.k.heads + args.v.heads, n_tokens), dim3(size/2), 0, ctx.stream()}, args);
    };
    plan.claim(i, std::move(fusion));
}

// The projections are read when the last node runs.
static void qkv_arrange(const ggml_cuda_graph_layout & graph, const int i) {
    if (const auto l = qkv_walk(graph, i)) {
        graph.keep_alive(qkv_source_of(l->q_rope), l->last);
        graph.keep_alive(qkv_source_of(l->k_rope), l->last);
    }
}

static bool qkv_enabled() {
    static const bool enabled = !ggml_cuda_legacy("GGML_CUDA_QKV_LEGACY");
    return enabled;
}

ggml_cuda_pass ggml_cuda_qkv_store_pass() {
    return {GGML_CUDA_PASS_LAYER, GGML_OP_SET_ROWS, qkv_enabled, qkv_match, qkv_arrange};
}
