#include "cumsum-rows.cuh"

#include "row-tile.cuh"
#include "ggml-cuda/device/launch.cuh"
#include "ggml-cuda/device/toggle.cuh"

// Every sum is made of earlier values alone, added in an order that the shape fixes. Nothing is subtracted, and timing changes no bit.

using cumsum_tiling = ggml_cuda_row_tiling;

// The tiles of a long row share their sums through a tree with this many children to a node. A slot holds the sum's bits, or CUMSUM_PENDING.
static constexpr int      CUMSUM_FANOUT  = cumsum_tiling::threads;
static constexpr uint32_t CUMSUM_PENDING = 0xffffffff;

static constexpr int64_t CUMSUM_LARGE   = 1 << 20; // values of all rows
static constexpr int64_t CUMSUM_LONGEST = 1 << 22; // values of one

struct cumsum_tree {
    uint32_t * ticket; // the last tile that a block has taken
    uint32_t * slots;
    int        tiles;  // a row
    int        stride; // slots a row
};

static __global__ void cumsum_reset(uint32_t * words, const int64_t n) {
    ggml_cuda_pdl_sync();
    ggml_cuda_pdl_lc();
    if (const int64_t i = (int64_t) blockIdx.x*blockDim.x + threadIdx.x; i < n) {
        words[i] = CUMSUM_PENDING;
    }
}

// x is the sum of one warp of the team. Returns that of the earlier warps, and that of all.
static __device__ __forceinline__ float2 cumsum_across_warps(const float x, float * warp_sums) {
    constexpr int warp_size = ggml_cuda_get_physical_warp_size();

    const int warps = blockDim.x/warp_size;
    const int warp  = threadIdx.x/warp_size;
    const int lane  = threadIdx.x % warp_size;

    warp_sums += threadIdx.y*warps;
    if (lane == 0) {
        warp_sums[warp] = x;
    }
    __syncthreads();

    const float inclusive = warp_prefix_inclusive_sum<float, warp_size>(lane < warps ? warp_sums[lane] : 0.0f);
    const float earlier   = ggml_cuda_shfl(inclusive, max(warp - 1, 0));
    return make_float2(warp > 0 ? earlier : 0.0f, ggml_cuda_shfl(inclusive, warps - 1));
}

// Publishes this tile's sum, and returns that of the row's earlier tiles. On each level it adds up a node's earlier siblings.
// A last child publishes its parent before it waits for the next level, so no tile waits for a chain of others.
static __device__ __forceinline__ float cumsum_earlier_tiles(volatile uint32_t * slots, int count, int node, float sum, float * warp_sums) {
    // The sum of the thread's own among the earlier siblings of a node.
    const auto peek = [](volatile uint32_t * level, const int of) -> uint32_t {
        return (int) threadIdx.x < of % CUMSUM_FANOUT ? level[of - of % CUMSUM_FANOUT + threadIdx.x] : 0;
    };

    float    earlier = 0.0f;
    uint32_t above   = CUMSUM_PENDING;
    for (bool publishes = true; count > 1; slots += count, count = (count + CUMSUM_FANOUT - 1) / CUMSUM_FANOUT, node /= CUMSUM_FANOUT) {
        if (publishes && threadIdx.x == 0) {
            slots[node] = min((uint32_t) __float_as_int(sum), CUMSUM_PENDING - 1); // both are NaN
        }

        // The next level is read along with this one, and is usually complete.
        uint32_t bits = above == CUMSUM_PENDING ? peek(slots, node) : above;
        above = peek(slots + count, node/CUMSUM_FANOUT);
        while (bits == CUMSUM_PENDING) {
            bits = peek(slots, node);
        }
        __syncthreads();

        const float part = cumsum_across_warps(warp_reduce_sum<ggml_cuda_get_physical_warp_size()>(__int_as_float(bits)), warp_sums).y;
        earlier    = part + earlier;
        sum        = part + sum;
        publishes &= node % CUMSUM_FANOUT == CUMSUM_FANOUT - 1;
    }
    return earlier;
}

// Turns a warp's values into their running sums, which start from `sum`. Returns the last.
template <int groups>
static __device__ __forceinline__ float cumsum_in_warp(float4 (&v)[groups], float sum, const int lanes) {
    constexpr int warp_size = ggml_cuda_get_physical_warp_size();

    const int lane = threadIdx.x % warp_size;
#pragma unroll
    for (int g = 0; g < groups; ++g) {
        v[g].y += v[g].x;
        v[g].z += v[g].y;
        v[g].w += v[g].z;

        float inclusive = v[g].w;
#pragma unroll
        for (int offset = 1; offset < warp_size; offset *= 2) {
            const float left = ggml_cuda_shfl_up(inclusive, offset);
            inclusive += lane >= offset ? left : 0.0f;
        }
        const float exclusive = ggml_cuda_shfl_up(inclusive, 1);
        const float before    = sum + (lane > 0 ? exclusive : 0.0f);

        v[g] = make_float4(before + v[g].x, before + v[g].y, before + v[g].z, before + v[g].w);
        sum += ggml_cuda_shfl(inclusive, lanes - 1, lanes);
    }
    return sum;
}

// A team scans a tile, reading and writing it once. While it waits for earlier tiles, the memory is kept busy only by what the other tiles
// on the GPU still read, so the longest rows have tiles of twice the size, whose first half is parked in shared memory.
template <int groups, bool long_rows, bool parks = false>
__launch_bounds__(long_rows ? cumsum_tiling::threads : cumsum_tiling::max_threads, long_rows ? 4 : 1)
static __global__ void cumsum_rows(const ggml_cuda_rows rows, const cumsum_tree tree, float * dst) {
    constexpr int warp_size = ggml_cuda_get_physical_warp_size();
    constexpr int n_parked  = parks ? groups : 0;
    __shared__ float warp_sums[cumsum_tiling::max_threads/warp_size];

    ggml_cuda_pdl_sync();
    ggml_cuda_pdl_lc();

    int64_t index = (int64_t) blockIdx.x*blockDim.y + threadIdx.y;
    int     leaf  = 0;
    if constexpr (long_rows) {
        // Tiles go to blocks in the order in which they start, so a block waits only for those that are running.
        __shared__ int taken;
        if (threadIdx.x == 0) {
            taken = atomicAdd(tree.ticket, 1u) + 1;
        }
        __syncthreads();
        index = taken / tree.tiles;
        leaf  = taken % tree.tiles;
    }
    const ggml_cuda_row row = rows[index];

    const ggml_cuda_tile<n_parked + groups, int64_t> tile((int64_t) leaf*blockDim.x*4*(n_parked + groups), /*whole_warps =*/ long_rows);

    float4 v[groups];
    float  sum = 0.0f;

    [[maybe_unused]] float4 * own_parked = nullptr;
    if constexpr (parks) {
        __shared__ float4 parked[n_parked*cumsum_tiling::threads];
        own_parked = parked + threadIdx.x;

        row.load(v, 0.0f, tile);
        sum = cumsum_in_warp(v, sum, tile.lanes);
#pragma unroll
        for (int g = 0; g < groups; ++g) {
            own_parked[g*cumsum_tiling::threads] = v[g];
        }
    }
    row.load(v, 0.0f, [&](const int g) { return tile(n_parked + g); });
    sum = cumsum_in_warp(v, sum, tile.lanes);

    float earlier = 0.0f;
    if (blockDim.x > warp_size) {
        const float2 sums = cumsum_across_warps(sum, warp_sums);
        earlier = sums.x;
        if constexpr (long_rows) {
            earlier += cumsum_earlier_tiles(tree.slots + index*tree.stride, tree.tiles, leaf, sums.y, warp_sums);
        }
    }

    dst += index*rows.ne0;

    const auto store = [&](const int64_t i, const float4 x) {
        const float out[4] = {earlier + x.x, earlier + x.y, earlier + x.z, earlier + x.w};

        if (i + 4 <= row.n && (uintptr_t) dst % sizeof(float4) == 0) {
            *(float4 *) (dst + i) = make_float4(out[0], out[1], out[2], out[3]);
            return;
        }
#pragma unroll
        for (int j = 0; j < 4; ++j) {
            if (i + j < row.n) {
                dst[i + j] = out[j];
            }
        }
    };
#pragma unroll
    for (int g = 0; g < groups; ++g) {
        store(tile(n_parked + g), v[g]);
        if constexpr (parks) {
            store(tile(g), own_parked[g*cumsum_tiling::threads]);
        }
    }
}

bool ggml_cuda_cumsum_rows(ggml_backend_cuda_context & ctx, ggml_tensor * dst) {
    static const bool legacy = ggml_cuda_legacy("GGML_CUDA_CUMSUM_LEGACY");
    if (legacy) {
        return false;
    }
    GGML_ASSERT(ggml_is_contiguous(dst));

    const int            warp_size = ggml_cuda_info().devices[ctx.device].warp_size;
    const ggml_cuda_rows rows      = ggml_cuda_rows::of(dst->src[0]);

    // Where there are enough to fill a GPU, larger tiles have fewer others to wait for.
    const bool is_large = cumsum_tiling(rows, 8, warp_size).tiles > 1 && ggml_nelements(dst) >= CUMSUM_LARGE;
    const int  groups   = rows.ne0 >= CUMSUM_LONGEST ? 16 : is_large ? 8 : 4;

    const cumsum_tiling tiling(rows, groups, warp_size);

    const ggml_cuda_kernel_launch_params params(dim3(tiling.blocks), tiling.block, 0, ctx.stream());
    if (tiling.tiles == 1) {
        ggml_cuda_launch(cumsum_rows<4, false>, params, rows, cumsum_tree{}, (float *) dst->data);
        return true;
    }

    int stride = 0;
    for (int count = tiling.tiles; count > 1; count = (count + CUMSUM_FANOUT - 1) / CUMSUM_FANOUT) {
        stride += count;
    }
    // The ticket has a cache line to itself.
    constexpr int first_slot = 32;
    const int64_t n_words    = first_slot + rows.count*stride;

    ggml_cuda_pool_alloc<uint32_t> words(ctx.pool(), n_words);
    const cumsum_tree tree = {words.get(), words.get() + first_slot, (int) tiling.tiles, stride};

    ggml_cuda_launch(cumsum_reset, {dim3((n_words - 1)/tiling.block.x + 1), tiling.block, 0, ctx.stream()}, words.get(), n_words);
    const auto kernel = groups == 16 ? cumsum_rows<8, true, true> : groups == 8 ? cumsum_rows<8, true> : cumsum_rows<4, true>;
    ggml_cuda_launch(kernel, params, rows, tree, (float *) dst->data);
    return true;
}
