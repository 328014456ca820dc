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

// A tile should hold all the columns of nearly every expert, since each further one expands the weights again.
static gemm_kernel experts_select(const experts_choices & choices) {
    const int64_t mean = (int64_t) choices.n_tokens*choices.n_used/choices.n_experts;
    return choices.n_tokens <= 16 || mean < 10 ? gemm_kernel{experts_gemm<16>, 16} :
           choices.n_tokens <= 64 || mean < 48 ? gemm_kernel{experts_gemm<64>, 64} : gemm_kernel{experts_gemm<128>, 128};
}

void ggml_cuda_experts_of_many(ggml_backend_cuda_context & ctx, const experts_job & job, float * dst) {
    const experts_choices & choices = job.choices;
    const gemm_kernel       kernel  = experts_select(choices);

    const int n_experts = choices.n_experts + choices.shared;
    const int n_pairs   = choices.n_tokens*choices.n_slots();
    const int ncols     = n_pairs + (GGML_CUDA_BF16_COLUMNS - 1)*std::min(n_experts, n_pairs);

    ggml_cuda_pool_alloc<gemm_group> groups(ctx.pool(), n_experts + n_pairs/kernel.n);
    ggml_cuda_pool_alloc<int>        lists(ctx.pool(), 1 + ncols + n_pairs);

    const experts_order order = {choices, init_fastdiv_values(choices.n_slots()), kernel.n, groups.get(), lists.get(), lists.get() + 1, lists.get() + 1 + ncols};

    ggml_cuda_columns inputs[2] = {{GGML_CUDA_BF16, job.products.front().ne0(), ncols}, {GGML_CUDA_BF16, job.products.back().ne0(), ncols}};

    ggml_cuda_pool_alloc<char> scratch(ctx.pool(), inputs[0].nbytes(ncols) + (job.products.size() - 1)*inputs[1].nbytes(ncols));
    inputs[0].data = scratch.get();
    inputs[1].data = scratch.get() + inputs[0].nbytes(ncols);

    const dim3 gather_blocks(((inputs[0].padded - 1)/(4*EXPERTS_THREADS) + 1)*(job.input.stride_slot ? choices.n_slots() : 1), choices.n_tokens);

    ggml_cuda_share_sm(experts_sort);
    ggml_cuda_share_sm(experts_gather);
    ggml_cuda_kernel_launch(experts_sort,   {dim3((n_experts - 1)/EXPERTS_WARPS + 1), dim3(EXPERTS_THREADS), 0, ctx.stream()}, order);
    ggml_cuda_kernel_launch(experts_gather, {gather_blocks, dim3(EXPERTS_THREADS), 0, ctx.stream()}, order, job.input, inputs[0], dst, job.products.back().rows());

    for (size_t step = 0; step < job.products.size(); ++step) {
        gemm_args args = {};
        args.y       = inputs[step];
        args.next    = step + 1 < job.products.size() ? inputs[1] : ggml_cuda_columns{};
        args.routing = {order.groups, order.n_groups, order.pairs};

        const ggml_cuda_weights window = job.products[step].describe(args, dst, ggml_cuda_features_of(ctx.device).window_bytes);
        ggml_cuda_gemm_launch(ctx, args, kernel, choices.n_tokens <= kernel.n ? window : ggml_cuda_weights{});
    }
}
