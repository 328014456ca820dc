#include "cumsum-rows.cuh"

#include "row-tile.cuh"
#include "toggle.cuh"

// Every sum is made of earlier values alone, added in an order that the shape fixes. Nothing is subtracted, and timing changes no bit.

using cumsum_tiling = ggml_cuda_row_tiling;

// The tiles of a long row share their sums through a tree with this many children to a node. A slot holds the sum's bits, or CUMSUM_PENDING.
static constexpr int      CUMSUM_FANOUT  = cumsum_tiling::threads;
static constexpr uint32_t CUMSUM_PENDING = 0xffffffff;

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
    float earlier = 0.0f;
    for (bool publishes = true; count > 1; slots += count, count = (count + CUMSUM_FANOUT - 1) / CUMSUM_FANOUT, node /= CUMSUM_FANOUT) {
        if (publishes && threadIdx.x == 0) {
            slots[node] = min((uint32_t) __float_as_int(sum), CUMSUM_PENDING - 1); // both are NaN
        }

        const int siblings = node % CUMSUM_FANOUT;
        uint32_t  bits     = 0;
        if ((int) threadIdx.x < siblings) {
            do {
                bits = slots[node - siblings + threadIdx.x];
            } while (bits == CUMSUM_PENDING);
        }
        __syncthreads();

        const float part = cumsum_across_warps(warp_reduce_sum<ggml_cuda_get_physical_warp_size()>(__int_as_float(bits)), warp_sums).y;
        earlier    = part + earlier;
        sum        = part + sum;
        publishes &= siblings == CUMSUM_FANOUT - 1;
    }
    return earlier;
}

// A team scans a tile, reading and writing it once.
template <bool long_rows>
__launch_bounds__(long_rows ? cumsum_tiling::threads : cumsum_tiling::max_threads)
static __global__ void cumsum_rows(const ggml_cuda_rows rows, const cumsum_tree tree, float * dst) {
    constexpr int warp_size = ggml_cuda_get_physical_warp_size();
    constexpr int groups    = cumsum_tiling::groups;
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
    const ggml_cuda_row                   row = rows[index];
    const ggml_cuda_tile<groups, int64_t> tile((int64_t) leaf*blockDim.x*4*groups, /*whole_warps =*/ long_rows);

    float4 v[groups];
    row.load(v, 0.0f, tile);

    const int lane = threadIdx.x % warp_size;

    float in_warp[groups]; // the sum of the warp's values before a group
    float sum = 0.0f;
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
        in_warp[g] = sum + (lane > 0 ? exclusive : 0.0f);
        sum       += ggml_cuda_shfl(inclusive, tile.lanes - 1, tile.lanes);
    }

    float earlier = 0.0f;
    if (blockDim.x > warp_size) {
        const float2 sums = cumsum_across_warps(sum, warp_sums);
        earlier = sums.x;
        if constexpr (long_rows) {
            earlier += cumsum_earlier_tiles(tree.slots + index*tree.stride, tree.tiles, leaf, sums.y, warp_sums);
        }
    }

    dst += index*rows.ne0;
#pragma unroll
    for (int g = 0; g < groups; ++g) {
        const int64_t i      = tile(g);
        const float   before = earlier + in_warp[g];
        const float   out[4] = {before + v[g].x, before + v[g].y, before + v[g].z, before + v[g].w};

        if (i + 4 <= row.n && (uintptr_t) dst % sizeof(float4) == 0) {
            *(float4 *) (dst + i) = make_float4(out[0], out[1], out[2], out[3]);
            continue;
        }
#pragma unroll
        for (int j = 0; j < 4; ++j) {
            if (i + j < row.n) {
                dst[i + j] = out[j];
            }
        }
    }
}

bool ggml_cuda_cumsum_rows(ggml_backend_cuda_context & ctx, ggml_tensor * dst) {
    static const bool legacy = ggml_cuda_legacy("GGML_CUDA_CUMSUM_LEGACY");
    if (legacy) {
        return false;
    }
    GGML_ASSERT(ggml_is_contiguous(dst));

    const ggml_cuda_rows rows = ggml_cuda_rows::of(dst->src[0]);
    const cumsum_tiling  tiling(rows, ggml_cuda_info().devices[ctx.device].warp_size);

    const ggml_cuda_kernel_launch_params params(dim3(tiling.blocks), tiling.block, 0, ctx.stream());
    if (tiling.tiles == 1) {
        ggml_cuda_kernel_launch(cumsum_rows<false>, params, rows, cumsum_tree{}, (float *) dst->data);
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

    ggml_cuda_kernel_launch(cumsum_reset, {dim3((n_words - 1)/tiling.block.x + 1), tiling.block, 0, ctx.stream()}, words.get(), n_words);
    ggml_cuda_kernel_launch(cumsum_rows<true>, params, rows, tree, (float *) dst->data);
    return true;
}
