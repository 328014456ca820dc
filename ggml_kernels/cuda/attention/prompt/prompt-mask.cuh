#pragma once

// Sorts the tiles of the mask by kind, and finds those that a block has to visit.

#include "prompt-args.cuh"

static constexpr int PROMPT_CLASSIFY_WARPS = 4;
static constexpr int PROMPT_CLASSIFY_LOADS = 8; // that a lane has in flight

static constexpr uint16_t PROMPT_HIDDEN = 0xfc00; // -inf in F16

#ifdef SM90_AVAILABLE

template <int c>
struct alignas(2*c) prompt_mask_values {
    uint16_t bits[c];

    // Columns past the last are hidden, and with no mask all others are visible.
    __device__ __forceinline__ void load_each(const prompt_args & args, const char * row, const int first) {
#pragma unroll
        for (int i = 0; i < c; ++i) {
            bits[i] = first + i >= args.n_columns ? PROMPT_HIDDEN : args.mask.data ? ((const uint16_t *) row)[first + i] : 0;
        }
    }
};

// For a whole tile of an aligned mask, by the block. It is MIXED unless all its values are 0, or all are -inf, as in most tiles.
template <int n>
static __device__ __forceinline__ prompt_tile_kind prompt_plain_kind(const prompt_args & args, const int first_token, const int n_tokens, const int cache_tile) {
    constexpr int row_threads = n*sizeof(half)/sizeof(uint4);

    uint32_t any = 0;
    uint32_t all = 0xffffffff;
#pragma unroll 4
    for (int token = threadIdx.x/row_threads; token < n_tokens; token += PROMPT_CLASSIFY_WARPS*WARP_SIZE/row_threads) {
        const uint4 values = ((const uint4 *) args.mask.row(first_token + token, 0, blockIdx.y))[cache_tile*row_threads + threadIdx.x % row_threads];

        any |= values.x | values.y | values.z | values.w;
        all &= values.x & values.y & values.z & values.w;
    }
    constexpr uint32_t hidden = PROMPT_HIDDEN*0x10001u;

    return !__syncthreads_or(any != 0) ? PROMPT_FULL : !__syncthreads_or((any & ~hidden) != 0 || (all & hidden) != hidden) ? PROMPT_EMPTY : PROMPT_MIXED;
}

#endif // SM90_AVAILABLE

// A block has one tile, of n columns.
template <int n>
__launch_bounds__(PROMPT_CLASSIFY_WARPS*WARP_SIZE)
static __global__ void prompt_classify(const prompt_args args) {
#ifdef SM90_AVAILABLE
    constexpr int c = n/WARP_SIZE;

    __shared__ prompt_bits seen_by[PROMPT_CLASSIFY_WARPS];

    const int lane        = threadIdx.x % WARP_SIZE;
    const int warp        = threadIdx.x/WARP_SIZE;
    const int cache_tile  = blockIdx.x % args.tiles.cache_tiles;
    const int query_tile  = blockIdx.x/args.tiles.cache_tiles;
    const int first_token = query_tile*PROMPT_QUERIES/args.group_size;
    const int n_tokens    = (min((query_tile + 1)*PROMPT_QUERIES, args.n_queries()) - 1)/args.group_size + 1 - first_token;
    const int column      = cache_tile*n + c*lane;

    const size_t  tile = args.tiles.first(blockIdx.y, query_tile) + cache_tile;
    prompt_bits * bits = args.tiles.bits(tile);

    const bool is_whole = (cache_tile + 1)*n <= args.n_columns && ((uintptr_t) args.mask.data | args.mask.nb1 | args.mask.nb3) % sizeof(uint4) == 0;

    // In this order, so that the next launch may read all but the tiles before its own wait.
    ggml_cuda_pdl_sync();
    ggml_cuda_pdl_lc();

    // Only the other kinds need the bits of each token.
    const prompt_tile_kind plain = !is_whole ? PROMPT_MIXED : args.mask.data ? prompt_plain_kind<n>(args, first_token, n_tokens, cache_tile) : PROMPT_FULL;
    if (plain != PROMPT_MIXED) {
        if (threadIdx.x == 0) {
            const uint32_t word = plain == PROMPT_FULL ? 0xffffffff : 0;

            bits[0]                = {{word, word, word, word}};
            args.tiles.kinds[tile] = plain;
        }
        return;
    }

    prompt_bits seen   = {};
    bool        hides  = false;
    bool        biases = false;
    for (int first = warp*PROMPT_CLASSIFY_LOADS; first < n_tokens; first += PROMPT_CLASSIFY_WARPS*PROMPT_CLASSIFY_LOADS) {
        prompt_mask_values<c> values[PROMPT_CLASSIFY_LOADS];

        const auto row = [&](const int j) { return args.mask.row(first_token + min(first + j, n_tokens - 1), 0, blockIdx.y); };
        if (is_whole) {
#pragma unroll
            for (int j = 0; j < PROMPT_CLASSIFY_LOADS; ++j) {
                values[j] = ((const prompt_mask_values<c> *) row(j))[column/c];
            }
        } else {
#pragma unroll
            for (int j = 0; j < PROMPT_CLASSIFY_LOADS; ++j) {
                values[j].load_each(args, row(j), column);
            }
        }

#pragma unroll
        for (int j = 0; j < PROMPT_CLASSIFY_LOADS; ++j) {
            prompt_bits visible = {};
#pragma unroll
            for (int i = 0; i < c; ++i) {
                const bool is_hidden = values[j].bits[i] == PROMPT_HIDDEN;

                visible.words[i] = ggml_cuda_ballot(!is_hidden);
                seen.words[i]   |= visible.words[i];
                hides           |= is_hidden;
                biases          |= !is_hidden && (values[j].bits[i] & 0x7fff) != 0;
            }
            if (lane == 0 && first + j < n_tokens) {
                bits[1 + first + j] = visible;
            }
        }
    }
    if (lane == 0) {
        seen_by[warp] = seen;
    }
    hides  = __syncthreads_or(hides);
    biases = __syncthreads_or(biases);

    if (threadIdx.x == 0) {
        uint32_t any = 0;
#pragma unroll
        for (int i = 0; i < c; ++i) {
#pragma unroll
            for (int other = 1; other < PROMPT_CLASSIFY_WARPS; ++other) {
                seen.words[i] |= seen_by[other].words[i];
            }
            any |= seen.words[i];
        }
        bits[0]                = seen;
        args.tiles.kinds[tile] = !any ? PROMPT_EMPTY : biases ? PROMPT_BIASED : hides ? PROMPT_MIXED : PROMPT_FULL;
    }
#else
    GGML_UNUSED(args);
    NO_DEVICE_CODE;
#endif // SM90_AVAILABLE
}

#ifdef SM90_AVAILABLE

struct prompt_tile {
    int index; // along the cache
    int kind;
};

// The tiles that are not empty, as a whole warp goes through them. The splits take them in turn, so each gets its share under any mask.
struct prompt_walk {
    const prompt_tile_kind * kinds;

    int      first  = -WARP_SIZE; // the tile of lane 0
    int      before = 0;          // the tiles to visit that precede it
    int      kind   = PROMPT_EMPTY;
    uint32_t filled = 0;          // a bit for each lane

    __device__ __forceinline__ prompt_walk(const prompt_args & args, const prompt_work & work) : kinds(args.tiles.kinds + work.first_tile) {}

    // How many the block visits.
    __device__ __forceinline__ int count(const prompt_args & args, const prompt_work & work) const {
        int n = 0;
#pragma unroll 8
        for (int i = threadIdx.x % WARP_SIZE; i < args.tiles.cache_tiles; i += WARP_SIZE) {
            n += kinds[i] != PROMPT_EMPTY;
        }
        return (warp_reduce_sum<WARP_SIZE>(n) + args.n_splits - 1 - work.split)/args.n_splits;
    }

    // The tile of one of the block's steps, which must not go back.
    __device__ __forceinline__ prompt_tile seek(const prompt_args & args, const prompt_work & work, const int step) {
        const int lane = threadIdx.x % WARP_SIZE;
        const int rank = step*args.n_splits + work.split;

        while (before + __popc(filled) <= rank) {
            before += __popc(filled);
            first  += WARP_SIZE;
            kind    = first + lane < args.tiles.cache_tiles ? kinds[first + lane] : PROMPT_EMPTY;
            filled  = ggml_cuda_ballot(kind != PROMPT_EMPTY);
        }
        const int holder = __ffs(ggml_cuda_ballot(before + __popc(filled << (WARP_SIZE - 1 - lane)) > rank)) - 1;
        return {first + holder, ggml_cuda_shfl(kind, holder, WARP_SIZE)};
    }
};

#endif // SM90_AVAILABLE
