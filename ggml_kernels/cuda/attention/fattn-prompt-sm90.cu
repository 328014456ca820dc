#include "fattn-prompt.cuh"

#include "ggml-cuda/device/toggle.cuh"
#include "ggml-cuda/fattn.cuh"
#include "ggml-impl.h"
#include "prompt/prompt-expand.cuh"
#include "prompt/prompt-launch.cuh"

// With fewer tokens in a sequence, most of a tile of queries is padding.
static constexpr int FATTN_PROMPT_MIN_TOKENS = 9;

// Our launches take 10 us at the least on an H100, so small problems stay with upstream's kernel. Few queries add a long merge of many splits.
static constexpr int64_t FATTN_PROMPT_MIN_PRODUCTS     = 1 << 26;
static constexpr int64_t FATTN_PROMPT_MIN_PRODUCTS_FEW = 1 << 30;
static constexpr int     FATTN_PROMPT_MANY_QUERIES     = 1024; // of a sequence, in all heads

// Upstream has its quick path only for a cache that is padded to so many rows.
static constexpr int FATTN_PROMPT_PADDED_ROWS = 256;

template <int d>
__launch_bounds__(PROMPT_THREADS, 1)
static __global__ void fattn_prompt(const GGML_CUDA_GRID_CONSTANT prompt_args args, const GGML_CUDA_GRID_CONSTANT prompt_maps maps) {
#ifdef SM90_AVAILABLE
    prompt_block<prompt_f16<d>>(args, maps);
#else
    GGML_UNUSED_VARS(args, maps);
    NO_DEVICE_CODE;
#endif // SM90_AVAILABLE
}

static prompt_args fattn_prompt_args(const ggml_tensor * dst) {
    prompt_args args = prompt_args::of(dst);

    args.sinks   = dst->src[4] ? (const float *) dst->src[4]->data : nullptr;
    args.scale   = ggml_get_op_params_f32(dst, 0);
    args.softcap = ggml_get_op_params_f32(dst, 2);
    return args;
}

// No ALiBi, hint of sparsity or operand that is unknown here. The largest product has to be the largest logit.
static bool fattn_prompt_is_plain(const ggml_tensor * dst) {
    return ggml_get_op_params_f32(dst, 0) > 0.0f && ggml_get_op_params_f32(dst, 1) == 0.0f && ggml_get_op_params_f32(dst, 2) >= 0.0f &&
           ggml_get_op_params_i32(dst, 4) == 0 && std::all_of(dst->src + 6, dst->src + GGML_MAX_SRC, [](const ggml_tensor * t) { return !t; });
}

static bool fattn_prompt_pays(const ggml_tensor * dst) {
    const ggml_tensor * q       = dst->src[0];
    const int64_t       columns = prompt_args::columns(dst);
    const int64_t       least   = q->ne[1]*q->ne[2] >= FATTN_PROMPT_MANY_QUERIES ? FATTN_PROMPT_MIN_PRODUCTS : FATTN_PROMPT_MIN_PRODUCTS_FEW;

    return q->ne[1] >= FATTN_PROMPT_MIN_TOKENS && (columns % FATTN_PROMPT_PADDED_ROWS != 0 || (double) ggml_nelements(q)*columns >= least);
}

template <int d>
static void fattn_prompt_launch(ggml_backend_cuda_context & ctx, const ggml_tensor * dst) {
    prompt_args args = fattn_prompt_args(dst);

    ggml_cuda_pool_alloc<char> scratch(ctx.pool());
    if (args.k.type != GGML_TYPE_F16) {
        // The backend leaves room behind the result for upstream's own copy.
        const size_t offset = GGML_PAD(ggml_nbytes(dst), 128);

        char * copy = (char *) dst->data + offset;
        if (dst->view_src || offset + prompt_expanded_bytes(args) > ggml_cuda_flash_attn_ext_get_alloc_size(ctx.device, dst)) {
            scratch.alloc(prompt_expanded_bytes(args));
            copy = scratch.get();
        }
        args = prompt_expanded<d>(args, copy, ctx.stream());
    }

    const prompt_launcher<prompt_f16_shape<d>> launcher(ctx, args);
    launcher.classify();
    launcher.attend(fattn_prompt<d>, prompt_maps::of(args, prompt_f16_shape<d>::n));
}

static void fattn_prompt_match(ggml_cuda_plan & plan, const int i) {
    const ggml_tensor * dst = plan.node(i);
    if (!plan.is_free(i) || !fattn_prompt_pays(dst) || !fattn_prompt_is_plain(dst) || !prompt_covers(dst) ||
            !ggml_cuda_sm90_available(plan.device_id())) {
        return;
    }

    ggml_cuda_fusion fusion;
    fusion.nodes   = {dst};
    fusion.outputs = {dst};
    fusion.inputs  = {dst->src, dst->src + 6};
    fusion.launch  = [dst](ggml_backend_cuda_context & ctx) {
        prompt_with_head_size(dst->src[0]->ne[0], [&](auto d) { fattn_prompt_launch<decltype(d)::value>(ctx, dst); });
    };
    plan.claim(i, std::move(fusion));
}

static bool fattn_prompt_enabled() {
    static const bool enabled = !ggml_cuda_legacy("GGML_CUDA_FATTN_PROMPT_LEGACY");
    return enabled;
}

// It comes after the pass for decode steps, which keeps what it takes.
ggml_cuda_pass ggml_cuda_fattn_prompt_pass() {
    return {GGML_CUDA_PASS_SINGLE_OP, GGML_OP_FLASH_ATTN_EXT, fattn_prompt_enabled, fattn_prompt_match, nullptr};
}
