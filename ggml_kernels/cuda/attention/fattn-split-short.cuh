#pragma once

// Exact attention over a short cache, where only latency counts. A block has all rows of one query head and a slice of its channels,
// so nothing is merged across blocks. After the wait, Q, the mask and the first rows of K and V arrive in one round trip.

#include "fattn-split-args.cuh"

// A few adjacent channels of a row of V, as they are stored. {} is zeros.
template <ggml_type type, int pairs>
struct fattn_channels;

template <int pairs>
struct alignas(4*pairs) fattn_channels<GGML_TYPE_F16, pairs> {
    uint32_t bits[pairs];

    static __device__ __forceinline__ int offset(const int first) {
        return first*sizeof(half);
    }

    __device__ __forceinline__ void load(const char * row, const int first) {
        *this = *(const fattn_channels *) (row + offset(first));
    }

    __device__ __forceinline__ float operator[](const int c) const {
        return __half2float(__ushort_as_half(bits[c/2] >> 16*(c % 2)));
    }
};

template <int pairs>
struct fattn_channels<GGML_TYPE_Q8_0, pairs> {
    uint16_t scale;
    uint16_t codes[pairs];

    static __device__ __forceinline__ int offset(const int first) {
        return first/QK8_0*sizeof(block_q8_0);
    }

    __device__ __forceinline__ void load(const char * row, const int first) {
        const block_q8_0 * block = (const block_q8_0 *) (row + offset(first));

        scale = *(const uint16_t *) &block->d;
#pragma unroll
        for (int j = 0; j < pairs; ++j) {
            codes[j] = ((const uint16_t *) block->qs)[first % QK8_0/2 + j];
        }
    }

    __device__ __forceinline__ float operator[](const int c) const {
        return __half2float(__ushort_as_half(scale))*(int8_t) (codes[c/2] >> 8*(c % 2));
    }
};

template <ggml_type type, int d, int threads, int lane_rows, int pairs>
__launch_bounds__(threads)
static __global__ void fattn_split_short(const fattn_args args, const uint3 group_size, const uint3 n_queries) {
#ifdef AMPERE_MMA_AVAILABLE
    constexpr int warps     = threads/WARP_SIZE;
    constexpr int row_lanes = d/ATTN_VEC;                    // that share a row
    constexpr int warp_rows = lane_rows*WARP_SIZE/row_lanes; // that a warp has in flight
    constexpr int channels  = 2*pairs*row_lanes;             // of the block's slice
    static_assert(WARP_SIZE % warp_rows == 0 && channels <= threads, "a lane names one row, and a thread writes one channel");

    using values_t = fattn_channels<type, pairs>;

    __shared__ float2 warp_scales[warps]; // the maximum and the sum
    __shared__ float  warp_results[warps][channels];

    ggml_cuda_pdl_lc();

    const int warp  = threadIdx.x/WARP_SIZE;
    const int lane  = threadIdx.x % WARP_SIZE;
    const int vec   = lane % row_lanes;
    const int head  = blockIdx.x/(d/channels);
    const int slice = blockIdx.x % (d/channels)*channels;

    const uint2      batch = fast_div_modulo(blockIdx.y, n_queries);
    const attn_group group = {0, (int) batch.y, (int) fast_div_modulo(head, group_size).x, (int) batch.x};

    const char * query  = args.attend.q.row(group.i1, head, group.i3);
    const char * keys   = args.attend.k.row(0, group.i2, group.i3);
    const char * values = args.attend.v.row(0, group.i2, group.i3);

    const int nb_row = args.attend.k.nb1;

    // Each lane looks up one column. The first warp_rows lanes of all warps have the first columns.
    const int own_column = (lane/warp_rows*warps + warp)*warp_rows + lane % warp_rows;

    const int guess = args.guess_row(group, own_column);
    if (guess >= 0) {
        args.prefetch(keys   + guess*nb_row,                           values_t::offset(d));
        args.prefetch(values + guess*nb_row + values_t::offset(slice), values_t::offset(max(channels, QK8_0)));
    }
    ggml_cuda_prefetch_l2(query);

    const int first_lane = lane/row_lanes*lane_rows; // of those that name this lane's rows

    uint32_t       offsets[lane_rows];
    attn_vec<type> key[lane_rows];
    values_t       value[lane_rows];

    // Takes the rows that the lanes from `next` on name. Row 0 stands in for a masked one, so that no load has a condition.
    const auto locate = [&](const int row, const int next) {
#pragma unroll
        for (int r = 0; r < lane_rows; ++r) {
            offsets[r] = ggml_cuda_shfl(max(row, 0)*nb_row, next + first_lane + r);
        }
    };
    const auto load = [&] {
#pragma unroll
        for (int r = 0; r < lane_rows; ++r) {
            key[r].load(keys + offsets[r], vec);
            value[r].load(values + offsets[r], slice + 2*pairs*vec);
        }
    };
    locate(guess, 0);

    ggml_cuda_pdl_sync();

    const fattn_column own = args.column(group, own_column);

    attn_vec<GGML_TYPE_F32> query_vec;
    query_vec.load(query, vec);

    load();

    const float sink = args.sink(head);

    float q[ATTN_VEC];
    query_vec.unpack(q);

    bool is_loaded = !ggml_cuda_any(guess != own.row());

    float maximum          = ATTN_NO_LOGIT; // the same in all lanes
    float sum              = 0.0f;
    float results[2*pairs] = {};

    // With a test ahead of this loop, the compiler would put the loads behind it, and so behind that of the mask.
    int next = 0;
#pragma unroll 1
    do {
        if (!is_loaded) {
            locate(own.row(), next);
            load();
        }
        is_loaded = false;

        float logits[lane_rows];
#pragma unroll
        for (int r = 0; r < lane_rows; ++r) {
            float k[ATTN_VEC];
            key[r].unpack(k);

            float product = 0.0f;
#pragma unroll
            for (int c = 0; c < ATTN_VEC; ++c) {
                product += q[c]*k[c];
            }
            logits[r] = args.attend.scale*warp_reduce_sum<row_lanes>(product);
        }
        if (args.softcap != 0.0f) {
#pragma unroll
            for (int r = 0; r < lane_rows; ++r) {
                logits[r] = args.cap(logits[r]);
            }
        }

        float larger = maximum;
#pragma unroll
        for (int r = 0; r < lane_rows; ++r) {
            const float bias = ggml_cuda_shfl(own.bias(), next + first_lane + r);

            logits[r] = bias == -INFINITY ? bias : logits[r] + bias;
            value[r]  = bias == -INFINITY ? values_t{} : value[r];
            larger    = fmaxf(larger, logits[r]);
        }
#pragma unroll
        for (int offset = row_lanes; offset < WARP_SIZE; offset *= 2) {
            larger = fmaxf(larger, ggml_cuda_shfl_xor(larger, offset));
        }

        const float shrink = expf(maximum - larger);

        maximum = larger;
        sum    *= shrink;
#pragma unroll
        for (int c = 0; c < 2*pairs; ++c) {
            results[c] *= shrink;
        }
#pragma unroll
        for (int r = 0; r < lane_rows; ++r) {
            const float weight = expf(logits[r] - maximum);

            sum += weight;
#pragma unroll
            for (int c = 0; c < 2*pairs; ++c) {
                results[c] += weight*value[r][c];
            }
        }
        next += warp_rows;
    } while (ggml_cuda_any(lane >= next && own.row() >= 0));

#pragma unroll
    for (int offset = row_lanes; offset < WARP_SIZE; offset *= 2) {
        sum += ggml_cuda_shfl_xor(sum, offset);
#pragma unroll
        for (int c = 0; c < 2*pairs; ++c) {
            results[c] += ggml_cuda_shfl_xor(results[c], offset);
        }
    }
    if (lane == 0) {
        warp_scales[warp] = make_float2(maximum, sum);
    }
    if (lane < row_lanes) {
#pragma unroll
        for (int c = 0; c < 2*pairs; ++c) {
            warp_results[warp][2*pairs*lane + c] = results[c];
        }
    }
    __syncthreads();

    if (threadIdx.x < channels) {
        maximum = sink;
#pragma unroll
        for (int w = 0; w < warps; ++w) {
            maximum = fmaxf(maximum, warp_scales[w].x);
        }

        float result = 0.0f;

        sum = expf(sink - maximum);
#pragma unroll
        for (int w = 0; w < warps; ++w) {
            const float weight = expf(warp_scales[w].x - maximum);

            sum    += weight*warp_scales[w].y;
            result += weight*warp_results[w][threadIdx.x];
        }
        args.dst[(blockIdx.y*gridDim.x + blockIdx.x)*channels + threadIdx.x] = result*fattn_normalizer(sum);
    }
#else
    GGML_UNUSED_VARS(args, group_size, n_queries);
    NO_DEVICE_CODE;
#endif // AMPERE_MMA_AVAILABLE
}

template <int pairs = FATTN_SHORT_PAIRS>
static dim3 fattn_short_grid(const attn_groups & groups) {
    return dim3(groups.n_head_kv*groups.group_size*(ATTN_VEC/2/pairs), groups.count/groups.n_head_kv);
}

static bool fattn_short_suits(const fattn_args & args, const int n_sm) {
    const attn_rows & k    = args.attend.k;
    const dim3        grid = fattn_short_grid(args.attend.grid.groups);

    // One offset of 31 bits finds a row in both K and V.
    return k.nb1 == args.attend.v.nb1 && args.n_rows*k.nb1 <= INT_MAX &&
           args.n_columns <= FATTN_SHORT_THREADS && (int64_t) grid.x*grid.y <= n_sm;
}

template <ggml_type type, int d, int threads = FATTN_SHORT_THREADS, int lane_rows = FATTN_SHORT_LANE_ROWS, int pairs = FATTN_SHORT_PAIRS>
static void fattn_short_launch(const fattn_args & args, cudaStream_t stream) {
    const attn_groups & groups = args.attend.grid.groups;
    const auto          kernel = fattn_split_short<type, d, threads, lane_rows, pairs>;

    ggml_cuda_share_sm(kernel);
    ggml_cuda_kernel_launch(kernel, {fattn_short_grid<pairs>(groups), dim3(threads), 0, stream},
        args, init_fastdiv_values(groups.group_size), init_fastdiv_values(groups.n_queries));
}
