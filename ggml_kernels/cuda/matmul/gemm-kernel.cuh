#pragma once

// A product of quantized weights with many columns on Hopper's wgmma: for up to four matrices of any formats that share an input, or for experts.
//
// The grid has one block an SM. Under dependent launch the rings of weights fill while the kernel in front still runs.

#include "gemm-dot.cuh"
#include "gemm-epilogue.cuh"
#include "ggml-cuda/device/prefetch.cuh"

#ifdef SM90_AVAILABLE

template <int N, bool experts>
static __device__ __forceinline__ void gemm_multiply(const gemm_args & args, gemm_pipeline<N> pipeline) {
    const int place = threadIdx.x/WARP_SIZE*16 + threadIdx.x % WARP_SIZE/4; // of the lane's first row

    gemm_schedule<N, experts> run(args);
    bool                      has_work = run.next(args);
    if (!experts) {
        ggml_cuda_pdl_sync();
    }

    for (; has_work; has_work = run.next(args)) {
        const gemm_matrix & m = args.matrices[run.matrix];

        const uint32_t starts[2] = {(uint32_t) (uintptr_t) run.weights(args, place), (uint32_t) (uintptr_t) run.weights(args, place + 8)};

        if (experts && (int) threadIdx.x < run.ncols) {
            ggml_cuda_prefetch_l1(args.routing.targets + run.first_col + threadIdx.x);
        }

        float sums[N/2] = {};
        quant_with_format((ggml_type) m.type, [&](auto * tag) {
#pragma unroll 1
            for (int chunk = run.begin; chunk < run.end; ++chunk) {
                const auto offset = [&](const int h) {
                    return (place % 64 + 8*h)*m.stride_stage + (int) ((starts[h] + chunk*m.chunk_bytes) & m.skew_mask);
                };
                const int n_weights = args.ne0 - chunk*QUANT_CHUNK - threadIdx.x % 4*QUANT_SLICE;
                pipeline.template multiply<std::remove_pointer_t<decltype(tag)>>(args, m, {offset(0), offset(1)}, n_weights, sums);
            }
        });
        gemm_finish(args, run, place, sums);
    }
}

#endif // SM90_AVAILABLE

template <int N, bool experts>
static __device__ __forceinline__ void gemm_block(const gemm_args & args) {
#ifdef SM90_AVAILABLE
    extern __shared__ __align__(1024) uint4 gemm_shared[];

    char *          activations = (char *) gemm_shared;
    char *          weights     = activations + gemm_activation_bytes(N);
    gemm_barriers & barriers    = *(gemm_barriers *) (weights + args.stages*args.stage_bytes);

    ggml_cuda_pdl_lc();
    barriers.init();

    const int  warp = ggml_cuda_shfl((int) threadIdx.x/WARP_SIZE, 0);
    const auto ring = [&](const int warpgroup) { return gemm_ring{weights + warpgroup*(args.stage_bytes/GEMM_WARPGROUPS), barriers.weights[warpgroup]}; };

    if (experts || !args.constant_weights) {
        ggml_cuda_pdl_sync();
    }
    if (warp < GEMM_WARPS) {
        gemm_multiply<N, experts>(args, {ring(warp/4), barriers.activations, ggml_cuda_wgmma_matrix(activations)});
    } else if (warp < GEMM_WARPS + GEMM_WARPGROUPS) {
        weights = ggml_cuda_keep_shared(weights);
        gemm_load_weights<N, experts>(args, ring(warp - GEMM_WARPS), warp - GEMM_WARPS);
    } else {
        gemm_load_activations<N, experts>(args, activations, barriers);
    }
#else
    GGML_UNUSED(args);
    NO_DEVICE_CODE;
#endif // SM90_AVAILABLE
}

// With few columns the bound is that of more threads, which leaves registers for a small kernel beside the block.
#define GEMM_LAUNCH_BOUNDS(N) __launch_bounds__(N <= 32 ? 512 : GEMM_THREADS, 1)
