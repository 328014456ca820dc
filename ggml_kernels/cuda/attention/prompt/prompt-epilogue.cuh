#pragma once

// Writes a block's result, and merges those of several splits in a fixed order.

#include "prompt-softmax.cuh"

static constexpr int PROMPT_MERGE_THREADS = 256;

#ifdef SM90_AVAILABLE

static __device__ __forceinline__ void prompt_assign(float2 & pair, const float x, const float y) { pair = make_float2(x, y); }
static __device__ __forceinline__ void prompt_assign(half2 &  pair, const float x, const float y) { pair = __floats2half2_rn(x, y); }

// A part's values go two to a Pair, which is float2 or half2.
template <typename Pair, int n, int parts, int m>
static __device__ __forceinline__ void prompt_store(const prompt_args & args, const prompt_softmax<n> & softmax, const float (&sums)[parts][m]) {
    constexpr int d = 2*parts*m;

    const prompt_work work(args);

#pragma unroll
    for (int r = 0; r < 2; ++r) {
        const prompt_query query(args, work, r);

        const float  sum = warp_reduce_sum<4>(softmax.sum[r]);
        const size_t row = work.split*args.n_dst_rows() + ((size_t) work.slice*args.n_tokens + query.token)*args.n_head() + query.head;
        if (!query.exists) {
            continue;
        }

        const auto store = [&](auto * dst, const float factor) {
#pragma unroll
            for (int i = 2*r; i < parts*m; i += 4) {
                prompt_assign(dst[row*(d/2) + i/4*4 + threadIdx.x % 4], sums[i/m][i % m]*factor, sums[i/m][i % m + 1]*factor);
            }
        };
        if (args.n_splits == 1) {
            store((float2 *) args.dst, args.normalizer(query.head, softmax.maximum[r], sum));
            continue;
        }
        store((Pair *) args.part_means, sum == 0.0f ? 0.0f : 1.0f/sum);
        if (threadIdx.x % 4 == 0) {
            args.part_weights[row] = make_float2(softmax.maximum[r], sum);
        }
    }
}

#endif // SM90_AVAILABLE

static __device__ __forceinline__ float4 prompt_load_four(const float2 * pairs) { return *(const float4 *) pairs; }

static __device__ __forceinline__ float4 prompt_load_four(const half2 * pairs) {
    return make_float4(__low2float(pairs[0]), __high2float(pairs[0]), __low2float(pairs[1]), __high2float(pairs[1]));
}

// A thread has four channels.
template <int d, typename Pair>
__launch_bounds__(PROMPT_MERGE_THREADS)
static __global__ void prompt_merge(const prompt_args args) {
    const size_t index  = (size_t) blockIdx.x*PROMPT_MERGE_THREADS + threadIdx.x;
    const size_t row    = index/(d/4);
    const size_t n_rows = args.n_dst_rows();

    ggml_cuda_pdl_lc();
    ggml_cuda_pdl_sync();
    if (row >= n_rows) {
        return;
    }

    float  maximum = PROMPT_NO_LOGIT;
    float  sum     = 0.0f;
    float4 x       = {0.0f, 0.0f, 0.0f, 0.0f};
#pragma unroll 4
    for (int split = 0; split < args.n_splits; ++split) {
        const float2 weights = args.part_weights[split*n_rows + row];
        const float4 part    = prompt_load_four((const Pair *) args.part_means + 2*(split*n_rows*(d/4) + index));

        const float raised = fmaxf(maximum, weights.x);
        const float a      = exp2f(maximum   - raised);
        const float b      = exp2f(weights.x - raised)*weights.y;

        maximum = raised;
        sum     = a*sum + b;
        x       = make_float4(a*x.x + b*part.x, a*x.y + b*part.y, a*x.z + b*part.z, a*x.w + b*part.w);
    }
    const float factor = args.normalizer(row % args.n_head(), maximum, sum);

    ((float4 *) args.dst)[index] = make_float4(x.x*factor, x.y*factor, x.z*factor, x.w*factor);
}
