#pragma once

enum ggml_attn_trait {
    GGML_ATTN_TILES     =  1, // queries and values are reduced like the keys, and the default scale follows d'
    GGML_ATTN_BLOCKS    =  2, // reads block summaries, and has the listed form
    GGML_ATTN_MASK      = 4,
    GGML_ATTN_QUANTIZED =  8, // k and v of any type that converts to F32
    GGML_ATTN_SKETCHES  = 16, // its summaries are sketches
};

// The versions of transformed attention. Graphs hold the index, so new ones go last. Each has a kernel in ggml-cpu/attn/NAME.cpp.
// X(name, number, r, c, traits): by default n' = n/gcd(n, r) and d' = d/gcd(d, c)
#define GGML_ATTN_LADDER(X) \
    X(pool,   "0.0.0", 4, 4, GGML_ATTN_TILES) \
    X(refine, "0.1.0", 8, 1, GGML_ATTN_BLOCKS | GGML_ATTN_MASK | GGML_ATTN_QUANTIZED) \
    X(sketch, "0.2.0", 8, 1, GGML_ATTN_BLOCKS | GGML_ATTN_MASK | GGML_ATTN_QUANTIZED | GGML_ATTN_SKETCHES)
