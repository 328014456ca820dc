#pragma once

// The shape of a launch of the mat-vec, from the device's properties. The constants were measured on an H100.

#include "ggml-cuda/device/features.cuh"
#include "matvec-kernel.cuh"

#include <vector>

// The shares of L2 that a launch prefetches for the next one. More than this evicts what has yet to be read, or holds up the small kernels.
static constexpr int MATVEC_EARLY_L2_SHARE = 6;
static constexpr int MATVEC_LATE_L2_SHARE  = 14;

// Beyond this many warps an SM issues no more instructions a cycle, and has no registers left for a small kernel.
static constexpr int MATVEC_FULL_WARPS = 16;

// Each two columns cost a pass over the expanded weights. From this many on, the few-row MMQ is quicker for the types that it has.
static constexpr int MATVEC_MMQ_FEW_COLS = 5;

// With dependent launch, some is left to the small kernel that runs beside a block.
static int matvec_shared_budget(const ggml_cuda_features & device) {
    return device.shared_per_block - (device.dependent_launch ? device.shared_per_block/8 : 0);
}

// Whether a block has room to quantize a column of this many values.
static bool matvec_can_quantize(const int64_t ne0, const ggml_cuda_features & device) {
    return ggml_cuda_columns(GGML_CUDA_Q8_PLANAR, ne0, 1).stride <= matvec_shared_budget(device)/3;
}

static int matvec_ceil_div(const int a, const int b) {
    return (a + b - 1) / b;
}

static matvec_stage matvec_stage_of(const matvec_matrix & m, const int ncols) {
    return {quant_layout_of((ggml_type) m.type).staged_row(m.aligned), ncols == 1};
}

// The most of any matrix of a launch.
struct matvec_stages_of_all {
    int rows   = 0;
    int nbytes = 0;
};

// Finds how well each matrix is aligned.
static matvec_stages_of_all matvec_configure_matrices(matvec_args & args) {
    matvec_stages_of_all stages;
    for (int i = 0; i < args.n_matrices; ++i) {
        matvec_matrix &       m     = args.matrices[i];
        const matvec_matrix & other = args.matrices[i ^ args.gated];

        m.aligned     = quant_layout_of((ggml_type) m.type).is_aligned((uintptr_t) m.x | (uintptr_t) other.x | m.stride_x | m.stride_expert);
        stages.rows   = std::max(stages.rows,   matvec_stage_of(m, args.ncols).rows());
        stages.nbytes = std::max(stages.nbytes, matvec_stage_of(m, args.ncols).nbytes());
    }
    return stages;
}

// Shares the SMs out among the matrices. Returns the number of blocks.
static int matvec_configure_blocks(matvec_args & args, const int nsm) {
    const int n = args.gated ? 1 : args.n_matrices;

    // Siblings are small, so a block's time follows its turns, and their work as much as their bytes.
    int        shares[MATVEC_MAX_MATRICES] = {n == 1 ? nsm : 1, 1, 1, 1};
    const auto time = [&](const int i) {
        const matvec_matrix & m = args.matrices[i];
        return (int64_t) GGML_PAD(matvec_ceil_div(m.rows, shares[i]), 2*MATVEC_TILE_ROWS)*(quant_layout_of((ggml_type) m.type).row_bytes(QUANT_CHUNK) + QUANT_CHUNK/2);
    };

    int64_t times[MATVEC_MAX_MATRICES] = {};
    for (int i = 0; i < n; ++i) {
        times[i] = time(i);
    }
    for (int given = n; n > 1 && given < nsm; ++given) {
        const int busiest = std::max_element(times, times + n) - times;
        ++shares[busiest];
        times[busiest] = time(busiest);
    }

    int blocks = 0;
    for (int i = 0; i < n; ++i) {
        matvec_matrix & m = args.matrices[i];
        m.first_block = blocks;
        m.block_rows  = std::max(MATVEC_TILE_ROWS, matvec_ceil_div(m.rows, shares[i]));
        blocks       += matvec_ceil_div(m.rows, m.block_rows);
    }
    for (int i = n; i < args.n_matrices; ++i) {
        args.matrices[i].block_rows = args.matrices[0].block_rows;
    }
    return blocks;
}

// How a block goes through its rows.
struct matvec_shape {
    int   k_warps    = 0;
    int   row_warps  = 0;
    int   batch_rows = 0;
    int   turns      = 0;        // of the busiest warp's loop
    float time       = INFINITY; // the same with the cost of each run and batch
};

static matvec_shape matvec_shape_of(const matvec_args & args, const int block_rows, const int stage_rows, const int max_sums_bytes, const int max_warps, const int steps) {
    matvec_shape shape;
    shape.k_warps   = matvec_ceil_div(matvec_ceil_div(args.ne0, QUANT_CHUNK), steps);
    shape.row_warps = std::min(max_warps/(shape.k_warps << args.gated), matvec_ceil_div(block_rows, stage_rows));
    if (shape.row_warps == 0) {
        return {};
    }

    // A batch has a thread for each slot, and if it can a stage for each warp.
    const int turn_rows = shape.row_warps*stage_rows;
    const int row_bytes = args.ncols*GGML_PAD(shape.k_warps, 4)*sizeof(float) << args.gated;
    const int max_rows  = std::min(shape.k_warps*shape.row_warps*WARP_SIZE, max_sums_bytes/row_bytes);
    shape.batch_rows = block_rows <= max_rows ? block_rows : max_rows >= turn_rows ? max_rows/turn_rows*turn_rows : max_rows;

    const int batches = matvec_ceil_div(block_rows, shape.batch_rows);
    shape.turns = steps*((batches - 1)*matvec_ceil_div(shape.batch_rows, turn_rows) + matvec_ceil_div(block_rows - (batches - 1)*shape.batch_rows, turn_rows));
    shape.time  = (shape.turns + 0.5f*batches*(steps + 1)) * std::max(1.0f, (shape.k_warps*shape.row_warps << args.gated)/(float) MATVEC_FULL_WARPS);
    return shape;
}

// Returns the bytes of shared memory.
static int matvec_configure_block(matvec_args & args, const matvec_shape & shape, const int stage_bytes) {
    const int warps = shape.k_warps*shape.row_warps << args.gated;

    args.row_warps  = shape.row_warps;
    args.batch_rows = shape.batch_rows;
    args.slots      = shape.batch_rows << args.gated;
    args.k_padded   = GGML_PAD(shape.k_warps, 4);

    args.sums_offset        = warps*matvec_stages(args.ncols == 1)*stage_bytes + MATVEC_SQUARES*sizeof(float);
    args.activations_offset = args.sums_offset + args.ncols*args.slots*args.k_padded*sizeof(float);
    return args.activations_offset + (args.ncols > 1 ? warps*GGML_PAD(args.ncols, 2)*4*sizeof(matvec_staged_slice) : args.floats.x ? args.y.stride : 0);
}

static void matvec_configure_lookahead(matvec_args & args, const std::vector<ggml_cuda_weights> & next, const size_t l2_bytes, const int blocks, const bool rings_hold_all) {
    size_t total = 0;
    for (const ggml_cuda_weights & w : next) {
        total += w.nbytes;
    }
    const size_t early = rings_hold_all ? l2_bytes/MATVEC_EARLY_L2_SHARE : 0;
    const size_t late  = early + l2_bytes/MATVEC_LATE_L2_SHARE;

    for (size_t i = 0; i < next.size(); ++i) {
        const int  part  = std::min<size_t>(next[i].nbytes/blocks, INT_MAX)/16*16;
        const auto share = [&](const size_t nbytes) { return (int) (part*std::min(nbytes, total)/total/16*16); };
        args.next[i] = {next[i].x, part, share(early), share(late)};
    }
}

// Completes args, which has the matrices, the input and its size.
static ggml_cuda_kernel_launch_params matvec_configure(matvec_args & args, const std::vector<ggml_cuda_weights> & next, const ggml_cuda_features & device, cudaStream_t stream) {
    const int blocks = matvec_configure_blocks(args, device.nsm);
    const int chunks = matvec_ceil_div(args.ne0, QUANT_CHUNK);

    const matvec_stages_of_all stages = matvec_configure_matrices(args);

    int block_rows = 0;
    for (int i = 0; i < args.n_matrices; ++i) {
        block_rows = std::max(block_rows, args.matrices[i].block_rows);
    }

    // The quickest shape of as many warps as shared memory has room for.
    for (int max_warps = matvec_max_warps(args.ncols == 1); ; --max_warps) {
        GGML_ASSERT(max_warps >= 2);

        matvec_shape best;
        for (int steps = matvec_ceil_div(chunks, max_warps); steps <= std::min(chunks, 4*matvec_ceil_div(chunks, max_warps)); ++steps) {
            const matvec_shape shape = matvec_shape_of(args, block_rows, stages.rows, matvec_shared_budget(device)/6, max_warps, steps);
            best = shape.time < best.time ? shape : best;
        }

        if (const int nbytes = matvec_configure_block(args, best, stages.nbytes); nbytes <= matvec_shared_budget(device)) {
            matvec_configure_lookahead(args, next, device.dependent_launch ? device.l2_bytes : 0, blocks, best.turns <= matvec_stages(args.ncols == 1));
            return {dim3(blocks), dim3(WARP_SIZE, best.k_warps, best.row_warps << args.gated), nbytes, stream};
        }
    }
}
