#pragma once

// From a warp's sums to results: the other parts of its tile, the bias or residual, and the gate.

#include "gemm-schedule.cuh"
#include "ggml-cuda/device/counters.cuh"
#include "ggml-cuda/device/mailbox.cuh"
#include "ggml-cuda/unary.cuh"

#ifdef SM90_AVAILABLE

// The mailbox for the lane's sums of columns 8*i on, from this block.
template <int N>
static __device__ __forceinline__ ggml_cuda_mailbox & gemm_mailbox(const gemm_args & args, const int block, const int i) {
    static_assert(GEMM_TILE_ROWS*N*sizeof(float) <= GGML_CUDA_MAILBOX_BYTES_PER_SM, "a block sends one part at most");
    return ((ggml_cuda_mailbox *) args.mailboxes + (block*(N/8)*GEMM_WARPS*WARP_SIZE + threadIdx.x))[i*GEMM_WARPS*WARP_SIZE];
}

// Adds the parts of the blocks before this one.
template <int N, bool experts>
static __device__ __forceinline__ void gemm_receive(const gemm_args & args, const gemm_schedule<N, experts> & run, float (&sums)[N/2]) {
    constexpr int boxes   = N/8;
    constexpr int at_once = N <= 32 ? 3 : 1; // parts whose loads are in flight

#pragma unroll 1
    for (int block = blockIdx.x - 1, left = run.begin; left > 0; block -= at_once, left -= at_once*run.shares.share) {
        const auto exists = [&](const int k) { return k/boxes*run.shares.share < left && k % boxes*8 < run.ncols; };

        float4 terms[at_once*boxes];
        for (bool complete = false; !complete; ) {
#pragma unroll
            for (int k = 0; k < at_once*boxes; ++k) {
                terms[k] = exists(k) ? gemm_mailbox<N>(args, block - k/boxes, k % boxes).peek() : make_float4(-0.0f, -0.0f, -0.0f, -0.0f);
            }
            complete = true;
#pragma unroll
            for (int k = 0; k < at_once*boxes; ++k) {
                complete &= ggml_cuda_mailbox::has_come(terms[k]);
            }
        }
#pragma unroll
        for (int k = 0; k < at_once*boxes; ++k) {
            if (exists(k)) {
                gemm_mailbox<N>(args, block - k/boxes, k % boxes).clear();
            }
            sums[k % boxes*4]     += terms[k].x;
            sums[k % boxes*4 + 1] += terms[k].y;
            sums[k % boxes*4 + 2] += terms[k].z;
            sums[k % boxes*4 + 3] += terms[k].w;
        }
    }
    ggml_cuda_syncwarp();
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

    // Each row also clears its share of the padding.
    if (args.next.data) {
#pragma unroll 1
        for (int row = rows[0] < m.rows ? rows[0] : INT_MAX; row < args.next.padded; row += m.rows) {
            const int    position = ggml_cuda_bf16_position(row);
            char * const to[2]    = {args.next.bf16_at(first_col, position), args.next.bf16_at(first_col + 1, position)};
            for_columns([&](const int col, const int i) {
                *(uint16_t *) (to[col % 2] + col/2*4*GGML_CUDA_BF16_RUN) = ggml_cuda_pack_bf16(row < m.rows ? sums[i] : 0.0f, 0.0f);
            });
        }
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

// With few columns the biases are loaded while the other parts come. With many there are no registers for that.
template <int N, bool experts>
static __device__ __forceinline__ void gemm_finish(const gemm_args & args, const gemm_schedule<N, experts> & run, const int place, float (&sums)[N/2]) {
    constexpr bool early = N <= 64;

    if (run.end < (int) args.chunks.z) {
#pragma unroll
        for (int i = 0; i < N/8; ++i) {
            if (8*i < run.ncols) {
                gemm_mailbox<N>(args, blockIdx.x, i).send(make_float4(sums[4*i], sums[4*i + 1], sums[4*i + 2], sums[4*i + 3]));
            }
        }
        return;
    }

    const bool has_bias = args.matrices[run.matrix].bias || args.matrices[run.matrix + args.gated].bias;

    float biases[N/2];
    if (early && has_bias) {
        gemm_load_biases(args, run, place, biases);
    }
    gemm_receive(args, run, sums);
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
