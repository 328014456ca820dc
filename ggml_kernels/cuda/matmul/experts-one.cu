#include "experts.cuh"

#include "ggml-cuda/device/launch.cuh"
#include "ggml-cuda/device/read-once.cuh"
#include "matvec-config.cuh"

// A first product waits for the ids, and only then lets the next launch start. So a second one can load its weights before its own wait.
MATVEC_LAUNCH_BOUNDS(true)
static __global__ void experts_matvec(const matvec_args args) {
#ifdef AMPERE_MMA_AVAILABLE
    if (!args.constant_weights) {
        matvec_prefetch_norm(args);
        ggml_cuda_pdl_sync();
    }
    ggml_cuda_pdl_lc();

    const bool        shared = (int) blockIdx.y == args.routing.n_used;
    const matvec_slot slot   = {(int) blockIdx.y, shared ? 0 : __ldcg(args.routing.ids + blockIdx.y), shared << args.gated};

    const matvec_matrix & m = args.matrices[slot.matrix];
    if ((uint32_t) slot.expert < (uint32_t) args.routing.n_experts) {
        matvec_block_of</*one_column =*/ true>(args, m, slot);
        return;
    }
    ggml_cuda_pdl_sync();
    for (int row = blockIdx.x*matvec_threads() + matvec_thread(); row < m.rows; row += gridDim.x*matvec_threads()) {
        m.dst[(int64_t) slot.index*m.rows + row] = 0.0f;
    }
#else
    GGML_UNUSED(args);
    NO_DEVICE_CODE;
#endif // AMPERE_MMA_AVAILABLE
}

static void experts_launch(ggml_backend_cuda_context & ctx, const experts_job & job, const size_t step, const experts_input & input, float * dst) {
    const experts_choices & choices = job.choices;

    // Each slot has its share of the device.
    ggml_cuda_features device = ggml_cuda_features_of(ctx.device);
    device.nsm       = std::max(1, device.nsm/choices.n_slots());
    device.l2_bytes /= choices.n_slots();
    if (getenv("K_L2")) device.l2_bytes = device.l2_bytes*atoi(getenv("K_L2"))/4;

    matvec_args args = {};
    const ggml_cuda_weights window = job.products[step].describe(args, dst, device.window_bytes);

    args.ncols             = 1;
    args.y                 = {GGML_CUDA_Q8_PLANAR, args.ne0, 1};
    args.floats            = {input.x, input.weight, input.eps, input.norm};
    args.routing           = {choices.ids, choices.n_used, choices.n_experts, input.stride_slot, 0};
    args.constant_weights &= step > 0;

    std::vector<ggml_cuda_weights> next;
    if (step + 1 < job.products.size()) {
        if (const ggml_tensor * x = job.products[step + 1].matrices[0].weights; ((uintptr_t) x->data | x->nb[2]) % 16 == 0) {
            next.push_back({(const char *) x->data, x->nb[2]});
            args.routing.stride_next = x->nb[2];
        }
    }

    const ggml_cuda_kernel_launch_params slot = matvec_configure(args, next, device, ctx.stream());
    ggml_cuda_share_sm(experts_matvec, matvec_shared_budget(device));
    ggml_cuda_launch_reading_once(experts_matvec, {dim3(slot.block_nums.x, choices.n_slots()), slot.block_dims, slot.shmem, ctx.stream()}, window.x, window.nbytes, args);
}

void ggml_cuda_experts_of_one(ggml_backend_cuda_context & ctx, const experts_job & job, float * dst) {
    if (job.products.size() == 1) {
        return experts_launch(ctx, job, 0, job.input, dst);
    }
    const int rows = job.products[0].rows();

    ggml_cuda_pool_alloc<float> hidden(ctx.pool(), (size_t) rows*job.choices.n_slots());
    experts_launch(ctx, job, 0, job.input, hidden.get());
    experts_launch(ctx, job, 1, {hidden.get(), 0, rows, rows, nullptr, 0.0f, false}, dst);
}
