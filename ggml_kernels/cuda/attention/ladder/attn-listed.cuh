#pragma once

// Attention over listed rows and blocks.

#include "attn-bitmap.cuh"
#include "attn-op.cuh"

// What attn_select leaves for a group.
struct attn_counts {
    int n_rows; // that are exact in any case
    int n_blocks;
};

// The rows of one softmax: some single ones, then whole blocks.
struct attn_entries {
    attn_lists          rows;
    attn_lists          blocks;
    const attn_counts * counts; // nullptr for no block, and all of `rows` but its entries of -1
    uint3               block;  // fastdiv: the rows of one
};

struct attn_listed_args : attn_segment {
    attn_entries entries;
};

template <typename Engine>
__launch_bounds__(ATTN_THREADS, ATTN_SM_BLOCKS)
static __global__ void attn_attend(const attn_listed_args args) {
    const attn_share     share   = args.grid.share();
    const attn_entries & entries = args.entries;

    ggml_cuda_pdl_sync();
    ggml_cuda_pdl_lc();

    const attn_counts counts = entries.counts ? entries.counts[share.group.index] : attn_counts{entries.rows.size, 0};

    Engine::attend(args, share, args.first_partial + share.split, counts.n_rows + counts.n_blocks*entries.block.z, [&](const int t) {
        if (t < counts.n_rows) {
            return args.entry(share.group, entries.rows.get(share.group, t));
        }
        const uint2 place = fast_div_modulo(t - counts.n_rows, entries.block);
        return args.entry(share.group, entries.blocks.get(share.group, place.x)*entries.block.z + place.y);
    });
}

static void attn_attend_cuda(ggml_backend_cuda_context & ctx, attn_listed_args args) {
    const auto launch = [&](auto engine) { engine.launch(attn_attend<decltype(engine)>, args.grid.blocks(), ctx.stream(), args); };

    if (args.bitmaps.words) {
        args.grid.n_tiles = 1;
        launch(attn_bitmap_engine<0>());
    } else {
        attn_with_engine(ctx, args.grid.groups, args.k, args.v, launch);
    }
}
