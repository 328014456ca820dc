#pragma once

// The shape of a launch of the product with many columns.

#include "gemm-loader.cuh"
#include "ggml-cuda/device/features.cuh"

// Some is left to the small kernel that runs beside a block.
static int gemm_shared_budget(const ggml_cuda_features & device) {
    return device.shared_per_block - 8*1024;
}

// Completes args, which has the matrices, the input and its size. With experts, the matrices have the same number of rows.
static ggml_cuda_kernel_launch_params gemm_configure(gemm_args & args, const int n, const ggml_cuda_features & device, cudaStream_t stream) {
    const bool experts = args.routing.groups;

    args.chunks      = init_fastdiv_values(args.y.padded/QUANT_CHUNK);
    args.permuted    = args.next.data && args.matrices[0].rows % QUANT_CHUNK == 0;
    args.row_tiles   = 0;
    args.stage_bytes = 0;

    for (int i = 0; i < args.n_matrices; ++i) {
        gemm_matrix &       m      = args.matrices[i];
        const gemm_matrix & other  = args.matrices[i ^ args.gated];
        const quant_layout  format = quant_layout_of((ggml_type) m.type);

        m.aligned = format.is_aligned((uintptr_t) m.x | (uintptr_t) other.x | m.stride_x | m.stride_expert);

        const quant_staged_row row = format.staged_row(m.aligned);
        m.row_bytes    = format.row_bytes(args.ne0);
        m.chunk_bytes  = row.chunk_bytes;
        m.stride_stage = row.stride();
        m.skew_mask    = row.max_skew() ? 31 : 0;
        m.first_tile   = args.row_tiles;

        args.stage_bytes = std::max(args.stage_bytes, GEMM_TILE_ROWS*m.stride_stage);
        if (i == 0 || !(args.gated || experts)) {
            args.row_tiles += (m.rows - 1)/(GEMM_TILE_ROWS >> args.gated) + 1;
        }
    }

    // The parts of a wide tile are added one after the other, and each takes more than half as long as a chunk.
    const int max_parts = n > 64 ? std::min<int>(sqrtf(2*args.chunks.z), GEMM_MAX_PARTS) : GEMM_MAX_PARTS;
    const int col_tiles = (args.ncols + n - 1)/n;

    args.minor_tiles = init_fastdiv_values(experts ? args.row_tiles : col_tiles);
    args.shares      = gemm_shares::of(args.row_tiles*col_tiles, args.chunks.z, device.nsm, max_parts);

    const int fixed = gemm_activation_bytes(n) + GEMM_BARRIER_BYTES;
    args.stages = std::min(GEMM_MAX_STAGES, (gemm_shared_budget(device) - fixed)/args.stage_bytes);
    GGML_ASSERT(args.stages > 0);

    return {dim3(device.nsm), dim3(GEMM_THREADS), fixed + args.stages*args.stage_bytes, stream};
}
