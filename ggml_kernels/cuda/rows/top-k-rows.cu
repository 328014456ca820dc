#include "top-k-rows.cuh"

#include "ggml-cuda/argsort.cuh"
#include "ggml-cuda/device/launch.cuh"
#include "ggml-cuda/device/toggle.cuh"
#include "top-k-block.cuh"

// A long row is cut into chunks, and all SMs find their maxima. The k best values lie in the chunks with the k best maxima,
// so one block selects among the maxima and then among those chunks. No input makes it more work than that.

static constexpr int TOP_K_MAX_GROUPS  = 8;
static constexpr int TOP_K_MAX_CHUNKED = 8192; // the list of chunks has to fit in shared memory
static constexpr int TOP_K_SHORT_ROW   = WARP_SIZE;
static constexpr int TOP_K_LONG_ROW    = 8192; // up to here a block is done sooner than a second launch

static constexpr int TOP_K_THREADS       = 256; // of the kernels that do not select
static constexpr int TOP_K_MAXIMA_GROUPS = 4;
static constexpr int TOP_K_MAXIMA_TILE   = 4*TOP_K_MAXIMA_GROUPS*TOP_K_THREADS;

struct top_k_args {
    ggml_cuda_rows rows;
    int64_t        first_row; // of this launch
    int32_t *      dst;
    int            k;
    int            log_chunk; // 0 if the rows are not cut
    uint32_t *     maxima;
    int            n_maxima;  // a row, padded to four
};

// A team has a thread for each value, which counts the better ones.
__launch_bounds__(TOP_K_THREADS)
static __global__ void top_k_short(const top_k_args args) {
    const int64_t       index = (int64_t) blockIdx.x*blockDim.y + threadIdx.y;
    const ggml_cuda_row row   = args.rows[index];
    const int           i     = threadIdx.x;

    ggml_cuda_pdl_sync();
    ggml_cuda_pdl_lc();

    const uint32_t key = rank_key(i < row.n ? row.data[i*row.s0] : rank_padding());

    int rank = 0;
    for (int j = 0; j < args.rows.ne0; ++j) {
        const uint32_t other = ggml_cuda_shfl(key, j, blockDim.x);
        rank += other > key || (other == key && j < i);
    }
    if (i < row.n && rank < args.k) {
        args.dst[index*args.k + rank] = i;
    }
}

__launch_bounds__(TOP_K_THREADS)
static __global__ void top_k_maxima(const top_k_args args, const uint3 tiles) {
    const uint2         block = fast_div_modulo(blockIdx.x, tiles);
    const ggml_cuda_row row   = args.rows[args.first_row + block.x];
    const int           lanes = 1 << (args.log_chunk - 2);

    const top_k_tile<TOP_K_MAXIMA_GROUPS> tile(block.y*TOP_K_MAXIMA_TILE, /*whole_warps =*/ true);

    ggml_cuda_pdl_sync();
    ggml_cuda_pdl_lc();

    float4 values[TOP_K_MAXIMA_GROUPS];
    row.load(values, rank_padding(), tile);

#pragma unroll
    for (int g = 0; g < TOP_K_MAXIMA_GROUPS; ++g) {
        const uint4    keys  = rank_key(values[g]);
        const uint32_t best  = rank_best(max(max(keys.x, keys.y), max(keys.z, keys.w)), lanes);
        const int      chunk = tile(g) >> args.log_chunk;

        if ((threadIdx.x & (lanes - 1)) == 0 && chunk < args.n_maxima) {
            args.maxima[(int64_t) block.x*args.n_maxima + chunk] = best;
        }
    }
}

static __host__ __device__ int top_k_sort_entries(const int k) {
    return k <= TOP_K_MAX_SORTED ? 2*top_k_sort_size(k) : 0;
}

// One block a row. Shared memory holds two buffers for the sort, then the list of chunks.
template <int groups, bool resident, bool chunked, bool sorted>
__launch_bounds__(TOP_K_MAX_THREADS)
static __global__ void top_k_rows(const top_k_args args) {
    __shared__ top_k_shared shared;
    extern __shared__ rank_entry top_k_entries[];

    const int           k      = args.k;
    const ggml_cuda_row row    = args.rows[args.first_row + blockIdx.x];
    int32_t *           dst    = args.dst + (args.first_row + blockIdx.x)*k;
    const int           padded = top_k_sort_entries(k)/2;
    uint32_t *          chunks = (uint32_t *) (top_k_entries + 2*padded);

    for (int i = k + threadIdx.x; i < padded; i += blockDim.x) {
        top_k_entries[i] = top_k_entries[padded + i] = 0;
    }
    shared.init();
    ggml_cuda_pdl_sync();
    ggml_cuda_pdl_lc();

    [[maybe_unused]] uint32_t floor = 0;
    if constexpr (chunked) {
        const uint32_t * maxima = args.maxima + (int64_t) blockIdx.x*args.n_maxima;
        floor = top_k_select<groups, resident, uint4>(shared, args.n_maxima, k,
            [&](uint4 (&keys)[groups], const top_k_tile<groups> & tile) {
#pragma unroll
                for (int g = 0; g < groups; ++g) {
                    keys[g] = tile(g) < (uint32_t) args.n_maxima ? *(const uint4 *) (maxima + tile(g)) : make_uint4(0, 0, 0, 0);
                }
            },
            [&](const int slot, uint32_t, const uint32_t chunk) { chunks[slot] = chunk << args.log_chunk; });
    }

    // The chunks are in ascending order, so positions among their values rank ties as columns do.
    const uint32_t n      = chunked ? k << args.log_chunk : row.n;
    const auto     column = [&](const uint32_t i) { return chunked ? chunks[i >> args.log_chunk] + (i & ((1 << args.log_chunk) - 1)) : i; };

    const auto load = [&](float4 (&values)[groups], const top_k_tile<groups> & tile) {
        row.load(values, rank_padding(), [&](const int g) { return chunked && tile(g) >= n ? (uint32_t) row.n : column(tile(g)); });
    };
    const auto emit = [&](const int slot, const uint32_t key, const uint32_t i) {
        if constexpr (sorted) {
            top_k_entries[slot] = rank_entry_of(key, i);
        } else {
            dst[slot] = column(i);
        }
    };

    // Unless the row is sorted or full of ties, few more than k values reach the least of those maxima.
    bool sieved = false;
    if constexpr (chunked && resident && groups >= 4) {
        __shared__ uint16_t kept[4*TOP_K_MAX_THREADS];

        const uint32_t n_kept = top_k_sieve<groups>(shared, kept, rank_value(floor), load);

        sieved = n_kept >= (uint32_t) k && n_kept <= 4*blockDim.x;
        if (sieved) {
            const auto value = [&](const uint32_t i) { return i < n_kept ? row.data[column(kept[i])*row.s0] : rank_padding(); };

            top_k_select<1, true, float4>(shared, n_kept, k,
                [&](float4 (&values)[1], const top_k_tile<1> & tile) {
                    values[0] = make_float4(value(tile(0)), value(tile(0) + 1), value(tile(0) + 2), value(tile(0) + 3));
                },
                [&](const int slot, const uint32_t key, const uint32_t i) { emit(slot, key, kept[i]); });
        }
    }
    if (!sieved) {
        top_k_select<groups, resident, float4>(shared, n, k, load, emit);
    }

    if constexpr (sorted) {
        const rank_entry * best = top_k_sort(top_k_entries, top_k_entries + padded, k);
        for (int i = threadIdx.x; i < k; i += blockDim.x) {
            dst[i] = column(rank_index(best[i]));
        }
    }
}

// Takes the fewest values a thread with which a block holds n, if it can.
template <bool chunked, int groups = 1, bool resident = true>
static void top_k_rows_cuda(const top_k_args & args, const int64_t n, const int n_rows, const int warp_size, cudaStream_t stream) {
    if constexpr (resident) {
        if (n > 4*groups*TOP_K_MAX_THREADS) {
            constexpr bool grows = groups < TOP_K_MAX_GROUPS;
            return top_k_rows_cuda<chunked, grows ? 2*groups : groups/2, grows>(args, n, n_rows, warp_size, stream);
        }
    }
    const int    threads       = std::min<int64_t>(TOP_K_MAX_THREADS, GGML_PAD((n - 1)/(4*groups) + 1, warp_size));
    const size_t nbytes_shared = top_k_sort_entries(args.k)*sizeof(rank_entry) + (chunked ? args.k*sizeof(uint32_t) : 0);

    const auto kernel = args.k <= TOP_K_MAX_SORTED ? top_k_rows<groups, resident, chunked, true> : top_k_rows<groups, resident, chunked, false>;
    ggml_cuda_launch(kernel, {dim3(n_rows), dim3(threads), nbytes_shared, stream}, args);
}

// The size of chunk that leaves the block the fewest values, or 0 if that is not under half of the row. A chunk has 1 to 32 lanes.
static int top_k_log_chunk(const int64_t n, const int64_t k) {
    int     best   = 0;
    int64_t fewest = n > TOP_K_LONG_ROW && k <= TOP_K_MAX_CHUNKED ? n/2 : 0;
    for (int log_chunk = 2; 1 << log_chunk <= 4*WARP_SIZE; ++log_chunk) {
        if (const int64_t values = (n >> log_chunk) + (k << log_chunk); values < fewest) {
            best   = log_chunk;
            fewest = values;
        }
    }
    // With fewer than k chunks, padding would be selected.
    return n >> best >= k ? best : 0;
}

bool ggml_cuda_top_k_rows(ggml_backend_cuda_context & ctx, ggml_tensor * dst) {
    static const bool legacy = ggml_cuda_legacy("GGML_CUDA_TOP_K_LEGACY");
    if (legacy) {
        return false;
    }
    const ggml_cuda_rows rows      = ggml_cuda_rows::of(dst->src[0]);
    const int            warp_size = ggml_cuda_info().devices[ctx.device].warp_size;
    const int            k         = dst->ne[0];

    top_k_args args = {rows, 0, (int32_t *) dst->data, k, top_k_log_chunk(rows.ne0, k), nullptr, 0};

    if (rows.ne0 <= TOP_K_SHORT_ROW) {
        int team = 1;
        while (team < rows.ne0) {
            team *= 2;
        }
        const dim3 block(team, TOP_K_THREADS/team);
        ggml_cuda_launch(top_k_short, {dim3((rows.count - 1)/block.y + 1), block, 0, ctx.stream()}, args);
        return true;
    }

    if (args.log_chunk == 0) {
        GGML_ASSERT(rows.count <= INT_MAX);
        top_k_rows_cuda<false>(args, rows.ne0, rows.count, warp_size, ctx.stream());
        return true;
    }

    args.n_maxima = GGML_PAD(((rows.ne0 - 1) >> args.log_chunk) + 1, 4);

    const int tiles = (rows.ne0 - 1)/TOP_K_MAXIMA_TILE + 1;
    const int batch = ggml_cuda_chunk_nrows(args.n_maxima*sizeof(uint32_t), rows.count);

    ggml_cuda_pool_alloc<uint32_t> maxima(ctx.pool(), (size_t) batch*args.n_maxima);
    args.maxima = maxima.get();

    for (; args.first_row < rows.count; args.first_row += batch) {
        const int n_rows = std::min<int64_t>(batch, rows.count - args.first_row);
        ggml_cuda_launch(top_k_maxima, {dim3(n_rows*tiles), dim3(TOP_K_THREADS), 0, ctx.stream()}, args, init_fastdiv_values(tiles));
        top_k_rows_cuda<true>(args, std::max(args.n_maxima, k << args.log_chunk), n_rows, warp_size, ctx.stream());
    }
    return true;
}
