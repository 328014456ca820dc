#pragma once

// From a warp's sums to results: the other parts of its tile, the bias or residual, and the gate. No warp waits for another.

#include "gemm-schedule.cuh"
#include "ggml-cuda/device/counters.cuh"
#include "ggml-cuda/device/sm90.cuh"
#include "ggml-cuda/unary.cuh"

static_assert(GEMM_WARPS <= GGML_CUDA_COUNTERS_PER_SM, "each warp of a split tile has a counter");

#ifdef SM90_AVAILABLE

// Returns whether this warp is the last to finish a part of its rows, and so has their whole sums.
template <int N, bool experts>
static __device__ __forceinline__ bool gemm_merge(const gemm_args & args, const gemm_schedule<N, experts> & run, float (&sums)[N/2]) {
    constexpr int at_once = N <= 32 ? 4 : N <= 64 ? 2 : 1; // parts whose loads are in flight

    const int first_unit  = run.tile*args.chunks;
    const int first_block = (uint32_t) first_unit/run.shares.share;
    const int last_block  = (uint32_t) (first_unit + args.chunks - 1)/run.shares.share;

    // A share is shorter than a tile, so a block has parts of two at most.
    const auto part = [&](const int block, const int i) {
        return args.parts + ((2*block + (block*run.shares.share < first_unit))*(N/8) + i)*GEMM_WARPS*WARP_SIZE + threadIdx.x;
    };

#pragma unroll
    for (int i = 0; i < N/8; ++i) {
        if (8*i < run.ncols) {
            *part(blockIdx.x, i) = make_float4(sums[4*i], sums[4*i + 1], sums[4*i + 2], sums[4*i + 3]);
        }
    }
    ggml_cuda_syncwarp();

    unsigned * counter = args.counters + run.tile*GEMM_WARPS + threadIdx.x/WARP_SIZE;
    if (!ggml_cuda_any(threadIdx.x % WARP_SIZE == 0 && ggml_cuda_arrives_last(counter, last_block - first_block + 1))) {
        return false;
    }
    ggml_cuda_syncwarp();

#pragma unroll
    for (int i = 0; i < N/2; ++i) {
        sums[i] = 0.0f;
    }
#pragma unroll 1
    for (int block = first_block; block <= last_block; block += at_once) {
        float4 terms[at_once][N/8];
#pragma unroll
        for (int i = 0; i < at_once*N/8; ++i) {
            const bool exists = block + i/(N/8) <= last_block && i % (N/8)*8 < run.ncols;
            terms[i/(N/8)][i % (N/8)] = exists ? __ldcg(part(block + i/(N/8), i % (N/8))) : make_float4(0.0f, 0.0f, 0.0f, 0.0f);
        }
#pragma unroll
        for (int i = 0; i < at_once*N/8; ++i) {
            const float4 term = terms[i/(N/8)][i % (N/8)];

            sums[i % (N/8)*4]     += term.x;
            sums[i % (N/8)*4 + 1] += term.y;
            sums[i % (N/8)*4 + 2] += term.z;
            sums[i % (N/8)*4 + 3] += term.w;
        }
    }
    return true;
}

// Sum 4*i + 2*h + e of a lane is of its row h, and of column 8*i + e from its first on.
template <int N, bool experts>
static __device__ __forceinline__ void gemm_load_biases(const gemm_args & args, const gemm_schedule<N, experts> & run, const int place, float (&biases)[N/2]) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
        const gemm_matrix & m = args.matrices[run.matrix + run.side(args, 8*h)];

        const int     row    = run.row(args, place + 8*h);
        const int     ncols  = m.bias && row < m.rows ? run.ncols - threadIdx.x % 4*2 : 0;
        const int64_t stride = m.stride_bias;
        const float * bias   = m.bias + (experts ? run.expert : run.first_col + threadIdx.x % 4*2)*stride + row;
#pragma unroll
        for (int k = 0; k < N/4; ++k) {
            biases[k/2*4 + 2*h + k % 2] = k/2*8 + k % 2 < ncols ? bias[experts ? 0 : (k/2*8 + k % 2)*stride] : 0.0f;
        }
    }
}

template <int N, bool experts>
static __device__ __forceinline__ void gemm_store(const gemm_args & args, const gemm_schedule<N, experts> & run, const int place, float (&sums)[N/2]) {
    const gemm_matrix & m = args.matrices[run.matrix];

    const int first_col = run.first_col + threadIdx.x % 4*2;
    const int ncols     = run.ncols - threadIdx.x % 4*2;
    const int rows[2]   = {run.row(args, place), run.row(args, place + 8)};

    const auto for_columns = [&](const auto & f) {
#pragma unroll
        for (int k = 0; k < N/4; ++k) {
            if (const int col = k/2*8 + k % 2; col < ncols) {
                f(col, k/2*4 + k % 2);
            }
        }
    };

    if (args.gated) {
        const auto gate = [&](const ggml_glu_op op) {
#pragma unroll
            for (int i = 0; i < N/2; i += i % 2 ? 3 : 1) {
                sums[i] = ggml_cuda_op_glu_single(op, sums[i + 2], sums[i], args.glu_limit);
            }
        };
        args.glu_op == GGML_GLU_OP_SWIGLU ? gate(GGML_GLU_OP_SWIGLU) : args.glu_op == GGML_GLU_OP_GEGLU ? gate(GGML_GLU_OP_GEGLU) : gate(args.glu_op);
    }

    if (args.next.data) {
        char * const to[2] = {args.next.bf16_at(first_col, run.output(args, place)), args.next.bf16_at(first_col + 1, run.output(args, place))};
        for_columns([&](const int col, const int i) {
            *(uint16_t *) (to[col % 2] + col/2*4*GGML_CUDA_BF16_RUN) = ggml_cuda_pack_bf16(rows[0] < m.rows ? sums[i] : 0.0f, 0.0f);
        });
        return;
    }

    // Loaded first, since the compiler must take each store to change them.
    int targets[N/2] = {};
    for_columns([&](const int col, const int i) { targets[i] = experts ? args.routing.targets[first_col + col] : first_col + col; });
    for_columns([&](int, const int i) {
        float * dst = m.dst + (int64_t) targets[i]*m.rows;
        if (rows[0] < m.rows) {
            dst[rows[0]] = sums[i];
        }
        if (rows[1] < m.rows && !args.gated) {
            dst[rows[1]] = sums[i + 2];
        }
    });
}

// With few columns the biases are loaded while the parts are merged. With many there are no registers for that.
template <int N, bool experts>
static __device__ __forceinline__ void gemm_finish(const gemm_args & args, const gemm_schedule<N, experts> & run, const int place, float (&sums)[N/2]) {
    constexpr bool early = N <= 64;

    const bool has_bias = args.matrices[run.matrix].bias || args.matrices[run.matrix + args.gated].bias;

    float biases[N/2];
    if (early && has_bias) {
        gemm_load_biases(args, run, place, biases);
    }
    if (run.end - run.begin < args.chunks && !gemm_merge(args, run, sums)) {
        return;
    }
    if (has_bias) {
        if (!early) {
            gemm_load_biases(args, run, place, biases);
        }
#pragma unroll
        for (int i = 0; i < N/2; ++i) {
            sums[i] += biases[i];
        }
    }
    gemm_store(args, run, place, sums);
}

#endif // SM90_AVAILABLE
