#pragma once

// The rings of shared memory, and the warps that fill them. They run ahead of the products, from one tile into the next.

#include "gemm-schedule.cuh"
#include "ggml-cuda/device/copy-async.cuh"
#include "ggml-cuda/device/mbarrier.cuh"
#include "ggml-cuda/device/pin.cuh"

// Shared memory has the activations, the stages of weights, and then the barriers.
static constexpr int GEMM_BARRIER_BYTES = 2*8*(GEMM_SUB_BLOCKS + GEMM_WARPGROUPS*GEMM_MAX_STAGES);

#ifdef SM90_AVAILABLE

struct gemm_barriers {
    struct stage {
        ggml_cuda_mbarrier full;
        ggml_cuda_mbarrier empty;
    };

    stage activations[GEMM_SUB_BLOCKS];
    stage weights[GEMM_WARPGROUPS][GEMM_MAX_STAGES];

    __device__ __forceinline__ void init() {
        if (threadIdx.x < GEMM_SUB_BLOCKS) {
            activations[threadIdx.x].full.init(1);
            activations[threadIdx.x].empty.init(GEMM_WARPS);
        } else if (const int i = threadIdx.x - GEMM_SUB_BLOCKS; i < GEMM_WARPGROUPS*GEMM_MAX_STAGES) {
            weights[i/GEMM_MAX_STAGES][i % GEMM_MAX_STAGES].full.init(WARP_SIZE);
            weights[i/GEMM_MAX_STAGES][i % GEMM_MAX_STAGES].empty.init(4*WARP_SIZE);
        }
        ggml_cuda_fence_async_proxy();
        __syncthreads();
    }
};

static_assert(sizeof(gemm_barriers) == GEMM_BARRIER_BYTES, "the host sizes shared memory");

// A warpgroup's ring of weights, as its loader or one of its warps goes round.
struct gemm_ring {
    char *                 data;
    gemm_barriers::stage * barriers;
    int                    index  = 0;
    uint32_t               parity = 0;

    __device__ __forceinline__ char *                 rows(const gemm_args & args) const { return data + index*args.stage_bytes; }
    __device__ __forceinline__ gemm_barriers::stage & stage()                      const { return barriers[index]; }

    __device__ __forceinline__ void advance(const gemm_args & args) {
        if (++index == args.stages) {
            index   = 0;
            parity ^= 1;
        }
    }
};

// The four lanes of a row take 64 bytes at a time.
template <int N, bool experts>
static __device__ __forceinline__ void gemm_load_weights(const gemm_args & args, gemm_ring ring, const int warpgroup) {
    constexpr int rows = 8; // of a lane

    const int g     = threadIdx.x % WARP_SIZE / 4;
    const int piece = threadIdx.x % 4*16;

    for (gemm_schedule<N, experts> run(args); run.next(args); ) {
        const gemm_matrix & m = args.matrices[run.matrix];

        // This warp takes its instructions' time from the products, so the compiler must not derive these again for each chunk.
        int stride      = m.stride_stage;
        int chunk_bytes = m.chunk_bytes;
        int skew_mask   = m.skew_mask;
        int left        = m.row_bytes - run.begin*chunk_bytes;
        ggml_cuda_pin(stride);
        ggml_cuda_pin(chunk_bytes);
        ggml_cuda_pin(skew_mask);

        const char * starts[rows];
#pragma unroll
        for (int r = 0; r < rows; ++r) {
            starts[r] = run.weights(args, 64*warpgroup + 8*r + g) + run.begin*chunk_bytes;
            ggml_cuda_pin(starts[r]);
        }

#pragma unroll 1
        for (int chunk = run.begin; chunk < run.end; ++chunk, left -= chunk_bytes) {
            const int nbytes = min(chunk_bytes, left);

            const char * from[rows];
            char *       to[rows];
            int          skews[rows];
#pragma unroll
            for (int r = 0; r < rows; ++r) {
                skews[r]   = (uintptr_t) starts[r] & skew_mask;
                from[r]    = starts[r] + (piece - skews[r]);
                to[r]      = ring.rows(args) + (8*r + g)*stride + piece;
                starts[r] += chunk_bytes;
                ggml_cuda_pin(from[r]);
            }

            ring.stage().empty.wait(ring.parity ^ 1);
#pragma unroll
            for (int i = 0; i < QUANT_MAX_CHUNK_BYTES + 32; i += 64) {
                if (i + 64 <= nbytes) {
#pragma unroll
                    for (int r = 0; r < rows; ++r) {
                        ggml_cuda_copy_async(to[r] + i, from[r] + i);
                    }
                } else if (i < nbytes + skew_mask) {
#pragma unroll
                    for (int r = 0; r < rows; ++r) {
                        if (i + piece - nbytes < skews[r]) {
                            ggml_cuda_copy_async(to[r] + i, from[r] + i);
                        }
                    }
                } else {
                    break;
                }
            }
            ring.stage().full.arrive_after_copies();
            ring.advance(args);
        }
    }
    cp_async_wait_all();
}

// The columns that a tile lacks keep whatever was there, and give results that are not stored.
template <int N, bool experts>
static __device__ __forceinline__ void gemm_load_activations(const gemm_args & args, char * ring, gemm_barriers & barriers) {
    constexpr int run_bytes = 2*GGML_CUDA_BF16_RUN;

    uint32_t parity = 1;
    for (gemm_schedule<N, experts> run(args); run.next(args); ) {
        ggml_cuda_pdl_sync();

        const int    nbytes = GGML_PAD(run.ncols, GGML_CUDA_BF16_COLUMNS)*run_bytes;
        const char * from   = args.y.bf16_at(run.first_col, run.begin*QUANT_CHUNK);

#pragma unroll 1
        for (int chunk = run.begin; chunk < run.end; ++chunk, parity ^= 1) {
#pragma unroll
            for (int j = 0; j < GEMM_SUB_BLOCKS; ++j, from += 2*(int64_t) args.y.stride) {
                gemm_barriers::stage & stage = barriers.activations[j];

                stage.empty.wait(parity);
                if (threadIdx.x % WARP_SIZE == 0) {
                    stage.full.arrive_expecting(2*nbytes);
                    stage.full.copy(ring + 2*j*N*run_bytes,       from,                 nbytes);
                    stage.full.copy(ring + (2*j + 1)*N*run_bytes, from + args.y.stride, nbytes);
                }
            }
        }
    }
}

#endif // SM90_AVAILABLE
