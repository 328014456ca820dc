#include "experts-config.cuh"
#include "ggml-cuda/device/launch.cuh"
#include "ggml-cuda/device/read-once.cuh"
#include "ggml-cuda/device/sm90.cuh"

#ifdef AMPERE_MMA_AVAILABLE

// Each worker streams its weights through its own ring, as in the mat-vec of dense weights.
struct experts_ring_loader {
    const matvec_args & args;
    const matvec_role & role;

    char * stages;

    __device__ __forceinline__ experts_ring_loader(const experts_block & block, const matvec_role & role, char * shared, int /*consumer*/, int /*part*/) :
        args(block.args.product), role(role), stages(shared + threadIdx.y*block.args.ring_bytes) {}

    __device__ __forceinline__ void init() const {}
    __device__ __forceinline__ void start (const experts_chosen &) const {}
    __device__ __forceinline__ void fill  (const experts_chosen &) const {}
    __device__ __forceinline__ void finish(const experts_chosen &) const {}

    template <typename format, int align>
    __device__ __forceinline__ void multiply(const char * x, const int stride_x, const char * column, float * terms, const uint32_t lane) const {
        matvec_ring</*one_column =*/ true, format, align> ring(args, role, x, stride_x, stages, lane);
        ring.refill(args, role);
        ring.refill(args, role);

#pragma unroll 1
        for (int chunk = role.k_warp; chunk*QUANT_CHUNK < args.ne0; chunk += role.k_warps) {
            matvec_column<format> y;
            y.load(column, args.y.padded, chunk, lane);
            matvec_run(args, role, role.row_begin, chunk, lane, ring, y, terms);
        }
    }
};

#endif // AMPERE_MMA_AVAILABLE

MATVEC_LAUNCH_BOUNDS(true)
static __global__ void experts_matvec(const experts_matvec_args args) {
#ifdef AMPERE_MMA_AVAILABLE
    experts_matvec_block<experts_ring_loader>(args);
#else
    GGML_UNUSED(args);
    NO_DEVICE_CODE;
#endif // AMPERE_MMA_AVAILABLE
}

// Half of a block's shared memory may go to its columns, and a sixth to its terms.
bool ggml_cuda_experts_fit_few(const experts_job & job, const ggml_cuda_features & device) {
    const auto fits = [&](const experts_product & product, const int64_t n_columns) {
        return n_columns*ggml_cuda_columns(GGML_CUDA_Q8_PLANAR, product.ne0(), 1).stride <= experts_shared_budget(device)/2;
    };
    return fits(job.products.front(), 1) && (!job.sum.dst || fits(job.products.back(), job.choices.n_slots()));
}

static void experts_launch(ggml_backend_cuda_context & ctx, const experts_job & job, const size_t step, float * dst, int32_t * ids = nullptr, float * weights = nullptr) {
    const ggml_cuda_features & device = ggml_cuda_features_of(ctx.device);

    const experts_input & input = job.input;

    const bool sums    = step > 0;
    const int  n_slots = job.choices.n_slots();

    experts_matvec_args args    = {};
    matvec_args &       product = args.product;

    const ggml_cuda_weights window = job.products[step].describe(product, dst, device.window_bytes);

    product.ncols  = 1;
    product.y      = {GGML_CUDA_Q8_PLANAR, product.ne0, 1};
    product.floats = {input.x, input.weight, input.eps, input.norm};

    args.choices      = job.choices;
    args.router       = job.router;
    args.sum          = sums ? job.sum : experts_sum_args{};
    args.ids          = ids;
    args.weights      = weights;
    args.stride_token = input.stride_token;
    args.stride_slot  = input.stride_slot;
    args.n_columns    = sums ? n_slots : 1;
    args.n_parts      = args.n_columns << product.gated;
    args.token_blocks = init_fastdiv_values(sums ? 1 : n_slots);
    args.has_bias     = std::any_of(product.matrices, product.matrices + product.n_matrices, [](const matvec_matrix & m) { return m.bias; });

    const ggml_cuda_kernel_launch_params params = experts_configure(args, device, ggml_cuda_sm90_available(ctx.device), ctx.stream());
    const experts_matvec_kernel          kernel = args.stage_bytes ? ggml_cuda_experts_bulk_kernel() : experts_matvec;

    ggml_cuda_share_sm(kernel, experts_shared_budget(device));
    ggml_cuda_launch_reading_once(kernel, params, window.x, window.nbytes, args);
}

void ggml_cuda_experts_of_few(ggml_backend_cuda_context & ctx, const experts_job & job, float * dst) {
    if (!job.sum.dst) {
        return experts_launch(ctx, job, 0, dst);
    }
    const int rows    = job.products[0].rows();
    const int n_slots = job.choices.n_slots();
    const int n_pairs = job.choices.n_tokens*n_slots;

    ggml_cuda_pool_alloc<float>   hidden (ctx.pool(), (size_t) n_pairs*rows);
    ggml_cuda_pool_alloc<int32_t> ids    (ctx.pool(), n_pairs);
    ggml_cuda_pool_alloc<float>   weights(ctx.pool(), n_pairs);

    experts_job down = job;
    down.input = {hidden.get(), (int64_t) n_slots*rows, rows, rows, nullptr, 0.0f, false};
    if (!job.choices.ids) {
        down.choices.ids    = ids.get();
        down.choices.stride = n_slots;
        down.sum.weights    = weights.get();
    }
    experts_launch(ctx, job, 0, hidden.get(), job.choices.ids ? nullptr : ids.get(), weights.get());
    experts_launch(ctx, down, 1, job.sum.dst);
}
