#pragma once

// What comes before the delta rule in a prompt: the convolution, its new state, and the norms of q and k.

#include "gdn-step-kernel.cuh"

static constexpr int GDN_PROMPT_TOKENS = 8; // of a warp
static constexpr int GDN_PROMPT_WARPS  = 4;

struct gdn_prompt_args {
    const float * old;       // the state of each sequence's convolution, out of the cache
    float *       mixed;     // for each column: q, k and v
    float *       normed[2]; // q and k
};

// A warp has one head of a run of tokens. blockIdx.x counts the runs, and y the heads of each sequence.
__launch_bounds__(GDN_PROMPT_WARPS*WARP_SIZE)
static __global__ void gdn_prompt_conv(const gdn_step_args args, const gdn_prompt_args prompt) {
    constexpr int kept = GDN_STEP_TAPS - 1;

    const int n_tokens = args.n_tokens.z;
    const int first    = (blockIdx.x*blockDim.y + threadIdx.y)*GDN_PROMPT_TOKENS;
    const int seq      = blockIdx.y/(args.channels/GDN_STEP_HEAD);
    const int head     = blockIdx.y % (args.channels/GDN_STEP_HEAD);
    const int channel  = head*GDN_STEP_HEAD + 4*threadIdx.x;
    const int part     = min(head/args.k_heads, 2); // q, k or v

    const int64_t first_column = (int64_t) seq*n_tokens;
    const float * old          = prompt.old + ((int64_t) seq*args.channels + channel)*kept;

    ggml_cuda_pdl_sync();

    // Tokens past the last repeat it and store nothing, so that the halves of a wider warp stay together.
    float4 x[kept + GDN_PROMPT_TOKENS];
#pragma unroll
    for (int i = 0; i < kept + GDN_PROMPT_TOKENS; ++i) {
        x[i] = i < kept && first == 0 ? make_float4(old[i], old[kept + i], old[2*kept + i], old[3*kept + i]) :
                                        vec4_load(args.qkv + (first_column + min(first + i - kept, n_tokens - 1))*args.stride_qkv + channel);
    }
    float4 taps[4]; // of each channel
#pragma unroll
    for (int c = 0; c < 4; ++c) {
        taps[c] = vec4_load(args.taps + (channel + c)*GDN_STEP_TAPS);
    }

#pragma unroll
    for (int i = 0; i < GDN_PROMPT_TOKENS; ++i) {
        const float4 * w = x + i;
        const float4   windows[4] = {{w[0].x, w[1].x, w[2].x, w[3].x}, {w[0].y, w[1].y, w[2].y, w[3].y},
                                     {w[0].z, w[1].z, w[2].z, w[3].z}, {w[0].w, w[1].w, w[2].w, w[3].w}};

        const auto   convolve = [&](const int c) { return ggml_cuda_op_silu_single(vec4_dot(windows[c], taps[c])); };
        const float4 y        = make_float4(convolve(0), convolve(1), convolve(2), convolve(3));
        const float  squares  = warp_reduce_sum<WARP_SIZE>(vec4_dot(y, y));

        const int64_t column   = first_column + first + i;
        const int     snapshot = n_tokens - 1 - first - i;
        if (snapshot < 0) {
            continue;
        }
        *(float4 *) (prompt.mixed + column*args.channels + channel) = y;

        if (part < 2) {
            const float scale  = (part ? args.scale[1] : args.scale[0])*rsqrtf(squares/GDN_STEP_HEAD + (part ? args.eps[1] : args.eps[0]));
            float *     normed = (part ? prompt.normed[1] : prompt.normed[0]) + (column - part)*args.k_heads*GDN_STEP_HEAD + channel;

            *(float4 *) normed = vec4_mul(y, scale);
        }
        if (snapshot < args.n_snapshots) {
            float * cell = args.conv.own(seq, snapshot) + channel*kept;
#pragma unroll
            for (int c = 0; c < 4; ++c) {
                cell[c*kept + 0] = windows[c].y;
                cell[c*kept + 1] = windows[c].z;
                cell[c*kept + 2] = windows[c].w;
            }
        }
    }
}
