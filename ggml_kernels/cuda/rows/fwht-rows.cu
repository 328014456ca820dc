#include "fwht-rows.cuh"

#include "ggml-cuda/fwht.cuh"
#include "fwht-tile.cuh"
#include "ggml-cuda/device/toggle.cuh"
#include "ggml-cuda/device/vec4.cuh"

// Narrower rows stay with the warp kernel in fwht.cu.
static constexpr int FWHT_ROWS_LOG_MIN = 9;
static constexpr int FWHT_ROWS_LOG_MAX = 15;

// Blocks of the narrowest row start more slowly than an H200's memory feeds them, so that kernel also keeps more than one wave of those.
static constexpr int FWHT_ROWS_WAVE_PER_SM = 16;

struct fwht_rows_args {
    const void *  src;
    float *       dst;
    const float * signs;
    uint3         sign_rows; // fastdiv: the signs span this many rows
    bool          constant_signs;
    float         scale;
};

// One block a row, within 64 registers. dst may be src, since a row is read whole before the first barrier.
template <int LOG_N, typename T, bool has_signs>
__launch_bounds__(fwht_tile<LOG_N>::T, 1024/fwht_tile<LOG_N>::T > 16 ? 16 : 1024/fwht_tile<LOG_N>::T)
static __global__ void fwht_rows(const fwht_rows_args args) {
    using tile = fwht_tile<LOG_N>;
    extern __shared__ float4 fwht_shared[];

    ggml_cuda_pdl_lc();

    const T * src = (const T *) args.src + (int64_t) blockIdx.x*tile::N;
    float *   dst =             args.dst + (int64_t) blockIdx.x*tile::N;

    if (has_signs && !args.constant_signs) {
        ggml_cuda_pdl_sync();
    }
    float4 factor[tile::E/4];
#pragma unroll
    for (int k = 0; k < tile::E/4; ++k) {
        factor[k] = vec4_of(args.scale);
        if constexpr (has_signs) {
            factor[k] = vec4_mul(vec4_load(args.signs + (int64_t) fastmodulo(blockIdx.x, args.sign_rows)*tile::N + tile::first_index(k)), args.scale);
        }
    }

    ggml_cuda_pdl_sync();
    float v[tile::E];
#pragma unroll
    for (int k = 0; k < tile::E/4; ++k) {
        vec4_unpack(v + 4*k, vec4_mul(vec4_load(src + tile::first_index(k)), factor[k]));
    }

    tile::transform(v, (float *) fwht_shared);

    dst += tile::template index<tile::HIGH>();
#pragma unroll
    for (int r = 0; r < tile::E; ++r) {
        dst[r << tile::HIGH] = v[r];
    }
}

using fwht_rows_launcher = void (*)(const fwht_rows_args & args, int64_t rows, cudaStream_t stream);

template <int LOG_N, typename T, bool has_signs>
static void fwht_rows_cuda(const fwht_rows_args & args, const int64_t rows, cudaStream_t stream) {
    using tile = fwht_tile<LOG_N>;
    constexpr size_t nbytes_shared = tile::shared_floats*sizeof(float);

    CUDA_SET_SHARED_MEMORY_LIMIT((fwht_rows<LOG_N, T, has_signs>), nbytes_shared);
    ggml_cuda_kernel_launch(fwht_rows<LOG_N, T, has_signs>, {dim3(rows), dim3(tile::T), nbytes_shared, stream}, args);
}

// nullptr if there is no kernel for this width, or the device lacks the shared memory for it.
template <int LOG_N = FWHT_ROWS_LOG_MIN>
static fwht_rows_launcher fwht_rows_select(const int64_t n, const ggml_type type, const bool has_signs, const size_t nbytes_shared) {
    if (n == fwht_tile<LOG_N>::N && fwht_tile<LOG_N>::shared_floats*sizeof(float) <= nbytes_shared) {
        return has_signs             ? fwht_rows_cuda<LOG_N, float, true> :
               type == GGML_TYPE_F32 ? fwht_rows_cuda<LOG_N, float, false> : fwht_rows_cuda<LOG_N, half, false>;
    }
    if constexpr (LOG_N < FWHT_ROWS_LOG_MAX) {
        return fwht_rows_select<LOG_N + 1>(n, type, has_signs, nbytes_shared);
    } else {
        return nullptr;
    }
}

// Claims the transform at position i, with the sign multiply if one is given.
static bool fwht_rows_claim(ggml_cuda_plan & plan, const int i, const ggml_tensor * mul) {
    const ggml_tensor * dst   = plan.node(i);
    const ggml_tensor * src   = mul ? mul->src[0] : dst->src[1];
    const ggml_tensor * signs = mul ? mul->src[1] : nullptr;

    const int64_t n    = dst->ne[0];
    const int64_t rows = ggml_nrows(dst);

    if (!signs && n == 1 << FWHT_ROWS_LOG_MIN && rows > FWHT_ROWS_WAVE_PER_SM*plan.device().nsm) {
        return false;
    }

    const fwht_rows_launcher launcher = fwht_rows_select(n, src->type, signs != nullptr, std::max(plan.device().smpb, plan.device().smpbo));
    if (!launcher || rows > INT_MAX || (uintptr_t) src->data % (4*ggml_type_size(src->type)) != 0 || (signs && (uintptr_t) signs->data % sizeof(float4) != 0)) {
        return false;
    }

    const fwht_rows_args args = {
        src->data, (float *) dst->data, signs ? (const float *) signs->data : nullptr,
        init_fastdiv_values(signs ? signs->ne[0]/n : 1), signs && ggml_cuda_is_constant(signs), 1.0f/sqrtf(n),
    };

    ggml_cuda_fusion fusion;
    fusion.nodes     = mul ? ggml_cuda_tensors{mul, dst} : ggml_cuda_tensors{dst};
    fusion.outputs   = {dst};
    fusion.may_alias = [=](const ggml_tensor *, const ggml_tensor * input) {
        return input == src && src->data == dst->data && src->type == dst->type;
    };
    fusion.launch = [=](ggml_backend_cuda_context & ctx) { launcher(args, rows, ctx.stream()); };
    return plan.claim(i, std::move(fusion)) >= 0;
}

// The sign multiply in front of a transform, or nullptr.
static const ggml_tensor * fwht_rows_sign_multiply(const ggml_tensor * dst) {
    const ggml_tensor * mul = ggml_cuda_skip_reshapes(dst->src[1]);
    return mul->op == GGML_OP_MUL && ggml_cuda_are_signs(mul->src[0], mul->src[1], dst->ne[0]) ? mul : nullptr;
}

static void fwht_rows_match(ggml_cuda_plan & plan, const int i) {
    if (!plan.is_free(i) || !ggml_cuda_op_mul_mat_use_fwht(plan.node(i))) {
        return;
    }
    const ggml_tensor * mul = fwht_rows_sign_multiply(plan.node(i));
    if (!mul || !fwht_rows_claim(plan, i, mul)) {
        fwht_rows_claim(plan, i, nullptr);
    }
}

// Otherwise the output can land partly on the input of the multiply.
static void fwht_rows_arrange(const ggml_cuda_graph_layout & graph, const int i) {
    if (!ggml_cuda_op_mul_mat_use_fwht(graph.node(i))) {
        return;
    }
    if (const ggml_tensor * mul = fwht_rows_sign_multiply(graph.node(i))) {
        graph.keep_alive(mul->src[0], i);
    }
}

static bool fwht_rows_enabled() {
    static const bool enabled = !ggml_cuda_legacy("GGML_CUDA_FWHT_LEGACY");
    return enabled;
}

ggml_cuda_pass ggml_cuda_fwht_rows_pass() {
    return {GGML_CUDA_PASS_SINGLE_OP, GGML_OP_MUL_MAT, fwht_rows_enabled, fwht_rows_match, fwht_rows_arrange};
}
