#include "attn.cuh"

#include "pool/attn-pool.cuh"
#include "refine/attn-refine.cuh"
#include "rotate/attn-rotate.cuh"
#include "sketch/attn-sketch.cuh"
#include "attn-summarize.cuh"
#include "ggml-cuda/device/sm90.cuh"

// The versions of the ladder that have kernels. Any other is unsupported.
static const std::pair<const char *, attn_op> attn_versions[] = {
    {"pool",   {attn_pool_supported,     attn_pool_cuda}},
    {"refine", {attn_in_place_supported, attn_refine_cuda}},
    {"sketch", {attn_in_place_supported, attn_sketch_cuda}},
    {"rotate", {attn_rotate_supported,   attn_rotate_cuda, ggml_cuda_sm90_available}},
};

static attn_op attn_op_of(const ggml_tensor * dst) {
    if (dst->op == GGML_OP_ATTN_SUMMARIZE) {
        return {attn_summarize_supported, attn_summarize_cuda};
    }
    for (const auto & [name, op] : attn_versions) {
        if (strcmp(name, ggml_attn_version_name(attn_params(dst).version)) == 0) {
            return op;
        }
    }
    return {};
}

// The kernels count rows in 32 bits, with room to step past the last one.
static bool attn_is_countable(const ggml_tensor * t) {
    return !t || (t->ne[0] <= INT_MAX/2 && t->ne[1] <= INT_MAX/2 && t->ne[2]*t->ne[3] <= INT_MAX/2);
}

bool ggml_cuda_attn_supported(const int device, const ggml_tensor * dst) {
    const attn_op op = attn_op_of(dst);
    return op.supported && (!op.runs_on || op.runs_on(device)) &&
           ggml_nrows(dst) <= INT_MAX/2 && std::all_of(dst->src, dst->src + GGML_MAX_SRC, attn_is_countable) && op.supported(dst);
}

void ggml_cuda_attn(ggml_backend_cuda_context & ctx, ggml_tensor * dst) {
    attn_op_of(dst).compute(ctx, dst);
}
