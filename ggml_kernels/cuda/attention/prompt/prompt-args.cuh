#pragma once

// Attention for many queries on Hopper. A block has a tile of queries of one KV head, and goes through the tiles of the cache that they see.
// The query heads of a KV head count as queries here, head by head within each token, so any size of group fills a tile.

#include "ggml-cuda/attention/attn-operands.cuh"
#include "ggml-cuda/device/sm90.cuh"

static constexpr int PROMPT_QUERIES   = 128;         // of a tile
static constexpr int PROMPT_WARPGROUP = 4*WARP_SIZE;
static constexpr int PROMPT_CONSUMERS = 2;           // warpgroups, with 64 queries each
static constexpr int PROMPT_THREADS   = (1 + PROMPT_CONSUMERS)*PROMPT_WARPGROUP;
static constexpr int PROMPT_RUN       = 128;         // the bytes of a row that lie together in shared memory

static constexpr float PROMPT_LOG2_E   = 1.44269504f;
static constexpr float PROMPT_NO_LOGIT = -1e30f; // the maximum of none, which is finite so that it can be subtracted

// What a tile of the mask holds.
enum prompt_tile_kind : uint8_t {
    PROMPT_EMPTY,  // -inf
    PROMPT_FULL,   // 0
    PROMPT_MIXED,  // both
    PROMPT_BIASED, // other values too
};

// One bit for each column of a tile. Where a lane has c adjacent columns, word i has bit l for column c*l + i.
struct alignas(16) prompt_bits {
    uint32_t words[4];
};

// The mask by tiles, each numbered (slice*query_tiles + query tile)*cache_tiles + cache tile.
struct prompt_tiles {
    prompt_tile_kind * kinds;
    prompt_bits *      visible;    // for each tile: what any of its tokens sees, and then what each one sees
    int                query_tiles;
    int                cache_tiles;
    int                max_tokens; // of a tile

    __device__ __forceinline__ size_t first(const int slice, const int query_tile) const {
        return (size_t) (slice*query_tiles + query_tile)*cache_tiles;
    }

    __device__ __forceinline__ prompt_bits * bits(const size_t tile) const { return visible + tile*(1 + max_tokens); }
};

struct prompt_args {
    attn_rows     q, k, v, mask, kv_rows;
    const float * sinks;
    float *       dst;

    int n_tokens;
    int n_head_kv;
    int group_size;
    int n_slices;
    int n_rows;    // of the cache
    int n_columns; // of the mask

    float scale;   // of the products
    float softcap; // or 0

    prompt_tiles tiles;

    // With several splits each leaves its part: for each row of dst its mean, and the maximum and the sum of the weights.
    int      n_splits;
    void *   part_means;
    float2 * part_weights;

    static int64_t columns(const ggml_tensor * dst) { return dst->src[5] ? dst->src[5]->ne[0] : dst->src[1]->ne[1]; }

    // The sizes and the operands that all kinds of attention have.
    static prompt_args of(const ggml_tensor * dst) {
        const ggml_tensor * q = dst->src[0];
        const ggml_tensor * k = dst->src[1];

        prompt_args args = {};

        args.q          = attn_rows::of(q);
        args.k          = attn_rows::of(k);
        args.v          = attn_rows::of(dst->src[2]);
        args.mask       = attn_rows::of(dst->src[3]);
        args.kv_rows    = attn_rows::of(dst->src[5]);
        args.dst        = (float *) dst->data;
        args.n_tokens   = q->ne[1];
        args.n_head_kv  = k->ne[2];
        args.group_size = q->ne[2]/k->ne[2];
        args.n_slices   = q->ne[3];
        args.n_rows     = k->ne[1];
        args.n_columns  = columns(dst);
        return args;
    }

    __host__ __device__ __forceinline__ int    n_queries()  const { return n_tokens*group_size; }
    __host__ __device__ __forceinline__ int    n_head()     const { return n_head_kv*group_size; }
    __host__ __device__ __forceinline__ size_t n_dst_rows() const { return (size_t) n_slices*n_tokens*n_head(); }

    // What divides a query's sums, given the maximum of its logits in base 2 and the sum of its weights. A query that sees nothing gets zeros.
    __device__ __forceinline__ float normalizer(const int head, const float maximum, float sum) const {
        if (sinks) {
            sum += exp2f(sinks[head]*PROMPT_LOG2_E - maximum);
        }
        return sum == 0.0f ? 0.0f : 1.0f/sum;
    }
};

// The work of one block. The last queries come first, since under a causal mask they see the most.
struct prompt_work {
    int    head_kv;
    int    split;
    int    slice;
    int    first_query;
    size_t first_tile;

    __device__ __forceinline__ explicit prompt_work(const prompt_args & args) {
        const int query_tile = args.tiles.query_tiles - 1 - blockIdx.x/(args.n_head_kv*args.n_splits);

        head_kv     = blockIdx.x % args.n_head_kv;
        split       = blockIdx.x/args.n_head_kv % args.n_splits;
        slice       = blockIdx.y;
        first_query = query_tile*PROMPT_QUERIES;
        first_tile  = args.tiles.first(slice, query_tile);
    }
};
