#include "experts-choose.cuh"
#include "ggml-cuda/device/counters.cuh"
#include "ggml-cuda/device/launch.cuh"
#include "ggml-cuda/device/read-once.cuh"
#include "matvec-config.cuh"

struct experts_matvec_args {
    matvec_args      product;
    experts_choices  choices;
    uint3            n_slots; // fastdiv
    int64_t          stride_token;
    int              stride_slot;
    experts_router   router;
    experts_sum_args sum;
    unsigned *       counters;
};

// blockIdx.y is a slot of a token. Each block chooses the token's experts for itself, which is quicker than a launch that does it once.
// A first product waits for the logits, and only then lets the next launch start. So a second one can load its weights before its own wait.
MATVEC_LAUNCH_BOUNDS(true)
static __global__ void experts_matvec(const experts_matvec_args args) {
#ifdef AMPERE_MMA_AVAILABLE
    __shared__ experts_chosen chosen;

    const experts_choices & choices = args.choices;

    const uint2 place  = fast_div_modulo(blockIdx.y, args.n_slots);
    const bool  shared = (int) place.y == choices.n_used;

    if (!args.product.constant_weights) {
        matvec_prefetch_norm(args.product);
        ggml_cuda_pdl_sync();
    }
    ggml_cuda_pdl_lc();

    if (matvec_warp() == 0 && !choices.ids) {
        experts_choose(args.router, choices, place.x, chosen);
    } else if (matvec_thread() == 0) {
        chosen.ids[place.y] = __ldcg(choices.ids + (int64_t) place.x*choices.stride + place.y);
    }
    __syncthreads();

    const matvec_slot     slot = {(int) blockIdx.y, shared ? 0 : chosen.ids[place.y], shared << args.product.gated, place.x*args.stride_token + place.y*args.stride_slot};
    const matvec_matrix & m    = args.product.matrices[slot.matrix];

    const int first = blockIdx.x*m.block_rows;
    const int end   = min(first + m.block_rows, m.rows);

    if ((uint32_t) slot.expert < (uint32_t) choices.n_experts) {
        matvec_block_of</*one_column =*/ true>(args.product, m, slot);
    } else {
        ggml_cuda_pdl_sync();
        for (int row = first + matvec_thread(); row < end; row += matvec_threads()) {
            m.dst[(int64_t) slot.index*m.rows + row] = 0.0f;
        }
    }
    if (!args.sum.dst) {
        return;
    }

    // The last slot to finish these rows adds them up.
    const int token = fast_div_modulo(blockIdx.y, args.n_slots).x;

    __syncthreads();
    if (__syncthreads_or(matvec_thread() == 0 && ggml_cuda_arrives_last(args.counters + token*gridDim.x + blockIdx.x, args.n_slots.z))) {
        const float * weights = choices.ids ? args.sum.weights + token*args.n_slots.z : chosen.weights;
        for (int row = first + 4*matvec_thread(); row < end; row += 4*matvec_threads()) {
            experts_add_up(args.sum, m.dst, weights, args.n_slots.z, token, row);
        }
    }
#else
    GGML_UNUSED(args);
    NO_DEVICE_CODE;
#endif // AMPERE_MMA_AVAILABLE
}

// A block's start and end take about as long as this many bytes of its weights, on an H100.
static constexpr int EXPERTS_BLOCK_COST = 96*1024;

// The number with which the SMs finish first. With many slots they take several blocks in turn.
static int experts_blocks_per_slot(const experts_product & product, const experts_choices & choices, const int nsm) {
    const int     n_pairs = choices.n_tokens*choices.n_slots();
    const int64_t nbytes  = (int64_t) product.rows()*product.matrices[0].weights->nb[1]*(product.glu ? 2 : 1);
    const auto    time    = [&](const int blocks) { return matvec_ceil_div(n_pairs*blocks, nsm)*(EXPERTS_BLOCK_COST + nbytes/blocks); };

    int best = 1;
    for (int blocks = 2; blocks <= nsm && blocks*choices.n_tokens <= GGML_CUDA_COUNTERS_PER_SM*nsm; ++blocks) {
        best = time(blocks) < time(best) ? blocks : best;
    }
    return best;
}

static void experts_launch(ggml_backend_cuda_context & ctx, const experts_job & job, const size_t step, const experts_input & input, float * dst) {
    const experts_choices & choices = job.choices;

    const bool is_last = step + 1 == job.products.size();
    const int  n_pairs = choices.n_tokens*choices.n_slots();

    // Each slot has its share of the device.
    ggml_cuda_features device = ggml_cuda_features_of(ctx.device);
    device.nsm               = experts_blocks_per_slot(job.products[step], choices, device.nsm);
    device.l2_bytes         /= n_pairs;
    device.shared_per_block -= sizeof(experts_chosen);

    experts_matvec_args args = {
        {}, choices, init_fastdiv_values(choices.n_slots()), input.stride_token, input.stride_slot, job.router, is_last ? job.sum : experts_sum_args{}, ggml_cuda_counters(ctx),
    };
    matvec_args & product = args.product;

    const ggml_cuda_weights window = job.products[step].describe(product, dst, device.window_bytes);

    product.ncols             = 1;
    product.y                 = {GGML_CUDA_Q8_PLANAR, product.ne0, 1};
    product.floats            = {input.x, input.weight, input.eps, input.norm};
    product.experts           = true;
    product.constant_weights &= step > 0;

    std::vector<ggml_cuda_weights> next;
    if (const ggml_tensor * x = job.products.back().matrices[0].weights; !is_last && ((uintptr_t) x->data | x->nb[2]) % 16 == 0) {
        next.push_back({(const char *) x->data, x->nb[2]});
        product.stride_next = x->nb[2];
    }

    const ggml_cuda_kernel_launch_params slot = matvec_configure(product, next, device, ctx.stream());
    ggml_cuda_share_sm(experts_matvec, matvec_shared_budget(device));
    ggml_cuda_launch_reading_once(experts_matvec, {dim3(slot.block_nums.x, n_pairs), slot.block_dims, slot.shmem, ctx.stream()}, window.x, window.nbytes, args);
}

void ggml_cuda_experts_of_few(ggml_backend_cuda_context & ctx, const experts_job & job, float * dst) {
    if (job.products.size() == 1) {
        return experts_launch(ctx, job, 0, job.input, dst);
    }
    const int     rows         = job.products[0].rows();
    const int64_t stride_token = (int64_t) rows*job.choices.n_slots();

    ggml_cuda_pool_alloc<float> hidden(ctx.pool(), stride_token*job.choices.n_tokens);
    experts_launch(ctx, job, 0, job.input, hidden.get());
    experts_launch(ctx, job, 1, {hidden.get(), stride_token, rows, rows, nullptr, 0.0f, false}, dst);
}
