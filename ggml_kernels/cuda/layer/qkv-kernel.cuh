#pragma once

// From the projections of an attention layer to its operands, in one launch. For each of Q, K and V every stage is optional:
//     head = fwht(scale * rope(rms_norm(x + bias) * weight))
// and the head goes to a tensor of floats or to its token's row of a cache.
//
// Attention waits for this kernel, so it is laid out for latency: a warp a head, no barrier, and one trip to L2 after the wait.

#include "qkv-rope.cuh"

#include <cfloat>

static constexpr int QKV_PARTS     = 3;
static constexpr int QKV_CHUNK     = 4*WARP_SIZE; // the values that a warp takes with one load
static constexpr int QKV_MAX_HEAD  = 2 << QKV_PAIR_BITS;
static constexpr int QKV_MAX_WARPS = 4;

// One of Q, K and V.
struct qkv_part {
    int heads; // 0 if the launch leaves it out

    const float * x;
    int64_t       stride_head;
    int64_t       stride_token;

    const float * bias;   // or nullptr
    bool          has_norm;
    float         eps;
    const float * weight; // or nullptr
    bool          has_rope;
    float         scale;  // that of the transform included
    int           fwht;   // the width of the transform, or 0

    char *          dst;
    ggml_type       type; // F32, F16 or Q8_0
    const int64_t * rows; // the row of each token, or nullptr for its own number
    int64_t         nb_head;
    int64_t         nb_row;
};

struct qkv_args {
    qkv_part parts[QKV_PARTS];
    qkv_rope rope;
    int      head_size;
    int      n_tokens;
    bool     constant_vectors; // biases, weights and frequency factors
};

template <int chunks>
static __device__ __forceinline__ void qkv_fwht(float4 (&v)[chunks], const int n) {
#pragma unroll
    for (int c = 0; c < chunks; ++c) {
        v[c] = vec4_warp_fwht(v[c], n);
    }
#pragma unroll
    for (int h = 1; h < chunks; h *= 2) {
#pragma unroll
        for (int c = 0; c < chunks; ++c) {
            if (!(c & h) && h*QKV_CHUNK < n) {
                const float4 low = v[c];
                v[c]     = vec4_add(low, v[c | h]);
                v[c | h] = vec4_fma(v[c | h], vec4_of(-1.0f), low);
            }
        }
    }
}

// Writes values i to i + 3 of a head, if they are wanted. All the lanes of a warp must call this.
static __device__ __forceinline__ void qkv_write(char * head, const ggml_type type, const int i, const float4 v, const bool wanted) {
    if (type == GGML_TYPE_Q8_0) {
        const float d       = warp_reduce_max<QK8_0/4>(vec4_max_abs(v)) / 127.0f;
        const float inverse = d >= FLT_MIN ? 1.0f/d : 0.0f;

        // A block is aligned to two bytes only.
        const auto codes = [&](const float a, const float b) { return (uint16_t) (((int) roundf(a*inverse) & 0xff) | ((int) roundf(b*inverse) & 0xff) << 8); };

        block_q8_0 * block = (block_q8_0 *) head + i/QK8_0;
        if (wanted) {
            uint16_t * qs = (uint16_t *) (block->qs + i % QK8_0);
            qs[0] = codes(v.x, v.y);
            qs[1] = codes(v.z, v.w);
        }
        if (wanted && i % QK8_0 == 0) {
            *(half *) &block->d = __float2half(d);
        }
    } else if (wanted && type == GGML_TYPE_F16) {
        struct alignas(8) four { half2 low, high; };
        *(four *) ((half *) head + i) = {__floats2half2_rn(v.x, v.y), __floats2half2_rn(v.z, v.w)};
    } else if (wanted) {
        *(float4 *) ((float *) head + i) = v;
    }
}

// blockIdx.x counts the heads of all parts, and y the tokens. A warp takes so many in turn, which share the cost of its frequencies.
template <int chunks, int turns>
__launch_bounds__(QKV_MAX_WARPS*WARP_SIZE)
static __global__ void qkv_store(const qkv_args args) {
    ggml_cuda_pdl_lc();
    if (!args.constant_vectors) {
        ggml_cuda_pdl_sync();
    }

    const int k_first = args.parts[0].heads;
    const int v_first = args.parts[1].heads + k_first;
    const int block   = blockIdx.x;
    const int head    = block - (block >= v_first ? v_first : block >= k_first ? k_first : 0);

    const qkv_part part = block >= v_first ? args.parts[2] : block >= k_first ? args.parts[1] : args.parts[0];

    const int first_token = (blockIdx.y*blockDim.y + threadIdx.y)*turns;
    const int set_token   = min(first_token, args.n_tokens - 1); // that the rotations are set up for

    const auto index   = [&](const int c) { return c*QKV_CHUNK + 4*(int) threadIdx.x; };
    const auto in_head = [&](const int c) { return index(c) < args.head_size; };

    // Side 0 is this thread's values, and side 1 the other halves of their pairs.
    qkv_rotation rotation[chunks];
    int          at[chunks][2];
    float4       bias[chunks][2];
    float4       weight[chunks][2];
#pragma unroll
    for (int c = 0; c < chunks; ++c) {
        at[c][0] = in_head(c) ? index(c) : 0;
        rotation[c].set_up(args.rope, part.has_rope, at[c][0], set_token, args.n_tokens);
        at[c][1] = rotation[c].partner;
#pragma unroll
        for (int side = 0; side < 2; ++side) {
            bias[c][side]   = part.bias   ? vec4_load(part.bias + head*args.head_size + at[c][side]) : vec4_of(0.0f);
            weight[c][side] = part.weight ? vec4_load(part.weight + at[c][side])                     : vec4_of(1.0f);
        }
    }
    const float * first_src = part.x + set_token*part.stride_token + head*part.stride_head;

    ggml_cuda_pdl_sync();

#pragma unroll 1
    for (int turn = 0; turn < turns; ++turn) {
        // Threads beyond the last token or the end of the head stay for the shuffles, with values that are there.
        const int     token = min(first_token + turn, args.n_tokens - 1);
        const float * src   = first_src + (token - set_token)*part.stride_token;

        float4 x[chunks][2];
        float4 pos[chunks];
#pragma unroll
        for (int c = 0; c < chunks; ++c) {
            x[c][0] = vec4_load(src + at[c][0]);
            x[c][1] = vec4_load(src + at[c][1]);
            pos[c]  = rotation[c].load_positions(args.rope.pos + (token - set_token));
        }
        const int64_t row = part.rows ? part.rows[token] : token;

        // The scale of the norm comes last, since the rotation is linear.
        float4 v[chunks];
        float  sum = 0.0f;
#pragma unroll
        for (int c = 0; c < chunks; ++c) {
            const float4 own   = vec4_add(x[c][0], bias[c][0]);
            const float4 other = vec4_add(x[c][1], bias[c][1]);

            sum += in_head(c) ? vec4_dot(own, own) : 0.0f;
            v[c] = rotation[c].apply(args.rope, pos[c], vec4_mul(own, weight[c][0]), vec4_mul(other, weight[c][1]));
        }

        float scale = part.scale;
        if (part.has_norm) {
            scale *= rsqrtf(warp_reduce_sum<WARP_SIZE>(sum)/args.head_size + part.eps);
        }
#pragma unroll
        for (int c = 0; c < chunks; ++c) {
            v[c] = vec4_mul(v[c], scale);
        }
        if (part.fwht) {
            qkv_fwht(v, part.fwht);
        }

        char * dst = part.dst + row*part.nb_row + head*part.nb_head;
#pragma unroll
        for (int c = 0; c < chunks; ++c) {
            qkv_write(dst, part.type, index(c), v[c], in_head(c) && first_token + turn == token);
        }
    }
}
