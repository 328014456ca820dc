#include "experts-choose.cuh"
#include "experts-sort.cuh"
#include "gemm.cuh"
#include "gemm-kernel.cuh"
#include "ggml-cuda/device/features.cuh"
#include "ggml-cuda/device/launch.cuh"

template <int N>
GEMM_LAUNCH_BOUNDS(N)
static __global__ void experts_gemm(const gemm_args args) {
    gemm_block<N, /*experts =*/ true>(args);
}

// A warp for each token.
__launch_bounds__(WARP_SIZE)
static __global__ void experts_route(const experts_router router, const experts_choices choices, int32_t * ids, float * weights) {
#ifdef SM90_AVAILABLE
    __shared__ experts_chosen chosen;

    ggml_cuda_pdl_lc();
    ggml_cuda_pdl_sync();
    experts_choose(router, choices, blockIdx.x, choices.n_used, chosen);
    experts_publish(router, choices, blockIdx.x, chosen, ids, weights);
#else
    GGML_UNUSED_VARS(router, choices, ids, weights);
    NO_DEVICE_CODE;
#endif // SM90_AVAILABLE
}

#ifdef SM90_AVAILABLE

// Values i to i + 3 of a token's sum. The slots are added in their order, so every run gives the same bits.
static __device__ __forceinline__ void experts_add_up(const experts_sum_args & args, const float * terms, const float * weights, const int n_slots, const int token, const int i) {
    constexpr int at_once = 9; // loads in flight: eight choices and a shared expert

    const int64_t at       = (int64_t) token*args.ne0 + i;
    const float4  residual = args.residual ? vec4_load(args.residual + at) : vec4_of(0.0f);

    terms += (int64_t) token*n_slots*args.ne0 + i;

    float4 sum = vec4_of(0.0f);
#pragma unroll 1
    for (int slot = 0; slot < n_slots; slot += at_once) {
        float4 values[at_once];
        float  factors[at_once];
#pragma unroll
        for (int k = 0; k < at_once; ++k) {
            values[k]  = slot + k < n_slots ? __ldcg((const float4 *) (terms + (slot + k)*args.ne0)) : vec4_of(0.0f);
            factors[k] = slot + k < n_slots ? weights[slot + k] : 0.0f;
        }
#pragma unroll
        for (int k = 0; k < at_once; ++k) {
            sum = vec4_fma(values[k], vec4_of(factors[k]), sum);
        }
    }
    *(float4 *) (args.dst + at) = vec4_fma(sum, vec4_of(args.scale), residual);
}

#endif // SM90_AVAILABLE

// blockIdx.y is the token.
__launch_bounds__(EXPERTS_THREADS)
static __global__ void experts_sum(const experts_sum_args args, const float * terms, const int n_slots) {
#ifdef SM90_AVAILABLE
    ggml_cuda_pdl_lc();
    ggml_cuda_pdl_sync();
    if (const int i = 4*(blockIdx.x*EXPERTS_THREADS + threadIdx.x); i < args.ne0) {
        experts_add_up(args, terms, args.weights + blockIdx.y*n_slots, n_slots, blockIdx.y, i);
    }
#else
    GGML_UNUSED_VARS(args, terms, n_slots);
    NO_DEVICE_CODE;
#endif // SM90_AVAILABLE
}

template <typename Kernel, typename... Args>
static void experts_launch(ggml_backend_cuda_context & ctx, const Kernel kernel, const dim3 blocks, const int threads, const Args &... args) {
    ggml_cuda_share_sm(kernel);
    ggml_cuda_kernel_launch(kernel, {blocks, dim3(threads), 0, ctx.stream()}, args...);
}

// A tile should hold all the columns of nearly every expert, since each further one expands the weights again.
static gemm_kernel experts_select(const experts_choices & choices) {
    const int64_t mean = (int64_t) choices.n_tokens*choices.n_used/choices.n_experts;
    return choices.n_tokens <= 16 || mean < 10 ? gemm_kernel{experts_gemm<16>, 16} :
           choices.n_tokens <= 64 || mean < 48 ? gemm_kernel{experts_gemm<64>, 64} : gemm_kernel{experts_gemm<128>, 128};
}

void ggml_cuda_experts_of_many(ggml_backend_cuda_context & ctx, const experts_job & job, float * dst) {
    experts_choices   choices = job.choices;
    experts_sum_args  sum     = job.sum;
    const gemm_kernel kernel  = experts_select(choices);

    const int n_experts = choices.n_experts + choices.shared;
    const int n_pairs   = choices.n_tokens*choices.n_slots();
    const int ncols     = n_pairs + (GGML_CUDA_BF16_COLUMNS - 1)*std::min(n_experts, n_pairs);

    ggml_cuda_pool_alloc<int32_t> ids(ctx.pool(), n_pairs);
    ggml_cuda_pool_alloc<float>   weights(ctx.pool(), n_pairs);
    if (!choices.ids) {
        experts_launch(ctx, experts_route, choices.n_tokens, WARP_SIZE, job.router, choices, ids.get(), weights.get());
        choices.ids    = ids.get();
        choices.stride = choices.n_slots();
        sum.weights    = weights.get();
    }

    ggml_cuda_pool_alloc<gemm_group> groups(ctx.pool(), n_experts + n_pairs/kernel.n);
    ggml_cuda_pool_alloc<int>        lists(ctx.pool(), 1 + ncols + n_pairs);

    const experts_order order = {choices, init_fastdiv_values(choices.n_slots()), kernel.n, groups.get(), lists.get(), lists.get() + 1, lists.get() + 1 + ncols};

    ggml_cuda_columns inputs[2] = {{GGML_CUDA_BF16, job.products.front().ne0(), ncols}, {GGML_CUDA_BF16, job.products.back().ne0(), ncols}};

    ggml_cuda_pool_alloc<char> scratch(ctx.pool(), inputs[0].nbytes(ncols) + (job.products.size() - 1)*inputs[1].nbytes(ncols));
    inputs[0].data = scratch.get();
    inputs[1].data = scratch.get() + inputs[0].nbytes(ncols);

    const dim3 gather_blocks(((inputs[0].padded - 1)/(4*EXPERTS_THREADS) + 1)*(job.input.stride_slot ? choices.n_slots() : 1), choices.n_tokens);

    experts_launch(ctx, experts_sort, (n_experts - 1)/EXPERTS_WARPS + 1, EXPERTS_THREADS, order);
    experts_launch(ctx, experts_gather, gather_blocks, EXPERTS_THREADS, order, job.input, inputs[0], dst, job.products.back().rows());

    for (size_t step = 0; step < job.products.size(); ++step) {
        gemm_args args = {};
        args.y       = inputs[step];
        args.next    = step + 1 < job.products.size() ? inputs[1] : ggml_cuda_columns{};
        args.routing = {order.groups, order.n_groups, order.pairs};

        const ggml_cuda_weights window = job.products[step].describe(args, dst, ggml_cuda_features_of(ctx.device).window_bytes);
        ggml_cuda_gemm_launch(ctx, args, kernel, choices.n_tokens <= kernel.n ? window : ggml_cuda_weights{});
    }
    if (sum.dst) {
        experts_launch(ctx, experts_sum, dim3((sum.ne0 - 1)/(4*EXPERTS_THREADS) + 1, choices.n_tokens), EXPERTS_THREADS, sum, dst, choices.n_slots());
    }
}
