#pragma once

#include <cstdint>

enum ggml_attn_trait {
    GGML_ATTN_TILES     =  1, // queries and values are reduced like the keys, and the default scale follows d'
    GGML_ATTN_BLOCKS    =  2, // reads block summaries, and has the listed form
    GGML_ATTN_MASK      = 4,
    GGML_ATTN_QUANTIZED =  8, // k and v of any type that converts to F32
    GGML_ATTN_SKETCHES  = 16, // its summaries are sketches
    GGML_ATTN_ROTATES   = 32, // keeps all rows and channels, needs a power of two of those, and takes kv_rows
};

// The versions of transformed attention. Graphs hold the index, so new ones go last. Each has a kernel in ggml-cpu/attn/NAME.cpp.
// X(name, number, r, c, traits): by default n' = n/gcd(n, r) and d' = d/gcd(d, c)
#define GGML_ATTN_LADDER(X) \
    X(pool,   "0.0.0", 4, 4, GGML_ATTN_TILES) \
    X(refine, "0.1.0", 8, 1, GGML_ATTN_BLOCKS | GGML_ATTN_MASK | GGML_ATTN_QUANTIZED) \
    X(sketch, "0.2.0", 8, 1, GGML_ATTN_BLOCKS | GGML_ATTN_MASK | GGML_ATTN_QUANTIZED | GGML_ATTN_SKETCHES) \
    X(rotate, "0.3.1", 1, 1, GGML_ATTN_ROTATES | GGML_ATTN_MASK | GGML_ATTN_QUANTIZED)

// What all kernels of rotate agree on. Its reference explains them.
constexpr int   GGML_ATTN_ROTATE_TILE    = 128;
constexpr int   GGML_ATTN_ROTATE_RUN     = 64;
constexpr int   GGML_ATTN_ROTATE_GROUPS  = 4; // of a run, which take its keys two at a time
constexpr int   GGML_ATTN_ROTATE_SAMPLES = 32;
constexpr float GGML_ATTN_ROTATE_BOUND   = 1.0f/128;
constexpr float GGML_ATTN_ROTATE_FAINT   = 1.0f/32; // of a query's weight, which all skipped tiles together cannot exceed
constexpr float GGML_ATTN_ROTATE_LEAST   = 1e-12f; // of the largest value, so that zeros have a step

#define GGML_ATTN_ROTATE_ROWS(d)        ((d) > 128 ? 64 : 128) // of a tile of the cache
#define GGML_ATTN_ROTATE_FLIPS(channel) (0x9e3779b97f4a7c15ull >> ((channel)/32*8 + (channel) % 8) % 64 & 1)
#define GGML_ATTN_ROTATE_SAMPLE(i, n)   ((2*(i) + 1)*(int64_t) (n)/(2*GGML_ATTN_ROTATE_SAMPLES))
