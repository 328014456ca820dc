#include "argmax-rows.cuh"

#include "rank-key.cuh"
#include "row-tile.cuh"
#include "ggml-cuda/device/launch.cuh"
#include "ggml-cuda/device/toggle.cuh"

using argmax_tiling = ggml_cuda_row_tiling;

// So few short rows leave the GPU idle, and are done sooner with less work for each thread.
static constexpr int ARGMAX_FEW_ROWS = 1024;

// A team finds the best entry of a tile. That is the answer if the row has one tile, and a candidate otherwise.
template <int groups>
__launch_bounds__(argmax_tiling::max_threads)
static __global__ void argmax_rows(const ggml_cuda_rows rows, const uint3 tiles, rank_entry * candidates, int32_t * dst) {
    constexpr int warp_size = ggml_cuda_get_physical_warp_size();
    __shared__ rank_entry warp_best[argmax_tiling::max_threads/warp_size];

    const uint2         block = fast_div_modulo(blockIdx.x, tiles);
    const int64_t       index = (int64_t) block.x*blockDim.y + threadIdx.y;
    const ggml_cuda_row row   = rows[index];

    const ggml_cuda_tile<groups, uint32_t> tile(block.y*blockDim.x*4*groups, /*whole_warps =*/ false);

    ggml_cuda_pdl_sync();
    ggml_cuda_pdl_lc();

    float4 values[groups];
    row.load(values, rank_padding(), tile);

    uint32_t best_key = 0;
    int      best_at  = 0;
#pragma unroll
    for (int g = 0; g < groups; ++g) {
        const float four[4] = {values[g].x, values[g].y, values[g].z, values[g].w};
#pragma unroll
        for (int j = 0; j < 4; ++j) {
            if (const uint32_t key = rank_key(four[j]); key > best_key) {
                best_key = key;
                best_at  = 4*g + j;
            }
        }
    }
    rank_entry best = rank_best(rank_entry_of(best_key, tile(best_at/4) + best_at % 4), tile.lanes);

    if (const int warps = blockDim.x/warp_size; warps > 1) {
        rank_entry * team_best = warp_best + threadIdx.y*warps;
        if (threadIdx.x % warp_size == 0) {
            team_best[threadIdx.x/warp_size] = best;
        }
        __syncthreads();
        if (threadIdx.x >= warp_size) {
            return;
        }
        best = rank_best((int) threadIdx.x < warps ? team_best[threadIdx.x] : 0, warps);
    }

    if (threadIdx.x == 0 && index < rows.count) {
        if (tiles.z == 1) {
            dst[index] = rank_index(best);
        } else {
            candidates[blockIdx.x] = best;
        }
    }
}

// One warp a row.
static __global__ void argmax_merge(const rank_entry * candidates, const int tiles, int32_t * dst) {
    constexpr int warp_size = ggml_cuda_get_physical_warp_size();

    ggml_cuda_pdl_sync();
    ggml_cuda_pdl_lc();

    rank_entry best = 0;
#pragma unroll 4
    for (int i = threadIdx.x; i < tiles; i += warp_size) {
        best = max(best, candidates[(int64_t) blockIdx.x*tiles + i]);
    }
    best = rank_best(best, warp_size);
    if (threadIdx.x == 0) {
        dst[blockIdx.x] = rank_index(best);
    }
}

bool ggml_cuda_argmax_rows(ggml_backend_cuda_context & ctx, ggml_tensor * dst) {
    static const bool legacy = ggml_cuda_legacy("GGML_CUDA_ARGMAX_LEGACY");
    if (legacy || ggml_is_empty(dst->src[0])) {
        return false;
    }
    const int            warp_size = ggml_cuda_info().devices[ctx.device].warp_size;
    const ggml_cuda_rows rows      = ggml_cuda_rows::of(dst->src[0]);
    const bool           is_small  = rows.ne0 <= 4*warp_size && rows.count <= ARGMAX_FEW_ROWS;
    const argmax_tiling  tiling(rows, is_small ? 1 : 4, warp_size);
    const int            tiles     = tiling.tiles;
    int32_t *            indices   = (int32_t *) dst->data;

    ggml_cuda_pool_alloc<rank_entry> candidates(ctx.pool());
    if (tiles > 1) {
        candidates.alloc(tiling.blocks);
    }
    ggml_cuda_launch(is_small ? argmax_rows<1> : argmax_rows<4>, {dim3(tiling.blocks), tiling.block, 0, ctx.stream()},
        rows, init_fastdiv_values(tiles), candidates.get(), indices);
    if (tiles > 1) {
        ggml_cuda_launch(argmax_merge, {dim3(rows.count), dim3(warp_size), 0, ctx.stream()}, candidates.get(), tiles, indices);
    }
    return true;
}
