#pragma once

// Rotates the rows of Q and K, and rounds them. Four lanes have a row, in which they take turns at eight channels.

#include "attn-codes.cuh"
#include "ggml-attn-ladder.h"

static constexpr int ATTN_ROUND_THREADS   = 256;
static constexpr int ATTN_ROUND_WARPS     = ATTN_ROUND_THREADS/WARP_SIZE;
static constexpr int ATTN_ROUND_ROWS      = ATTN_ROUND_THREADS/4;
static constexpr int ATTN_ROUND_SM_BLOCKS = 2;

#ifdef SM90_AVAILABLE

template <int d>
struct attn_rounded_row {
    static constexpr int m = d/4;

    uint4 pieces[m/16];
    float step;

    __device__ __forceinline__ explicit attn_rounded_row(float (&x)[m]) {
#pragma unroll
        for (int i = 0; i < m; ++i) {
            x[i] = GGML_ATTN_ROTATE_FLIPS(i/8*32 + i % 8) ? -x[i] : x[i];
        }
#pragma unroll
        for (int half_size = 1; half_size < m; half_size *= 2) {
#pragma unroll
            for (int i = 0; i < m; ++i) {
                if (!(i & half_size)) {
                    const float other = x[i + half_size];

                    x[i + half_size] = x[i] - other;
                    x[i]            += other;
                }
            }
        }

        // The two stages across lanes. Each lane gives away half of its values, and gets both results for the other half.
#pragma unroll
        for (int bit = 1; bit < 4; bit *= 2) {
            const bool is_upper = threadIdx.x & bit;
#pragma unroll
            for (int i = 0; i < m; ++i) {
                if (!(i & bit)) {
                    const float kept = is_upper ? x[i + bit] : x[i];
                    const float got  = ggml_cuda_shfl_xor(is_upper ? x[i] : x[i + bit], bit, WARP_SIZE);

                    x[i]       = kept + got;
                    x[i + bit] = kept - got; // negated in the upper lanes, for Q and K alike
                }
            }
        }

        float largest = GGML_ATTN_ROTATE_LEAST;
#pragma unroll
        for (int i = 0; i < m; ++i) {
            largest = fmaxf(largest, fabsf(x[i]));
        }
        largest = warp_reduce_max<4>(largest);

        // The transform spreads a NaN over the row, and the step passes it on.
        step = largest*(rsqrtf(d)/127.0f) + 0.0f*x[0];

        // Adding 1.5*2^23 leaves the nearest integer in the low byte.
        const float factor = 127.0f/largest;
        const auto  code   = [&](const int i) { return (uint32_t) __float_as_int(fmaf(x[i], factor, 12582912.0f)); };
        const auto  word   = [&](const int i) {
            return __byte_perm(__byte_perm(code(i), code(i + 1), 0x0040), __byte_perm(code(i + 2), code(i + 3), 0x0040), 0x5410);
        };
#pragma unroll
        for (int i = 0; i < m; i += 16) {
            pieces[i/16] = make_uint4(word(i), word(i + 4), word(i + 8), word(i + 12));
        }
    }
};

// Bit i says whether any query of the slice sees column first + i, of eight from a multiple of eight on. A whole warp asks.
template <int n>
static __device__ __forceinline__ uint32_t attn_seen_columns(const prompt_args & args, const int slice, const int first) {
    constexpr int c = n/WARP_SIZE;

    prompt_bits seen = {};
#pragma unroll 1
    for (int query_tile = threadIdx.x % WARP_SIZE; query_tile < args.tiles.query_tiles; query_tile += WARP_SIZE) {
        const prompt_bits bits = *args.tiles.bits(args.tiles.first(slice, query_tile) + first/n);
#pragma unroll
        for (int i = 0; i < c; ++i) {
            seen.words[i] |= bits.words[i];
        }
    }
    uint32_t columns = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
        columns |= (seen.words[i % c] >> (first % n + i)/c & 1) << i;
    }
    return __reduce_or_sync(0xffffffff, columns);
}

static __device__ __forceinline__ int attn_row_of(const prompt_args & args, const int slice, int column) {
    column = min(column, args.n_columns - 1);
    return args.kv_rows.data ? max(((const int *) args.kv_rows.row(slice, 0, 0))[column], 0) : column;
}

// Leaves the mean of the sampled keys in shared memory.
template <int d, int n>
static __device__ __forceinline__ void attn_find_centre(const prompt_args & args, const int slice, const int head_kv, float * centre) {
    constexpr int samples = GGML_ATTN_ROTATE_SAMPLES/ATTN_ROUND_WARPS;

    __shared__ float sums[ATTN_ROUND_WARPS][d];
    __shared__ int   counts[ATTN_ROUND_WARPS];

    const int lane = threadIdx.x % WARP_SIZE;
    const int warp = threadIdx.x/WARP_SIZE;

    int  columns[samples];
    half keys[samples][d/WARP_SIZE];
#pragma unroll
    for (int j = 0; j < samples; ++j) {
        columns[j] = GGML_ATTN_ROTATE_SAMPLE(warp*samples + j, args.n_columns);

        const half * key = (const half *) args.k.row(attn_row_of(args, slice, columns[j]), head_kv, slice);
#pragma unroll
        for (int i = 0; i < d/WARP_SIZE; ++i) {
            keys[j][i] = key[i*WARP_SIZE + lane];
        }
    }

    float sum[d/WARP_SIZE] = {};
    int   count            = 0;
#pragma unroll
    for (int j = 0; j < samples; ++j) {
        const bool is_seen = attn_seen_columns<n>(args, slice, columns[j]/8*8) >> columns[j] % 8 & 1;

        count += is_seen;
#pragma unroll
        for (int i = 0; i < d/WARP_SIZE; ++i) {
            sum[i] += is_seen ? __half2float(keys[j][i]) : 0.0f;
        }
    }
#pragma unroll
    for (int i = 0; i < d/WARP_SIZE; ++i) {
        sums[warp][i*WARP_SIZE + lane] = sum[i];
    }
    if (lane == 0) {
        counts[warp] = count;
    }
    __syncthreads();

    if (threadIdx.x < d) {
        float total = 0.0f;
        int   n_seen = 0;
#pragma unroll
        for (int w = 0; w < ATTN_ROUND_WARPS; ++w) {
            total  += sums[w][threadIdx.x];
            n_seen += counts[w];
        }
        centre[threadIdx.x] = total/max(n_seen, 1);
    }
    __syncthreads();
}

// Returns this thread's largest step.
template <int d>
static __device__ __forceinline__ float attn_round_keys(const prompt_args & args, const attn_codes & codes, const int slice, const int head_kv) {
    using shape = attn_codes_shape<d>;

    constexpr int n = shape::n;

    __shared__ float4 centre[d/4];

    const int t      = threadIdx.x % 4;
    const int stride = codes.k_blocks*ATTN_ROUND_ROWS;

    attn_vec<GGML_TYPE_F16> vecs[d/32];

    const auto load = [&](const int row) {
#pragma unroll
        for (int j = 0; j < d/32; ++j) {
            vecs[j].load(args.k.row(row, head_kv, slice), 4*j + t);
        }
    };

    // The loads run one round ahead, and those of the list two.
    int column = blockIdx.x*ATTN_ROUND_ROWS + threadIdx.x/4;
    load(attn_row_of(args, slice, column));
    int next_row = attn_row_of(args, slice, column + stride);

    attn_find_centre<d, n>(args, slice, head_kv, (float *) centre);

    float largest = 0.0f;
    for (; column < args.tiles.cache_tiles*n; column += stride) {
        float x[d/4];
#pragma unroll
        for (int j = 0; j < d/32; ++j) {
            float values[ATTN_VEC];
            vecs[j].unpack(values);

            const float4 low = centre[8*j + 2*t], high = centre[8*j + 2*t + 1];
            const float  means[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
            for (int i = 0; i < ATTN_VEC; ++i) {
                x[8*j + i] = values[i] - means[i];
            }
        }
        if (column + stride < args.n_columns) {
            load(next_row);
            next_row = attn_row_of(args, slice, column + 2*stride);
        }

        const attn_rounded_row<d> row(x);

        char * tile = codes.k + (codes.head(args, slice, head_kv)*args.tiles.cache_tiles + column/n)*shape::k_bytes;
#pragma unroll
        for (int j = 0; j < d/64; ++j) {
            ((uint4 *) (tile + j/2*shape::panel_bytes + column % n*PROMPT_RUN))[((4*j + t) ^ column) % 8] = row.pieces[j];
        }
        if (t == 0) {
            ((float *) (tile + shape::steps_offset))[shape::step_index(column % n)] = row.step;
        }

        const bool is_seen = attn_seen_columns<n>(args, slice, column/8*8) >> column % 8 & 1;
        largest = is_seen ? fmaxf(largest, row.step) : largest;
    }
    return largest;
}

// The last query also fills the rest of its tile.
template <int d>
static __device__ __forceinline__ float attn_round_queries(
        const prompt_args & args, const attn_codes & codes, const int slice, const int head_kv, const int query_tile) {
    const int t = threadIdx.x % 4;

    float largest = 0.0f;
    for (int i = threadIdx.x/4; i < PROMPT_QUERIES; i += ATTN_ROUND_ROWS) {
        const int    query  = min(query_tile*PROMPT_QUERIES + i, args.n_queries() - 1);
        const char * values = args.q.row(query/args.group_size, head_kv*args.group_size + query % args.group_size, slice);
        const size_t index  = (codes.head(args, slice, head_kv)*args.tiles.query_tiles + query_tile)*PROMPT_QUERIES + i;

        float x[d/4];
#pragma unroll
        for (int j = 0; j < d/32; ++j) {
            attn_vec<GGML_TYPE_F32> vec;
            vec.load(values, 4*j + t);
            vec.unpack((float (&)[ATTN_VEC]) x[8*j]);
        }
        const attn_rounded_row<d> row(x);
#pragma unroll
        for (int j = 0; j < d/64; ++j) {
            ((uint4 *) (codes.q + index*d))[4*j + t] = row.pieces[j];
        }
        if (t == 0) {
            codes.q_steps[index] = row.step;
        }
        largest = fmaxf(largest, row.step);
    }
    return largest;
}

#endif // SM90_AVAILABLE

// blockIdx.y is a slice and a KV head. Its first blocks share the keys, and each of the others has a tile of queries.
template <int d>
__launch_bounds__(ATTN_ROUND_THREADS, ATTN_ROUND_SM_BLOCKS)
static __global__ void attn_round(const GGML_CUDA_GRID_CONSTANT prompt_args args, const GGML_CUDA_GRID_CONSTANT attn_codes codes) {
#ifdef SM90_AVAILABLE
    __shared__ float largest[ATTN_ROUND_WARPS];

    const int slice      = blockIdx.y/args.n_head_kv;
    const int head_kv    = blockIdx.y % args.n_head_kv;
    const int query_tile = blockIdx.x - codes.k_blocks;

    // The launch before has waited for all earlier ones, and writes only the tiles of the mask.
    float step;
    if (query_tile < 0) {
        ggml_cuda_pdl_sync();
        step = attn_round_keys<d>(args, codes, slice, head_kv);
    } else {
        step = attn_round_queries<d>(args, codes, slice, head_kv, query_tile);
    }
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
        if (query_tile < 0) {
            codes.k_largest[(size_t) blockIdx.y*codes.k_blocks + blockIdx.x] = step;
        } else {
            codes.q_largest[(size_t) blockIdx.y*args.tiles.query_tiles + query_tile] = step;
        }
    }
#else
    GGML_UNUSED_VARS(args, codes);
    NO_DEVICE_CODE;
#endif // SM90_AVAILABLE
}
