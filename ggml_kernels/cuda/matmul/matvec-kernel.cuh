#pragma once

// A mat-vec of quantized weights at memory speed, for up to four matrices of any formats that share an input. It needs Ampere.
//
// The grid has one block an SM, which leaves room for a small kernel beside it.
// Under dependent launch the rings fill while the small kernels in front of the mat-vec still run.

#include "ggml-cuda/device/pin.cuh"
#include "ggml-cuda/quant/formats.cuh"
#include "matvec-dot.cuh"
#include "matvec-epilogue.cuh"
#include "matvec-input.cuh"
#include "matvec-ring.cuh"

#ifdef AMPERE_MMA_AVAILABLE

// One run, against y, which has the activations of its chunk.
template <bool one_column, typename format, int align, typename activations>
static __device__ __forceinline__ void matvec_run(const matvec_args & args, const matvec_role & role, const int batch, const int chunk, const uint32_t lane,
        matvec_ring<one_column, format, align> & ring, const activations & y, float * sums) {
    constexpr int tiles = matvec_ring<one_column, format, align>::tiles;

    const int t         = lane % 4;
    const int n_weights = args.ne0 - chunk*QUANT_CHUNK - t*QUANT_SLICE;
    const int own_bytes = t*QUANT_SLICE/format::block_weights*format::block_bytes;
    const int turn_rows = args.row_warps*ring.stage_rows;
    const int row_sums  = args.k_padded << args.gated;
    const int end       = min(batch + args.batch_rows, role.row_end);

    int row = ring.first_row(role, batch);
    sums += (row - batch)*row_sums + role.side*args.k_padded + role.k_warp;

    const int skew = ring.skew(row, chunk);

#pragma unroll 1
    for (; row - ring.g < end; row += turn_rows, sums += turn_rows*row_sums) {
        const char * weights = ring.acquire() + own_bytes;

        format x[tiles];
#pragma unroll
        for (int i = 0; i < tiles; ++i) {
            x[i].template load<align>(weights + i*MATVEC_TILE_ROWS*ring.stride + (ring.steady ? skew : ring.skew(row + i*MATVEC_TILE_ROWS, chunk)), t % 2);
        }
        ring.refill(args, role);

        y.multiply(x, n_weights, lane, [&](const int tile, const int col, const float sum) {
            if (row + tile*MATVEC_TILE_ROWS < end) {
                sums[tile*MATVEC_TILE_ROWS*row_sums + col*args.slots*args.k_padded] += sum;
            }
        });
    }
}

// A block whose slices are at multiples of align bytes.
template <bool one_column, typename format, int align>
static __device__ __forceinline__ void matvec_rows_of(const matvec_args & args, const matvec_matrix & m, char * shared, uint32_t lane) {
    using ring_t = matvec_ring<one_column, format, align>;

    const matvec_role role(m, threadIdx.z >> args.gated, threadIdx.z & args.gated, threadIdx.y, blockDim.y);

    ring_t ring(args, role, role.side ? args.matrices[1].x : m.x, m.stride_x, shared + matvec_warp()*ring_t::stages*ring_t::stage_bytes, lane);
    if (!args.constant_weights) {
        ggml_cuda_pdl_sync();
    }
    ring.refill(args, role);

    float * sums        = (float *) (shared + args.sums_offset);
    char *  activations = shared + args.activations_offset;

    // All that comes after the wait adds to the time of a token.
    matvec_epilogue<one_column> epilogue;
    epilogue.start(args, m, role, role.row_begin, sums);
    if (epilogue.bias) {
        ggml_cuda_prefetch_l2(epilogue.bias);
    }
    if (one_column) {
        matvec_prefetch_norm(args);

        // Both stages at once would lengthen the queues that the kernels in front wait in.
        if (args.constant_weights) {
            cp_async_wait_group<0>();
        }
        ring.refill(args, role);
    }
    matvec_look_ahead(args, true);

    const bool quantizes = one_column && args.floats.x;
    if (!quantizes) {
        __syncthreads();
    }
    ggml_cuda_pdl_sync();

    // Several biases would take too many registers to be loaded this early.
    if (one_column) {
        epilogue.load_biases(args, m);
    }
    if (quantizes) {
        matvec_quantize_floats(args, activations, sums - MATVEC_SQUARES);
        __syncthreads();
    }

#pragma unroll 1
    for (int batch = role.row_begin; ; ) {
#pragma unroll 1
        for (int chunk = threadIdx.y; chunk*QUANT_CHUNK < args.ne0; chunk += blockDim.y) {
            if constexpr (one_column) {
                matvec_column<format> y;
                y.load(quantizes ? activations : args.y.data, args.y.padded, chunk, lane);
                matvec_run(args, role, batch, chunk, lane, ring, y, sums);
            } else {
                const matvec_columns<format> y = {(matvec_staged_slice *) activations + 4*matvec_warp()*GGML_PAD(args.ncols, 2) + lane % 4, args.ncols};
                if (batch == role.row_begin || (int) blockDim.y*QUANT_CHUNK < args.ne0) {
                    y.load(args.y, chunk, lane);
                }
                matvec_run(args, role, batch, chunk, lane, ring, y, sums);
            }
        }

        batch += args.batch_rows;
        if (batch >= role.row_end) {
            matvec_look_ahead(args, false);
        }
        if (!one_column) {
            epilogue.load_biases(args, m);
        }
        __syncthreads();
        epilogue.store(args, m, sums);
        if (batch >= role.row_end) {
            return;
        }

        epilogue.start(args, m, role, batch, sums);
        if (one_column) {
            epilogue.load_biases(args, m);
        }
        __syncthreads();
    }
}

// Calls f with a null pointer to the matrix's format, and with the alignment of its slices as a constant.
template <typename F>
static __device__ __forceinline__ void matvec_with_format(const matvec_matrix & m, const F & f) {
    quant_with_format((ggml_type) m.type, [&](auto * tag) {
        using format = std::remove_pointer_t<decltype(tag)>;

        constexpr int best  = quant_alignment(format::load_bytes);
        constexpr int least = quant_alignment(format::block_bytes);
        if (best == least || m.aligned) {
            f(tag, std::integral_constant<int, best>());
        } else {
            f(tag, std::integral_constant<int, least>());
        }
    });
}

template <bool one_column>
static __device__ __forceinline__ void matvec_block_of(const matvec_args & args, const matvec_matrix & m) {
    extern __shared__ uint4 matvec_shared[];

    char *         shared = ggml_cuda_keep_shared((char *) matvec_shared);
    const uint32_t lane   = ggml_cuda_keep(threadIdx.x);

    matvec_with_format(m, [&](auto * format, auto align) {
        matvec_rows_of<one_column, std::remove_pointer_t<decltype(format)>, decltype(align)::value>(args, m, shared, lane);
    });
}

#endif // AMPERE_MMA_AVAILABLE

// With siblings each matrix has its own blocks.
template <bool one_column, bool siblings>
static __device__ __forceinline__ void matvec_block(const matvec_args & args) {
#ifdef AMPERE_MMA_AVAILABLE
    ggml_cuda_pdl_lc();

    int matrix = 0;
#pragma unroll
    for (int i = 1; siblings && i < MATVEC_MAX_MATRICES; ++i) {
        matrix += i < args.n_matrices && (int) blockIdx.x >= args.matrices[i].first_block;
    }
    matvec_block_of<one_column>(args, args.matrices[matrix]);
#else
    GGML_UNUSED(args);
    NO_DEVICE_CODE;
#endif // AMPERE_MMA_AVAILABLE
}

#define MATVEC_LAUNCH_BOUNDS(one_column) __launch_bounds__(matvec_max_warps(one_column)*WARP_SIZE, 1)
