#pragma once

// The launch that rotates and rounds Q and K. A block takes a run of 64 rows at a time, and each of its warps a group of 16.

#include "attn-codes.cuh"
#include "attn-rotated.cuh"

static constexpr int ATTN_ROUND_WARPS   = GGML_ATTN_ROTATE_GROUPS;
static constexpr int ATTN_ROUND_THREADS = ATTN_ROUND_WARPS*WARP_SIZE;

static_assert(GGML_ATTN_ROTATE_RUN == 16*ATTN_ROUND_WARPS && GGML_ATTN_ROTATE_SAMPLES == WARP_SIZE);

// That an SM has registers for.
static constexpr __host__ __device__ int attn_round_sm_blocks(const int d) {
    return d > 128 ? 2 : 4;
}

#ifdef SM90_AVAILABLE

// Whether any query of the slice sees the column. Under a causal mask the last ones do.
template <int n>
static __device__ __forceinline__ bool attn_is_seen(const prompt_args & args, const int slice, const int column) {
    constexpr int c       = n/WARP_SIZE;
    constexpr int at_once = 4; // loads in flight

    uint32_t seen = 0;
#pragma unroll 1
    for (int last = args.tiles.query_tiles - 1; last >= 0 && !seen; last -= at_once) {
#pragma unroll
        for (int i = 0; i < at_once; ++i) {
            seen |= args.tiles.bits(args.tiles.first(slice, max(last - i, 0)) + column/n)->words[column % c] & 1u << column % n/c;
        }
    }
    return seen;
}

static __device__ __forceinline__ const char * attn_key_of(const prompt_args & args, const int slice, const int head_kv, int column) {
    column = min(column, args.n_columns - 1);
    return args.k.row(args.kv_rows.data ? max(((const int *) args.kv_rows.row(slice, 0, 0))[column], 0) : column, head_kv, slice);
}

// Leaves the mean of the seen samples in shared memory. Until its wait it reads nothing that the launch before writes.
template <int d, int n>
static __device__ __forceinline__ void attn_find_centre(const prompt_args & args, const int slice, const int head_kv, half2 * centre) {
    constexpr int samples = GGML_ATTN_ROTATE_SAMPLES/ATTN_ROUND_WARPS;
    constexpr int pairs   = d/2/WARP_SIZE;

    __shared__ float2 sums[ATTN_ROUND_WARPS][d/2];

    const int lane = threadIdx.x % WARP_SIZE;
    const int warp = threadIdx.x/WARP_SIZE;

    half2 keys[samples][pairs];
#pragma unroll
    for (int j = 0; j < samples; ++j) {
        const half2 * key = (const half2 *) attn_key_of(args, slice, head_kv, GGML_ATTN_ROTATE_SAMPLE(warp*samples + j, args.n_columns));
#pragma unroll
        for (int i = 0; i < pairs; ++i) {
            keys[j][i] = key[i*WARP_SIZE + lane];
        }
    }
    ggml_cuda_pdl_sync();

    const uint32_t seen = ggml_cuda_ballot(attn_is_seen<n>(args, slice, GGML_ATTN_ROTATE_SAMPLE(lane, args.n_columns)));
#pragma unroll
    for (int i = 0; i < pairs; ++i) {
        float2 sum = {0.0f, 0.0f};
#pragma unroll
        for (int j = 0; j < samples; ++j) {
            if (seen >> (warp*samples + j) & 1) {
                sum = {sum.x + __low2float(keys[j][i]), sum.y + __high2float(keys[j][i])};
            }
        }
        sums[warp][i*WARP_SIZE + lane] = sum;
    }
    __syncthreads();

    if (threadIdx.x < d/2) {
        float2 sum = {0.0f, 0.0f};
#pragma unroll
        for (const auto & of_warp : sums) {
            sum = {sum.x + of_warp[threadIdx.x].x, sum.y + of_warp[threadIdx.x].y};
        }
        const float share = __frcp_rn(max(__popc(seen), 1)); // rounded as on the CPU

        centre[threadIdx.x] = __floats2half2_rn(sum.x*share, sum.y*share);
    }
    __syncthreads();
}

// Returns this warp's largest step.
template <int d>
static __device__ __forceinline__ float attn_round_keys(const prompt_args & args, const attn_codes & codes, const int slice, const int head_kv, const int block) {
    using shape = attn_codes_shape<d>;

    constexpr int n = shape::n;

    __shared__ attn_vec<GGML_TYPE_F16> centre[d/ATTN_VEC];

    const int t     = threadIdx.x % 4;
    const int quad  = threadIdx.x % WARP_SIZE/4;
    const int group = threadIdx.x/WARP_SIZE;

    int                     first = block*GGML_ATTN_ROTATE_RUN;
    attn_vec<GGML_TYPE_F16> vecs[2][d/32];

    const auto column = [&](const int r) { return first + 32*r + quad/2*8 + 2*group + quad % 2; };
    const auto load   = [&] {
#pragma unroll
        for (int r = 0; r < 2; ++r) {
            const char * key = attn_key_of(args, slice, head_kv, column(r));
#pragma unroll
            for (int j = 0; j < d/32; ++j) {
                vecs[r][j].load(key, 4*j + t);
            }
        }
    };
    load();
    attn_find_centre<d, n>(args, slice, head_kv, (half2 *) centre);

#pragma unroll 1
    for (float largest_step = 0.0f; ; load()) {
        const uint32_t seen = ggml_cuda_ballot(attn_is_seen<n>(args, slice, column(t % 2))) >> 4*quad;

        attn_row_pairs<d> rows[2];
#pragma unroll
        for (int j = 0; j < d/32; ++j) {
            half2 means[ATTN_PAIRS];
            attn_pairs(means, centre[4*j + t]);
#pragma unroll
            for (int r = 0; r < 2; ++r) {
                attn_pairs(rows[r][j], vecs[r][j]);
#pragma unroll
                for (int i = 0; i < ATTN_PAIRS; ++i) {
                    rows[r][j][i] = __hsub2(rows[r][j][i], means[i]);
                }
            }
        }
        const attn_rotated<d> keys(rows);

        const float largest = warp_reduce_max<WARP_SIZE>(
            fmaxf(seen & 1 ? keys.largest(0) : GGML_ATTN_ROTATE_LEAST, seen & 2 ? keys.largest(1) : GGML_ATTN_ROTATE_LEAST));

        const size_t index = codes.head(args, slice, head_kv)*args.tiles.cache_tiles + first/n;
        char *       tile  = codes.k + index*shape::k_bytes;
#pragma unroll
        for (int r = 0; r < 2; ++r) {
#pragma unroll
            for (int j = 0; j < d/64; ++j) {
                ((uint4 *) (tile + j/2*shape::panel_bytes + column(r) % n*PROMPT_RUN))[((4*j + t) ^ column(r)) % 8] = keys.codes(r, j, largest);
            }
        }
        if (threadIdx.x % WARP_SIZE == 0) {
            codes.k_steps[index*shape::tile_steps + group*shape::runs + first % n/GGML_ATTN_ROTATE_RUN] = keys.step(largest);
        }
        largest_step = fmaxf(largest_step, keys.step(largest));

        first += codes.k_blocks*GGML_ATTN_ROTATE_RUN;
        if (first >= args.tiles.cache_tiles*n) {
            return largest_step;
        }
    }
}

// Returns this quad's largest step. The last query also fills the rest of its tile.
template <int d>
static __device__ __forceinline__ float attn_round_queries(const prompt_args & args, const attn_codes & codes, const int slice, const int head_kv, const int run) {
    const int t     = threadIdx.x % 4;
    const int first = run*GGML_ATTN_ROTATE_RUN + threadIdx.x/WARP_SIZE*16 + threadIdx.x % WARP_SIZE/4;

    attn_row_pairs<d> rows[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
        const int    query  = min(first + 8*r, args.n_queries() - 1);
        const char * values = args.q.row(query/args.group_size, head_kv*args.group_size + query % args.group_size, slice);
#pragma unroll
        for (int j = 0; j < d/32; ++j) {
            attn_vec<GGML_TYPE_F32> vec;
            float                   x[ATTN_VEC];

            vec.load(values, 4*j + t);
            vec.unpack(x);
#pragma unroll
            for (int i = 0; i < ATTN_PAIRS; ++i) {
                rows[r][j][i] = __floats2half2_rn(x[2*i], x[2*i + 1]);
            }
        }
    }
    const attn_rotated<d> queries(rows);

    float largest_step = 0.0f;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
        const size_t index   = codes.head(args, slice, head_kv)*args.tiles.query_tiles*PROMPT_QUERIES + first + 8*r;
        const float  largest = warp_reduce_max<4>(queries.largest(r));
#pragma unroll
        for (int j = 0; j < d/64; ++j) {
            ((uint4 *) (codes.q + index*d))[4*j + t] = queries.codes(r, j, largest);
        }
        if (t == 0) {
            codes.q_steps[index] = queries.step(largest);
        }
        largest_step = fmaxf(largest_step, queries.step(largest));
    }
    return largest_step;
}

#endif // SM90_AVAILABLE

// blockIdx.x counts slices and KV heads first. Each of a head's first blocks has a run of queries, and the others share the keys.
template <int d>
__launch_bounds__(ATTN_ROUND_THREADS, attn_round_sm_blocks(d))
static __global__ void attn_round(const GGML_CUDA_GRID_CONSTANT prompt_args args, const GGML_CUDA_GRID_CONSTANT attn_codes codes) {
#ifdef SM90_AVAILABLE
    __shared__ float largest[ATTN_ROUND_WARPS];

    const int head    = blockIdx.x % (args.n_slices*args.n_head_kv);
    const int block   = blockIdx.x/(args.n_slices*args.n_head_kv);
    const int slice   = head/args.n_head_kv;
    const int head_kv = head % args.n_head_kv;

    // The launch before has waited for all earlier ones, and writes only the tiles of the mask.
    float step = block < codes.q_blocks ? attn_round_queries<d>(args, codes, slice, head_kv, block) :
                                          attn_round_keys<d>(args, codes, slice, head_kv, block - codes.q_blocks);
    ggml_cuda_pdl_lc();

    step = warp_reduce_max<WARP_SIZE>(step);
    if (threadIdx.x % WARP_SIZE == 0) {
        largest[threadIdx.x/WARP_SIZE] = step;
    }
    __syncthreads();

    if (threadIdx.x == 0) {
#pragma unroll
        for (int w = 1; w < ATTN_ROUND_WARPS; ++w) {
            step = fmaxf(step, largest[w]);
        }
        codes.largest[(size_t) head*(codes.q_blocks + codes.k_blocks) + block] = step;
    }
#else
    GGML_UNUSED_VARS(args, codes);
    NO_DEVICE_CODE;
#endif // SM90_AVAILABLE
}
