#pragma once

// With one column each block quantizes the input for itself, which is quicker than a launch that does it once.
// The scale of an RMS norm is one number, so it is left to the epilogue.

#include "ggml-cuda/device/vec4.cuh"
#include "matvec-schedule.cuh"

#ifdef AMPERE_MMA_AVAILABLE

// A thread's 8 consecutive values.
struct matvec_values {
    static constexpr int size = 8;

    float4 low, high;

    static __device__ __forceinline__ matvec_values load(const float * x, const int i, const bool exists, const float otherwise) {
        return exists ? matvec_values{vec4_load(x + i), vec4_load(x + i + 4)} : matvec_values{vec4_of(otherwise), vec4_of(otherwise)};
    }

    // For a norm: adds the squares to a sum, and multiplies by the weights from i on.
    __device__ __forceinline__ void weigh(const matvec_args & args, const int i, float & squares) {
        const matvec_values w = load(args.floats.weight, i, i < args.ne0 && args.floats.weight, 1.0f);

        squares += vec4_dot(low, low) + vec4_dot(high, high);
        *this    = {vec4_mul(low, w.low), vec4_mul(high, w.high)};
    }

    // To a column in the planar layout, with the three lanes that have the rest of the block.
    __device__ __forceinline__ void quantize(char * column, const int padded, const int i) const {
        const float step  = warp_reduce_max<QK8_1/size>(fmaxf(ggml_cuda_q8_amax(low), ggml_cuda_q8_amax(high))) / 127.0f;
        const uint2 codes = {ggml_cuda_q8_codes(low, step), ggml_cuda_q8_codes(high, step)};
        *(uint2 *) (column + i) = codes;

        const int own = ggml_cuda_q8_sum(codes.x) + ggml_cuda_q8_sum(codes.y);
        const int sum = own + ggml_cuda_shfl_xor(own, 1);

        ggml_cuda_q8_scale & scale = ((ggml_cuda_q8_scale *) (column + padded))[(uint32_t) i/QK8_1];
        if (threadIdx.x % 2) {
            scale.sums[threadIdx.x/2 % 2] = sum;
        } else if (threadIdx.x % 4 == 0) {
            scale.step = step;
        }
    }
};

static __device__ __forceinline__ void matvec_prefetch_norm(const matvec_args & args) {
    if (const int i = 32*matvec_thread(); args.floats.weight && i < args.ne0) {
        ggml_cuda_prefetch_l2(args.floats.weight + i);
    }
}

static __device__ __forceinline__ void matvec_leave_squares(float sum, float * squares) {
    sum = warp_reduce_sum<WARP_SIZE>(sum);
    if (threadIdx.x == 0) {
        squares[matvec_warp()] = sum;
    }
}

// By a whole warp, from what so many warps have left.
static __device__ __forceinline__ float matvec_norm_scale(const matvec_args & args, const float * squares, const uint32_t warps) {
    return rsqrtf(warp_reduce_sum<WARP_SIZE>(threadIdx.x < warps ? squares[threadIdx.x] : 0.0f)/args.ne0 + args.floats.eps);
}

// By the whole block. With a norm, each warp also leaves its sum of squares.
static __device__ __forceinline__ void matvec_quantize_floats(const matvec_args & args, char * column, float * squares) {
    constexpr int at_once = 4; // loads in flight

    const float * floats = args.floats.x;

    const int stride = matvec_values::size*matvec_threads();
    const int own    = matvec_values::size*matvec_thread();

    if (args.floats.norm) {
        float sum = 0.0f;
#pragma unroll 1
        for (int i = own; i < args.y.padded; i += stride) {
            matvec_values x = matvec_values::load(floats, i, i < args.ne0, 0.0f);

            x.weigh(args, i, sum);
            x.quantize(column, args.y.padded, i);
        }
        return matvec_leave_squares(sum, squares);
    }

#pragma unroll 1
    for (int i = own; i < args.y.padded; i += at_once*stride) {
        matvec_values x[at_once];
#pragma unroll
        for (int k = 0; k < at_once; ++k) {
            x[k] = matvec_values::load(floats, i + k*stride, i + k*stride < args.ne0, 0.0f);
        }
#pragma unroll
        for (int k = 0; k < at_once; ++k) {
            if (i + k*stride < args.y.padded) {
                x[k].quantize(column, args.y.padded, i + k*stride);
            }
        }
    }
}

#endif // AMPERE_MMA_AVAILABLE
