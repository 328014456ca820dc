#pragma once

// Each warp streams its own weights through its own ring of stages in shared memory, so the main loop has no barrier.
// The loads run a whole ring ahead of the products, from one run into the next.

#include "ggml-cuda/device/copy-async.cuh"
#include "ggml-cuda/device/prefetch.cuh"
#include "matvec-schedule.cuh"

#ifdef AMPERE_MMA_AVAILABLE

template <bool one_column, typename format, int align>
struct matvec_ring {
    static constexpr int chunk_bytes = QUANT_CHUNK/format::block_weights*format::block_bytes;

    static constexpr __device__ matvec_stage stage() { return {{chunk_bytes, align}, one_column}; }

    static constexpr int tiles       = stage().tiles();
    static constexpr int stage_rows  = stage().rows();
    static constexpr int stride      = stage().stride();
    static constexpr int stage_bytes = stage().nbytes();
    static constexpr int max_skew    = stage().max_skew();
    static constexpr int stages      = matvec_stages(one_column);

    // Whether rows that are 8 apart always have the same skew.
    static constexpr bool steady = align >= 4;

    static_assert(stages <= 2, "the stages take turns");

    const char * x;
    int          stride_x;
    int          g;
    int          piece;      // the four lanes of a row take 64 bytes at a time
    char *       row;        // the lane's, in the first stage
    int          oldest = 0; // the offset of the stage that is read next, and then filled again

    // What is loaded next.
    int          batch; // its first row
    int          chunk;
    int          span;  // from the lane's row to the end of the batch
    const char * src;   // the lane's first piece
    int          end;   // of the row, from there

    __device__ __forceinline__ matvec_ring(const matvec_args & args, const matvec_role & role, const char * x, const int stride_x, char * data, const uint32_t lane) :
            x(x), stride_x(stride_x), g(lane/4), piece(lane % 4*16), row(data + g*stride), batch(role.row_begin), chunk(role.k_warp) {
        start_run(args, role);
    }

    __device__ __forceinline__ int first_row(const matvec_role & role, const int batch) const {
        return batch + role.row_warp*stage_rows + g;
    }

    __device__ __forceinline__ const char * address(const int row, const int chunk) const {
        return x + (int64_t) row*stride_x + chunk*chunk_bytes;
    }

    __device__ __forceinline__ int skew(const int row, const int chunk) const {
        return max_skew == 0 ? 0 : (uintptr_t) address(row, chunk) % 32;
    }

    // The lane's row of the first tile, less its skew.
    __device__ __forceinline__ const char * acquire() const {
        cp_async_wait_group<stages - 1>();
        ggml_cuda_syncwarp();
        return row + oldest;
    }

    // Starts the next copy, to the stage that all lanes have just read.
    __device__ __forceinline__ void refill(const matvec_args & args, const matvec_role & role) {
        constexpr int whole = chunk_bytes/64*64; // what every lane loads of a whole chunk

        ggml_cuda_syncwarp();
#pragma unroll
        for (int tile = 0; tile < tiles; ++tile) {
            if (!steady) {
                locate(args, min(batch + args.batch_rows, role.row_end) - span + tile*MATVEC_TILE_ROWS);
            }
            char *       to   = row + oldest + piece + tile*MATVEC_TILE_ROWS*stride;
            const char * from = steady ? src + tile*MATVEC_TILE_ROWS*stride_x : src;

            if (span > tile*MATVEC_TILE_ROWS) {
                if (end > whole - 64) {
#pragma unroll
                    for (int i = 0; i < max_skew + chunk_bytes; i += 64) {
                        if (i < whole || i < end) {
                            ggml_cuda_copy_async(to + i, from + i);
                        }
                    }
                } else {
#pragma unroll 1
                    for (int i = 0; i < end; i += 64) {
                        ggml_cuda_copy_async(to + i, from + i);
                    }
                }
            }
        }
        cp_async_commit_group();
        oldest = (stages - 1)*stage_bytes - oldest;

        span -= args.row_warps*stage_rows;
        src  += (int64_t) (args.row_warps*stage_rows)*stride_x;
        if (span + g <= 0) {
            // A warp that has no rows in a run has none in any later one.
            chunk += role.k_warps;
            if (chunk*QUANT_CHUNK >= args.ne0) {
                chunk  = role.k_warp;
                batch += args.batch_rows;
            }
            start_run(args, role);
        }
    }

private:
    __device__ __forceinline__ void start_run(const matvec_args & args, const matvec_role & role) {
        span = min(batch + args.batch_rows, role.row_end) - first_row(role, batch);
        locate(args, first_row(role, batch));
    }

    __device__ __forceinline__ void locate(const matvec_args & args, const int row) {
        const uint32_t weights = min(QUANT_CHUNK, args.ne0 - chunk*QUANT_CHUNK);

        src = address(row, chunk) + (piece - skew(row, chunk));
        end = weights/format::block_weights*format::block_bytes - (piece - skew(row, chunk));
    }
};

// Prefetches weights of the next launch into L2, so that memory stays busy between the two. The last warp does it, a matrix a lane.
static __device__ __forceinline__ void matvec_look_ahead(const matvec_args & args, const bool early) {
    if (threadIdx.y + 1 < blockDim.y || threadIdx.z + 1 < blockDim.z || threadIdx.x >= MATVEC_MAX_MATRICES) {
        return;
    }
    const matvec_lookahead next = args.next[threadIdx.x];

    const int first = early ? 0 : next.early;
    const int end   = early ? next.early : next.late;
    if (first < end) {
        ggml_cuda_prefetch_bulk(next.x + (int64_t) blockIdx.x*next.part + first, end - first);
    }
}

#endif // AMPERE_MMA_AVAILABLE
