#pragma once

// Q and K in 8 bits, as one launch writes them and the main loop reads them. A query has a step, and so has a group of keys.
// Both have their channels in the same order, which is all that a product needs.

#include "ggml-attn-ladder.h"
#include "ggml-cuda/attention/prompt/prompt-f16.cuh"

template <int head_size>
struct attn_codes_shape : prompt_f16_shape<head_size> {
    using exact = prompt_f16_shape<head_size>;

    using part_pair = half2;

    static_assert(exact::n == GGML_ATTN_ROTATE_ROWS(head_size));

    static constexpr int k_stages = 4;
    static constexpr int v_stages = 4;

    // Q stays in registers with heads of 256 too.
    static constexpr int producer_registers = head_size > 128 ? 24 : exact::producer_registers;

    // Of each run of a tile, a thread's columns are one group.
    static constexpr int runs = exact::n/GGML_ATTN_ROTATE_RUN;

    // A tile's codes are panels of 128 channels, and its steps [group][run]. In shared memory the steps follow the codes.
    static constexpr int k_bytes    = exact::n*GGML_PAD(head_size, PROMPT_RUN);
    static constexpr int tile_steps = GGML_ATTN_ROTATE_GROUPS*runs;
    static constexpr int k_stride   = GGML_PAD(k_bytes + tile_steps*sizeof(float), 1024);
    static constexpr int v_offset   = k_stages*k_stride;

    // In the padding of the first stage.
    static constexpr int filler_offset = k_bytes + 512;

    // A block may take either engine.
    static constexpr int nbytes_shared = std::max(v_offset + v_stages*exact::tile_bytes, exact::nbytes_shared);
};

// All are numbered by slice and KV head first.
struct attn_codes {
    char *  q;
    float * q_steps;
    char *  k;        // at a multiple of a tile's size, since memcheck rejects a copy that spans two pages of the pool
    float * k_steps;
    float * largest;  // step, of each block that rounds them
    int     q_blocks; // of a head
    int     k_blocks;

    prompt_maps maps;

    static __device__ __forceinline__ size_t head(const prompt_args & args, const int slice, const int head_kv) {
        return (size_t) slice*args.n_head_kv + head_kv;
    }
};
