#pragma once

// From the sums of the warps to results: the scale of the norm, the bias or residual, and the gate. A thread has one slot of a batch.

#include "ggml-cuda/device/vec4.cuh"
#include "ggml-cuda/unary.cuh"
#include "matvec-input.cuh"

// In shared memory each warp's sum of squares comes before the sums of products, which are [column][slot][k_padded].
static constexpr int MATVEC_SQUARES = GGML_PAD(matvec_max_warps(true), 4);

#ifdef AMPERE_MMA_AVAILABLE

template <bool one_column>
struct matvec_epilogue {
    static constexpr int max_cols = one_column ? 1 : MATVEC_MAX_COLS;

    float *       dst;  // or nullptr
    const float * bias; // or nullptr
    float         biases[max_cols];

    static __device__ __forceinline__ int ncols(const matvec_args & args) { return one_column ? 1 : args.ncols; }

    static __device__ __forceinline__ float * terms(const matvec_args & args, float * sums, const int col) {
        return sums + (col*args.slots + matvec_thread())*args.k_padded;
    }

    static __device__ __forceinline__ bool is_gate(const matvec_args & args) { return threadIdx.x & args.gated; }

    // Also clears the thread's sums.
    __device__ __forceinline__ void start(const matvec_args & args, const matvec_matrix & own, const matvec_role & role, const int batch, float * sums) {
        dst  = nullptr;
        bias = nullptr;
        if (matvec_thread() >= args.slots) {
            return;
        }
#pragma unroll 1
        for (int col = 0; col < ncols(args); ++col) {
#pragma unroll 1
            for (int k = 0; k < args.k_padded; k += 4) {
                *(float4 *) (terms(args, sums, col) + k) = vec4_of(0.0f);
            }
        }
        if (const int row = batch + (matvec_thread() >> args.gated); row < role.row_end) {
            const float * all = is_gate(args) ? args.matrices[1].bias : own.bias;

            dst  = is_gate(args) ? nullptr : own.dst + row;
            bias = all ? all + row : nullptr;
        }
    }

    __device__ __forceinline__ void load_biases(const matvec_args & args, const matvec_matrix & own) {
        const int64_t stride = is_gate(args) ? args.matrices[1].stride_bias : own.stride_bias;
#pragma unroll
        for (int col = 0; col < max_cols; ++col) {
            biases[col] = bias && col < ncols(args) ? bias[col*stride] : 0.0f;
        }
    }

    __device__ __forceinline__ void store(const matvec_args & args, const matvec_matrix & own, float * sums) const {
        if (matvec_warp()*WARP_SIZE >= args.slots) {
            return;
        }
        float results[max_cols] = {};
#pragma unroll(one_column ? MATVEC_SQUARES/4 : 1)
        for (int k = 0; k < matvec_max_warps(one_column); k += 4) {
#pragma unroll
            for (int col = 0; col < max_cols; ++col) {
                if (k < args.k_padded && col < ncols(args) && matvec_thread() < args.slots) {
                    const float4 four = vec4_load(terms(args, sums, col) + k);
                    results[col] += (four.x + four.y) + (four.z + four.w);
                }
            }
        }

        if (one_column && args.floats.norm) {
            results[0] *= matvec_norm_scale(args, sums - MATVEC_SQUARES, blockDim.y*blockDim.z);
        }

#pragma unroll
        for (int col = 0; col < max_cols && col < ncols(args); ++col) {
            float result = results[col] + biases[col];
            if (args.gated) {
                result = ggml_cuda_op_glu_single(args.glu_op, ggml_cuda_shfl_xor(result, 1), result, args.glu_limit);
            }
            if (dst) {
                dst[(int64_t) col*own.rows] = result;
            }
        }
    }
};

#endif // AMPERE_MMA_AVAILABLE
