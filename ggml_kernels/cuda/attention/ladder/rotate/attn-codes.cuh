#pragma once

// Q and K in 8 bits, as one launch writes them and the main loop reads them. A row has its codes and one step.
// Both have their channels in the same order, which is all that a product needs.

#include "ggml-cuda/attention/prompt/prompt-f16.cuh"

template <int head_size>
struct attn_codes_shape : prompt_f16_shape<head_size> {
    using exact = prompt_f16_shape<head_size>;

    static constexpr int k_stages = 4;
    static constexpr int v_stages = 4;

    // Q stays in registers with heads of 256 too.
    static constexpr int producer_registers = head_size > 128 ? 24 : exact::producer_registers;

    // A tile of K lies in global memory as it does in shared memory: panels of 128 channels, and then the steps.
    static constexpr int steps_offset = exact::n*GGML_PAD(head_size, PROMPT_RUN);
    static constexpr int k_bytes      = steps_offset + exact::n*sizeof(float);
    static constexpr int k_stride     = GGML_PAD(k_bytes, 1024);
    static constexpr int v_offset     = k_stages*k_stride;

    // A block may take either engine.
    static constexpr int nbytes_shared = std::max(v_offset + v_stages*exact::tile_bytes, exact::nbytes_shared);

    // The four columns that a thread has among 16 lie together.
    static constexpr __device__ int step_index(const int column) { return column/16*16 + column % 8/2*4 + column/8 % 2*2 + column % 2; }
};

// All are numbered by slice and KV head first.
struct attn_codes {
    char *  q;
    float * q_steps;
    float * q_largest; // step, of each tile of queries
    char *  k;
    float * k_largest; // step, of each block that rounds K
    int     k_blocks;  // of a head

    prompt_maps maps;

    static __device__ __forceinline__ size_t head(const prompt_args & args, const int slice, const int head_kv) {
        return (size_t) slice*args.n_head_kv + head_kv;
    }
};
