#pragma once

// Writes a block's result, and merges those of several splits in a fixed order.

#include "prompt-softmax.cuh"

static constexpr int PROMPT_MERGE_THREADS = 256;

#ifdef SM90_AVAILABLE

template <int n, int parts, int m>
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

        float   factor = 1.0f;
        float * dst    = args.part_sums;
        if (args.n_splits == 1) {
            factor = args.normalizer(query.head, softmax.maximum[r], sum);
            dst    = args.dst;
        } else if (threadIdx.x % 4 == 0) {
            args.part_weights[row] = make_float2(softmax.maximum[r], sum);
        }
#pragma unroll
        for (int i = 2*r; i < parts*m; i += 4) {
            ((float2 *) (dst + row*d))[i/4*4 + threadIdx.x % 4] = make_float2(sums[i/m][i % m]*factor, sums[i/m][i % m + 1]*factor);
        }
    }
}

#endif // SM90_AVAILABLE

// A thread has four channels.
template <int d>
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
        const float4 part    = ((const float4 *) args.part_sums)[split*n_rows*(d/4) + index];

        const float raised = fmaxf(maximum, weights.x);
        const float a      = exp2f(maximum   - raised);
        const float b      = exp2f(weights.x - raised);

        maximum = raised;
        sum     = a*sum + b*weights.y;
        x       = make_float4(a*x.x + b*part.x, a*x.y + b*part.y, a*x.z + b*part.z, a*x.w + b*part.w);
    }
    const float factor = args.normalizer(row % args.n_head(), maximum, sum);

    ((float4 *) args.dst)[index] = make_float4(x.x*factor, x.y*factor, x.z*factor, x.w*factor);
}
