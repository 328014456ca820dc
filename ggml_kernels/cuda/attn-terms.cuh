#pragma once

// Attention over listed rows and blocks.

#include "attn-attend.cuh"
#include "attn-op.cuh"

// What attn_select leaves for a unit.
struct attn_counts {
    int n_rows;   // that are exact in any case
    int n_best;
    int n_blocks;
};

// The rows of one softmax: some single ones, then whole blocks.
struct attn_terms {
    attn_lists          rows;
    attn_lists          blocks; // the selected ones first
    const attn_counts * counts; // nullptr for all of `rows` and no block
    uint3               block;  // fastdiv: the rows of one
    bool                pooled; // the blocks that were not selected, and nothing else
};

struct attn_listed_args : attn_attend_args {
    attn_terms terms;
    int        first_partial;
};

template <typename Engine>
__launch_bounds__(ATTN_THREADS, ATTN_SM_BLOCKS)
static __global__ void attn_attend(const attn_listed_args args) {
    const attn_share   share = args.grid.share();
    const attn_terms & terms = args.terms;

    ggml_cuda_pdl_sync();
    ggml_cuda_pdl_lc();

    const attn_counts counts = terms.counts ? terms.counts[share.unit.index] : attn_counts{terms.rows.size, 0, 0};

    const int n_single    = terms.pooled ? 0 : counts.n_rows;
    const int first_block = terms.pooled ? counts.n_best : 0;
    const int n_terms     = terms.pooled ? counts.n_blocks - counts.n_best : n_single + counts.n_best*terms.block.z;

    Engine::attend(args, share, args.first_partial + share.split, n_terms, [&](const int t) {
        if (t < n_single) {
            return args.term(share.unit, terms.rows.get(share.unit, t));
        }
        const uint2 place = fast_div_modulo(t - n_single, terms.block);
        return args.term(share.unit, terms.blocks.get(share.unit, first_block + place.x)*terms.block.z + place.y);
    });
}

static void attn_attend_cuda(ggml_backend_cuda_context & ctx, const attn_listed_args & args) {
    attn_with_engine(ctx, args.grid.units, args.k, args.v, [&](auto engine) {
        engine.launch(attn_attend<decltype(engine)>, args.grid.blocks(), ctx.stream(), args);
    });
}
