#pragma once

// The shape of a launch of the mat-vec of experts. The constants were measured on an H100.

#include "experts-few.cuh"
#include "matvec-config.cuh"

// A block's start and end take about as long as this many bytes of its weights.
static constexpr int EXPERTS_BLOCK_COST = 96*1024;

static constexpr int EXPERTS_SCHEDULERS = 4; // of an SM

// For n products of so many bytes, the blocks of each with which the SMs finish first. They may take several blocks in turn.
static int experts_blocks_of_each(const int n, const int64_t nbytes, const int least, const int nsm) {
    const auto time = [&](const int blocks) { return matvec_ceil_div(n*blocks, nsm)*(EXPERTS_BLOCK_COST + nbytes/blocks); };

    int best = least;
    for (int blocks = least + 1; blocks <= nsm; ++blocks) {
        best = time(blocks) < time(best) ? blocks : best;
    }
    return best;
}

struct experts_shape {
    int k_warps    = 0; // none if no shape fits
    int part_warps = 0;
    int row_warps  = 0;

    int consumers() const { return part_warps*row_warps; }
    int warps()     const { return k_warps*consumers(); }

    // In turns of the busiest warp's loop. A part starts with an empty ring, and a run with new activations.
    // Rows that are read in several runs come from memory more slowly.
    float time(const int chunks, const int parts, const int tiles) const {
        const float of_part = 1.0f + matvec_ceil_div(chunks, k_warps)*(0.5f + matvec_ceil_div(tiles, row_warps));
        return matvec_ceil_div(parts, part_warps)*of_part*std::max(GGML_PAD(warps(), EXPERTS_SCHEDULERS), MATVEC_FULL_WARPS)*(k_warps < chunks ? 1.25f : 1.0f);
    }

    template <typename Fits>
    static experts_shape quickest(const int chunks, const int parts, const int tiles, const Fits & fits) {
        experts_shape best;
        for (int k_warps = 1; k_warps <= std::min(chunks, EXPERTS_MAX_WORKERS); ++k_warps) {
            for (int part_warps = 1; part_warps <= std::min(parts, EXPERTS_MAX_WORKERS/k_warps); ++part_warps) {
                for (int row_warps = 1; row_warps <= std::min(tiles, EXPERTS_MAX_WORKERS/(k_warps*part_warps)); ++row_warps) {
                    const experts_shape shape = {k_warps, part_warps, row_warps};
                    if (fits(shape) && (!best.k_warps || shape.time(chunks, parts, tiles) < best.time(chunks, parts, tiles))) {
                        best = shape;
                    }
                }
            }
        }
        return best;
    }
};

// Less what the kernels declare themselves.
static int experts_shared_budget(const ggml_cuda_features & device) {
    return matvec_shared_budget(device) - sizeof(experts_chosen) - MATVEC_SQUARES*sizeof(float) - 2*EXPERTS_MAX_WORKERS*EXPERTS_STAGES*sizeof(uint64_t) - EXPERTS_LINE;
}

// The shape for bulk copies with rings of so many bytes in all, if there is one.
static experts_shape experts_configure_bulk(experts_matvec_args & args, const int room) {
    const matvec_args & product = args.product;

    int64_t stage_bytes = 0;
    for (int i = 0; i < product.n_matrices; ++i) {
        const matvec_matrix & m      = product.matrices[i];
        const quant_layout    format = quant_layout_of((ggml_type) m.type);
        if (m.stride_x != format.row_bytes(product.ne0)) {
            return {};
        }
        // The lanes of the last chunk read past their rows.
        stage_bytes = std::max(stage_bytes, (int64_t) (MATVEC_TILE_ROWS - 1)*m.stride_x + format.row_bytes(product.y.padded) + EXPERTS_LINE + QUANT_OVERREAD);
    }
    stage_bytes = GGML_PAD(stage_bytes, EXPERTS_LINE);

    const int chunks = product.y.padded/QUANT_CHUNK;
    const int tiles  = matvec_ceil_div(product.batch_rows, MATVEC_TILE_ROWS);
    const auto shape = experts_shape::quickest(chunks, args.n_parts, tiles, [&](const experts_shape & s) {
        return s.k_warps == chunks && s.consumers()*EXPERTS_STAGES*stage_bytes <= room;
    });
    if (shape.k_warps) {
        args.stage_bytes = stage_bytes;
        args.ring_bytes  = EXPERTS_STAGES*stage_bytes;
    }
    return shape;
}

// Completes args, which has the matrices, the input and the parts.
static ggml_cuda_kernel_launch_params experts_configure(experts_matvec_args & args, const ggml_cuda_features & device, const bool may_bulk, cudaStream_t stream) {
    matvec_args &   product = args.product;
    matvec_matrix & m       = product.matrices[0];

    const auto k_padded  = [&](const int k_warps) { return GGML_PAD(args.n_columns*k_warps, 4); };
    const auto row_bytes = [&](const int k_warps) { return (int) ((k_padded(k_warps) << product.gated)*sizeof(float) + sizeof(float2)); };

    const int budget        = experts_shared_budget(device);
    const int chunks        = product.y.padded/QUANT_CHUNK;
    const int max_row_bytes = row_bytes(std::min(chunks, EXPERTS_MAX_WORKERS));
    const int n_products    = args.choices.n_tokens*args.token_blocks.z;
    const int shares        = experts_blocks_of_each(n_products, (int64_t) args.n_parts*m.rows*m.stride_x, matvec_ceil_div(m.rows, budget/6/max_row_bytes), device.nsm);

    const matvec_stages_of_all stages = matvec_configure_matrices(product);

    m.block_rows = product.batch_rows = std::max(MATVEC_TILE_ROWS, matvec_ceil_div(m.rows, shares));

    const int room = budget - args.n_columns*product.y.stride - (m.block_rows + 1)*max_row_bytes;

    experts_shape shape = may_bulk ? experts_configure_bulk(args, room) : experts_shape{};
    if (!args.stage_bytes) {
        args.ring_bytes = matvec_stages(true)*stages.nbytes;
        shape = experts_shape::quickest(chunks, args.n_parts, matvec_ceil_div(m.block_rows, stages.rows),
            [&](const experts_shape & s) { return s.warps()*args.ring_bytes <= room; });
    }
    GGML_ASSERT(shape.k_warps > 0);

    product.row_warps = shape.row_warps;
    product.k_padded  = k_padded(shape.k_warps);
    args.part_terms   = product.gated ? product.k_padded : shape.k_warps;
    args.k_warps      = init_fastdiv_values(shape.k_warps);
    args.part_warps   = init_fastdiv_values(shape.part_warps);
    args.padded       = init_fastdiv_values(product.y.padded);

    product.activations_offset = (args.stage_bytes ? shape.consumers() : shape.warps())*args.ring_bytes;
    product.sums_offset        = product.activations_offset + args.n_columns*product.y.stride;
    args.factors_offset        = product.sums_offset + m.block_rows*(product.k_padded << product.gated)*sizeof(float);
    args.offsets_offset        = args.factors_offset + product.k_padded*sizeof(float);

    return {dim3(matvec_ceil_div(m.rows, m.block_rows), n_products), dim3(WARP_SIZE, shape.warps() + 1), args.offsets_offset + m.block_rows*sizeof(float2), stream};
}
