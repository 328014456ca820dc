#include "$name-rows.cuh"

#include "ggml-cuda/device/launch.cuh"
#include "ggml-cuda/device/toggle.cuh"

static constexpr int ${SYMBOL}_THREADS = 256;

// SCALE, four values a thread.
__launch_bounds__(${SYMBOL}_THREADS)
static __global__ void $symbol(const float4 * x, float4 * dst, const float scale, const float bias, const int64_t n) {
    const int64_t i = (int64_t) blockIdx.x*${SYMBOL}_THREADS + threadIdx.x;

    // The next launch may start. Nothing that an earlier kernel wrote may be read before the wait.
    ggml_cuda_pdl_lc();
    ggml_cuda_pdl_sync();

    if (i < n) {
        const float4 v = x[i];
        dst[i] = make_float4(scale*v.x + bias, scale*v.y + bias, scale*v.z + bias, scale*v.w + bias);
    }
}

bool ggml_cuda_$symbol(ggml_backend_cuda_context & ctx, ggml_tensor * dst) {
    static const bool legacy = ggml_cuda_legacy("$toggle");

    const ggml_tensor * src = dst->src[0];
    if (legacy || src->type != GGML_TYPE_F32 || !ggml_is_contiguous(src) || !ggml_is_contiguous(dst) ||
            ((uintptr_t) src->data | (uintptr_t) dst->data | ggml_nbytes(dst)) % sizeof(float4) != 0) {
        return false;
    }

    const int64_t n = ggml_nbytes(dst)/sizeof(float4);
    const dim3    blocks((n + ${SYMBOL}_THREADS - 1)/${SYMBOL}_THREADS);
    ggml_cuda_launch($symbol, {blocks, dim3(${SYMBOL}_THREADS), 0, ctx.stream()},
        (const float4 *) src->data, (float4 *) dst->data, ggml_get_op_params_f32(dst, 0), ggml_get_op_params_f32(dst, 1), n);
    return true;
}
