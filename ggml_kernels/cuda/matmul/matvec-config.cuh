#pragma once

// The shape of a launch of the 2-bit mat-vec. The choices were measured on an H100.

#include "matvec-kernel.cuh"

// For each SM. This keeps the memory busy; with twice as much a 28 MB matrix takes 15% longer.
static constexpr int MATVEC_BYTES_IN_FLIGHT = 32*1024;

// The look-ahead takes about four fifths of the bandwidth, and at most 20 of the 50 MB of L2.
static constexpr int MATVEC_LOOKAHEAD_BYTES  = 1024*1024; // a round
static constexpr int MATVEC_LOOKAHEAD_CYCLES = 850;       // a round
static constexpr int MATVEC_LOOKAHEAD_ROUNDS = 20;

// On Hopper two blocks and one of the small kernels fit in an SM. Every launch asks for the same, so that any block can take the place of any other.
static size_t matvec_shared_budget(const ggml_cuda_device_info::cuda_device_info & device) {
    return std::min<size_t>(device.smpbo - 1024, 108*1024);
}

// Completes args, which has the matrices and the number of columns.
static ggml_cuda_kernel_launch_params matvec_configure(matvec_args & args, const ggml_type type, const ggml_cuda_device_info::cuda_device_info & device) {
    const auto div_up = [](const int a, const int b) { return (a + b - 1) / b; };

    const size_t nbytes_shared = matvec_shared_budget(device);
    const int    blocks_per_sm = args.ncols == 1 && 2*nbytes_shared < device.smpbo ? 2 : 1;

    // A grid that left half of the places free would get two blocks on some SMs and none on others.
    args.rows_per_block = GGML_PAD(std::max(MATVEC_TILE_ROWS, div_up(args.rows, blocks_per_sm*device.nsm)), 2);

    // Four warps a tile have a thread for each result of eight columns.
    const int row_chunks = div_up(args.row_bytes, matvec_chunk_bytes(type));
    args.steps  = div_up(row_chunks, MATVEC_MAX_WARPS);
    args.slices = std::max(4, div_up(row_chunks, args.steps));

    const int tiles   = 2*args.slices <= MATVEC_MAX_WARPS && args.rows_per_block > MATVEC_TILE_ROWS ? 2 : 1;
    const int threads = tiles*args.slices*WARP_SIZE;
    args.stage_rows = tiles*MATVEC_TILE_ROWS;
    args.batch_rows = threads/args.ncols/args.stage_rows*args.stage_rows;

    // A row that is not aligned brings up to 14 bytes along, and a lane may read two words too many.
    // An odd multiple of 16 bytes keeps the rows of a tile on distinct banks.
    const int step_bytes = args.slices*matvec_chunk_bytes(type);
    args.aligned         &= args.steps == 1 || step_bytes % 16 == 0;
    args.stride_stage_row = GGML_PAD(step_bytes + (args.aligned ? 0 : 14) + 8, 16) | 16;

    args.stages = std::min<int>(MATVEC_MAX_STAGES, (nbytes_shared - args.slices*threads*sizeof(float)) / (args.stage_rows*args.stride_stage_row));

    const int sm_bytes = blocks_per_sm*std::min(args.stage_rows, args.rows_per_block)*step_bytes;
    args.in_flight     = std::min(args.stages, div_up(MATVEC_BYTES_IN_FLIGHT, sm_bytes));

    return {dim3(div_up(args.rows, args.rows_per_block)), dim3(WARP_SIZE, tiles*args.slices + 1), nbytes_shared, nullptr};
}

// Plans the prefetch of these weights by a launch of n_blocks blocks.
static matvec_lookahead matvec_configure_lookahead(const ggml_cuda_tensors & weights, const int n_blocks, const int cc) {
    // The pace is that of Hopper's memory, and would flood a slower one.
    if (cc != GGML_CUDA_CC_HOPPER) {
        return {};
    }

    size_t total = 0;
    for (const ggml_tensor * w : weights) {
        total += ggml_nbytes(w);
    }
    const size_t all_rounds = total/MATVEC_LOOKAHEAD_BYTES + 1;

    matvec_lookahead next = {};
    next.rounds   = weights.empty() ? 0 : std::min<size_t>(all_rounds, MATVEC_LOOKAHEAD_ROUNDS);
    next.interval = MATVEC_LOOKAHEAD_CYCLES;
    for (size_t i = 0; i < weights.size(); ++i) {
        next.x[i]     = (const char *) weights[i]->data;
        next.slice[i] = std::min<size_t>(ggml_nbytes(weights[i])/n_blocks, INT_MAX)/16*16;
        next.piece[i] = next.slice[i]/all_rounds/16*16;
    }
    return next;
}
