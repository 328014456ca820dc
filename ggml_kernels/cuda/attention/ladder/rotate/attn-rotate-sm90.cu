#include "attn-rotate.cuh"

#include "attn-int8.cuh"
#include "attn-round.cuh"
#include "ggml-attn.h"
#include "ggml-cuda/attention/prompt/prompt-expand.cuh"
#include "ggml-cuda/attention/prompt/prompt-launch.cuh"

// A tile of queries whose logits would be too coarse in 8 bits takes the exact engine.
template <int d>
__launch_bounds__(PROMPT_THREADS, 1)
static __global__ void attn_rotate(const GGML_CUDA_GRID_CONSTANT prompt_args args, const GGML_CUDA_GRID_CONSTANT attn_codes codes) {
#ifdef SM90_AVAILABLE
    const prompt_work work(args);

    const float * largest = codes.largest + codes.head(args, work.slice, work.head_kv)*(codes.q_blocks + codes.k_blocks);

    ggml_cuda_pdl_sync();

    static_assert(PROMPT_QUERIES == 2*GGML_ATTN_ROTATE_RUN);

    const float q_step = largest[work.first_query/GGML_ATTN_ROTATE_RUN + threadIdx.x % 2];

    float k_step = 0.0f;
    for (int i = threadIdx.x % WARP_SIZE; i < codes.k_blocks; i += WARP_SIZE) {
        k_step = fmaxf(k_step, largest[codes.q_blocks + i]);
    }
    if (ggml_cuda_any(args.scale*sqrtf(d)*warp_reduce_max<2>(q_step)*k_step > GGML_ATTN_ROTATE_BOUND)) {
        prompt_block<prompt_f16<d>, typename attn_codes_shape<d>::part_pair>(args, codes.maps);
    } else {
        prompt_block<attn_int8<d>>(args, codes);
    }
#else
    GGML_UNUSED_VARS(args, codes);
    NO_DEVICE_CODE;
#endif // SM90_AVAILABLE
}

static prompt_args attn_rotate_args(const ggml_tensor * dst) {
    ggml_attn_params params;
    memcpy(&params, dst->op_params, sizeof(params));

    prompt_args args = prompt_args::of(dst);
    args.scale = params.scale;
    return args;
}

template <int d>
static void attn_rotate_launch(ggml_backend_cuda_context & ctx, prompt_args args) {
    using shape = attn_codes_shape<d>;

    ggml_cuda_pool_alloc<char> copy(ctx.pool());
    if (args.k.type != GGML_TYPE_F16) {
        copy.alloc(prompt_expanded_bytes(args));
        args = prompt_expanded<d>(args, copy.get(), ctx.stream());
    }

    const prompt_launcher<shape> launcher(ctx, args);
    const prompt_tiles &         tiles = launcher.args.tiles;

    const int heads    = args.n_slices*args.n_head_kv;
    const int q_blocks = tiles.query_tiles*PROMPT_QUERIES/GGML_ATTN_ROTATE_RUN;
    const int k_blocks = std::clamp(attn_round_sm_blocks(d)*attn_device(ctx).nsm/heads, 1, tiles.cache_tiles*shape::runs);

    const size_t query_tiles = (size_t) heads*tiles.query_tiles;
    const size_t cache_tiles = (size_t) heads*tiles.cache_tiles;

    ggml_cuda_pool_alloc<char>  q    (ctx.pool(), query_tiles*PROMPT_QUERIES*d);
    ggml_cuda_pool_alloc<char>  k    (ctx.pool(), (cache_tiles + 1)*shape::k_bytes);
    ggml_cuda_pool_alloc<float> steps(ctx.pool(), cache_tiles*shape::tile_steps + query_tiles*PROMPT_QUERIES + heads*(q_blocks + k_blocks));

    launcher.classify();

    attn_codes codes = {};

    codes.q        = q.get();
    codes.k        = (char *) GGML_PAD((uintptr_t) k.get(), (uintptr_t) shape::k_bytes);
    codes.k_steps  = steps.get();
    codes.q_steps  = codes.k_steps + cache_tiles*shape::tile_steps;
    codes.largest  = codes.q_steps + query_tiles*PROMPT_QUERIES;
    codes.q_blocks = q_blocks;
    codes.k_blocks = k_blocks;
    codes.maps     = prompt_maps::of(args, shape::n);

    launcher.launch(attn_round<d>, dim3(heads*(q_blocks + k_blocks)), ATTN_ROUND_THREADS, 0, codes);
    launcher.attend(attn_rotate<d>, codes);
}

bool attn_rotate_supported(const ggml_tensor * dst) {
    return prompt_covers(dst) && attn_rotate_args(dst).scale > 0.0f && dst->src[1]->ne[2]*dst->ne[3] <= UINT16_MAX;
}

void attn_rotate_cuda(ggml_backend_cuda_context & ctx, ggml_tensor * dst) {
    prompt_with_head_size(dst->ne[0], [&](auto d) { attn_rotate_launch<decltype(d)::value>(ctx, attn_rotate_args(dst)); });
}
