#pragma once

// Transformed attention: take Q, K and V from (n, d) to (n', d'), attend there, and reconstruct. Lossy.

#include "ggml.h"

#define GGML_ATTN_SKETCH_BLOCK 16 // the most rows that share a sketch
#define GGML_ATTN_SKETCH_HAND  64 // the most blocks among whose rows one selection is made

#ifdef  __cplusplus
extern "C" {
#endif

    // the op_params of GGML_OP_ATTN_TRANSFORM; a 0 in n_rows, n_channels, block or scale asks for the version's default
    struct ggml_attn_params {
        int32_t version;    // index in the ladder
        int32_t n_rows;     // n', divides the rows of k
        int32_t n_channels; // d', divides the head size of k
        int32_t block;      // rows that share a summary, divides n'
        int32_t window;     // with a mask: the last visible rows that stay exact, on top of n'
        int32_t pooled;     // whether a block that is not selected counts as one row, or is dropped
        float   spread;     // weight of a block's standard deviation in its score
        float   scale;
    };

    // the sources of GGML_OP_ATTN_TRANSFORM
    enum ggml_attn_src {
        GGML_ATTN_SRC_Q,
        GGML_ATTN_SRC_K,
        GGML_ATTN_SRC_V,
        GGML_ATTN_SRC_MASK,
        GGML_ATTN_SRC_SUMMARIES, // or sketches; NULL for summaries of one row
        GGML_ATTN_SRC_ROWS,      // or kv_rows
        GGML_ATTN_SRC_BLOCKS,    // this and the following: ggml_attn_transform_listed only
        GGML_ATTN_SRC_BUDGETS,
    };

    enum ggml_attn_use {
        GGML_ATTN_USE_DECODE, // one query over a long cache, with ggml_attn_transform_listed
        GGML_ATTN_USE_PROMPT, // many queries, with ggml_attn_transform_rows
    };

    // the name of the best version for a use
    GGML_API const char * ggml_attn_version_for(enum ggml_attn_use use);

    // the name and the number are NULL for an index outside the ladder
    GGML_API int          ggml_attn_version_count (void);
    GGML_API const char * ggml_attn_version_name  (int version);
    GGML_API const char * ggml_attn_version_number(int version);

    // false if no version has that name
    GGML_API bool ggml_attn_params_init(struct ggml_attn_params * params, const char * name);

    // fills in the defaults for these operands
    // returns NULL, or a message that says what does not fit, valid until the thread's next call
    GGML_API const char * ggml_attn_params_resolve(
            struct ggml_attn_params  * params,
            const struct ggml_tensor * q,
            const struct ggml_tensor * k,
            const struct ggml_tensor * v,
            const struct ggml_tensor * mask);

    // q:    [d,   n_queries, n_head,    ne3     ] F32 or F16
    // k:    [d,   n,         n_head_kv, ne3 or 1]
    // v:    [d_v, n,         n_head_kv, as k    ]
    // mask: [n,   n_queries, 1,         ne3 or 1] F16, or NULL
    // res:  [d_v, n_head,    n_queries, ne3     ] !! permuted !!
    // aborts with the message of ggml_attn_params_resolve
    GGML_API struct ggml_tensor * ggml_attn_transform(
            struct ggml_context           * ctx,
            struct ggml_tensor            * q,
            struct ggml_tensor            * k,
            struct ggml_tensor            * v,
            struct ggml_tensor            * mask,
            const struct ggml_attn_params * params);

    // the same two with the kv_rows of ggml_flash_attn_ext_rows, or NULL: mask column i of a slice is its row kv_rows[i]
    GGML_API const char * ggml_attn_params_resolve_rows(
            struct ggml_attn_params  * params,
            const struct ggml_tensor * q,
            const struct ggml_tensor * k,
            const struct ggml_tensor * v,
            const struct ggml_tensor * mask,
            const struct ggml_tensor * kv_rows);

    GGML_API struct ggml_tensor * ggml_attn_transform_rows(
            struct ggml_context           * ctx,
            struct ggml_tensor            * q,
            struct ggml_tensor            * k,
            struct ggml_tensor            * v,
            struct ggml_tensor            * mask,
            struct ggml_tensor            * kv_rows,
            const struct ggml_attn_params * params);

    // for each block of rows: the mean and the standard deviation of k, then the mean of v unless that is NULL
    // res: [2*d + d_v, n/block, n_head_kv, ne3], F32 if k is, else F16
    GGML_API struct ggml_tensor * ggml_attn_summarize(
            struct ggml_context * ctx,
            struct ggml_tensor  * k,
            struct ggml_tensor  * v,
            int                   block);

    // for each block of rows: the mean and the standard deviation of k as the bits of F16,
    // then for each channel a mask of the rows that lie below that mean, with the first row in the lowest bit
    // res: [3*d, n/block, n_head_kv, ne3] I16
    GGML_API struct ggml_tensor * ggml_attn_sketch(
            struct ggml_context * ctx,
            struct ggml_tensor  * k,
            int                   block);

    // recomputes the summaries or sketches of the listed blocks in place, and returns a view of all of them
    // blocks: [any] I32; a list holds distinct indices, then negative padding
    GGML_API struct ggml_tensor * ggml_attn_summarize_listed(
            struct ggml_context * ctx,
            struct ggml_tensor  * k,
            struct ggml_tensor  * v,
            struct ggml_tensor  * blocks,
            struct ggml_tensor  * summaries);

    // for a KV cache: lists take the place of the mask, so that shapes and parameters stay the same from step to step
    // k, v and summaries are shared by the slices of q, and each query of a slice sees all that its lists name
    // rows:    [any, ne3] I32, the rows that are exact in any case
    // blocks:  [any, ne3] I32, the candidates in ascending order
    // budgets: [ne3]      I32, how many candidates to select; n_rows/block is the limit, and n_rows need not divide n
    GGML_API struct ggml_tensor * ggml_attn_transform_listed(
            struct ggml_context           * ctx,
            struct ggml_tensor            * q,
            struct ggml_tensor            * k,
            struct ggml_tensor            * v,
            struct ggml_tensor            * summaries,
            struct ggml_tensor            * rows,
            struct ggml_tensor            * blocks,
            struct ggml_tensor            * budgets,
            const struct ggml_attn_params * params);

#ifdef  __cplusplus
}
#endif
