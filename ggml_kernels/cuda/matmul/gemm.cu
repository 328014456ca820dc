#include "gemm.cuh"

#include "gemm-config.cuh"
#include "ggml-cuda/device/counters.cuh"
#include "ggml-cuda/device/launch.cuh"
#include "ggml-cuda/device/read-once.cuh"

#include <memory>

__launch_bounds__(GGML_CUDA_PREPARE_THREADS)
static __global__ void gemm_prepare(const float * x, const int ne0, const int64_t s1, const ggml_cuda_columns y) {
    ggml_cuda_prepare_chunk(x, ne0, s1, y);
}

void ggml_cuda_gemm_launch(ggml_backend_cuda_context & ctx, gemm_args args, const gemm_kernel & kernel, const ggml_cuda_weights & window) {
    const ggml_cuda_features & device = ggml_cuda_features_of(ctx.device);

    args.mailboxes = ggml_cuda_mailboxes(ctx);

    const ggml_cuda_kernel_launch_params params = gemm_configure(args, kernel.n, device, ctx.stream());
    ggml_cuda_share_sm(kernel.function, gemm_shared_budget(device));
    ggml_cuda_launch_reading_once(kernel.function, params, window.x, window.nbytes, args);
}

static gemm_args gemm_describe(const ggml_cuda_products & products) {
    gemm_args args = {};
    args.ne0              = products.input()->ne[0];
    args.ncols            = ggml_nrows(products.input());
    args.constant_weights = products.have_constant_weights();

    for (const ggml_cuda_product & p : products.all) {
        products.describe(p, args.matrices[args.n_matrices++]);
    }
    products.describe_glu(args);
    return args;
}

// The copy of a GLU that its one reader has asked for, once that has been claimed.
static ggml_cuda_shared_input * gemm_next_input(ggml_cuda_plan & plan, const int i, const ggml_tensor * glu, const ggml_cuda_product_kernel & family) {
    const int reader = plan.sole_reader(i);
    if (!plan.is_free(reader) || plan.node(reader)->src[1] != glu) {
        return nullptr;
    }
    ggml_cuda_match_product(plan, reader, family);

    ggml_cuda_shared_input * next = plan.find_input(glu);
    return next && !plan.escapes(i, next->readers) ? next : nullptr;
}

bool ggml_cuda_gemm_claim(ggml_cuda_plan & plan, const int i, const ggml_cuda_products & products, const gemm_kernel & kernel, const ggml_cuda_product_kernel & family) {
    ggml_cuda_fusion fusion = products.fusion();

    ggml_cuda_shared_input * next = products.glu ? gemm_next_input(plan, i, products.glu, family) : nullptr;
    if (next) {
        fusion.outputs = {};
        fusion.served  = next->readers;
    }

    const auto copy   = std::make_shared<ggml_cuda_shared_input *>();
    const auto window = products.window(ggml_nrows(products.input()) <= kernel.n ? ggml_cuda_features_of(plan.device_id()).window_bytes : 0);
    fusion.launch = [=, args = gemm_describe(products)](ggml_backend_cuda_context & ctx) mutable {
        ggml_cuda_prepare_input(**copy, gemm_prepare, ctx.stream());
        args.y = (*copy)->columns;
        if (next) {
            args.next   = next->columns;
            next->ready = true;
        }
        ggml_cuda_gemm_launch(ctx, args, kernel, window);
    };

    const int position = plan.claim(i, std::move(fusion));
    if (position < 0) {
        return false;
    }
    *copy = products.share_input(plan, GGML_CUDA_BF16, position);
    if (next) {
        next->first = position;
    }
    return true;
}

void ggml_cuda_gemm_match(ggml_cuda_plan & plan, const int i, const ggml_cuda_product_kernel & family) {
    ggml_cuda_match_siblings(plan, i, family);
    ggml_cuda_match_product(plan, i, family);
}

void ggml_cuda_gemm_arrange(const ggml_cuda_graph_layout & graph, const int i) {
    if (ggml_cuda_sm90_available(graph.device_id)) {
        ggml_cuda_arrange_siblings(graph, i);
    }
}
