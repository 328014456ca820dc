#pragma once

// RoPE whose angles are right at any position.
// An angle of 1e5 has no digits left for its sine in F32, and the fast-math sine and power lose more. So a frequency is kept in turns a token,
// as the sum of two floats, and the whole turns are dropped before anything is rounded.

#include "ggml-cuda/device/pin.cuh"
#include "ggml-cuda/device/vec4.cuh"
#include "ggml-impl.h"

static constexpr int    QKV_PAIR_BITS = 8; // of the number of a pair
static constexpr double QKV_TURN      = 6.283185307179586;

// The number hi + lo, of about 45 bits. Most GPUs are slow at doubles.
struct qkv_wide {
    float hi, lo;

    static qkv_wide of(const double x) { return {(float) x, (float) (x - (float) x)}; }

    __device__ __forceinline__ qkv_wide times(const qkv_wide b) const {
        const float product = hi*b.hi;
        return {product, fmaf(hi, b.lo, fmaf(lo, b.hi, fmaf(hi, b.hi, -product)))};
    }

    __device__ __forceinline__ qkv_wide over(const float b) const {
        const float inverse  = 1.0f/b;
        const float quotient = hi*inverse;
        return {quotient, (fmaf(-quotient, b, hi) + lo)*inverse};
    }
};

struct qkv_rope {
    const int32_t * pos;
    const float *   factors; // that divide the frequencies, or nullptr

    int   n_pairs;
    bool  adjacent;    // a pair is two neighbors, else value i and value i + n_pairs
    int   sections[4]; // the pairs of each axis of the position
    bool  interleaved; // the first three axes take turns
    float magnitude;

    qkv_wide first;                 // the frequency of pair 0
    qkv_wide ratios[QKV_PAIR_BITS]; // from that of pair i to that of pair i + 2^bit

    // YaRN scales the frequencies of the slow pairs, and by ext_factor spares those before a ramp.
    float freq_scale;
    float ext_factor;
    float ramp_start;
    float ramp_length;

    __device__ __forceinline__ int axis_of(const int pair) const {
        const int * n = sections;
        const int   i = pair % (n[0] + n[1] + n[2] + n[3]);

        if (interleaved) {
            return i/3 < (i % 3 == 0 ? n[0] : i % 3 == 1 ? n[1] : n[2]) ? i % 3 : 3;
        }
        return (i >= n[0]) + (i >= n[0] + n[1]) + (i >= n[0] + n[1] + n[2]);
    }

    __device__ __forceinline__ float scale_of(const int pair) const {
        if (ext_factor == 0.0f) {
            return freq_scale;
        }
        const float spared = ext_factor*(1.0f - fminf(fmaxf(__fdiv_rn(pair - ramp_start, ramp_length), 0.0f), 1.0f));
        return fmaf(freq_scale, 1.0f - spared, spared);
    }
};

// Whether the kernel has this kind of ROPE. It takes four values at a time, which must be rotated alike.
static bool qkv_rope_is_covered(const ggml_tensor * node) {
    const int n_dims = ggml_get_op_params_i32(node, 1);
    const int mode   = ggml_get_op_params_i32(node, 2);

    const bool has_axes = (mode == GGML_ROPE_TYPE_MROPE || mode == GGML_ROPE_TYPE_IMROPE) &&
        ggml_get_op_params_i32(node, 11) + ggml_get_op_params_i32(node, 12) + ggml_get_op_params_i32(node, 13) > 0;

    return (mode == GGML_ROPE_TYPE_NORMAL || mode == GGML_ROPE_TYPE_NEOX || has_axes) && ggml_get_op_params_i32(node, 15) == 0 &&
           n_dims > 0 && n_dims <= node->ne[0] && n_dims % (mode == GGML_ROPE_TYPE_NORMAL ? 4 : 8) == 0 && node->ne[3] == 1;
}

static qkv_rope qkv_rope_of(const ggml_tensor * node) {
    const int   n_dims = ggml_get_op_params_i32(node, 1);
    const int   mode   = ggml_get_op_params_i32(node, 2);
    const float base   = ggml_get_op_params_f32(node, 5);

    qkv_rope rope = {};
    rope.pos         = (const int32_t *) node->src[1]->data;
    rope.factors     = node->src[2] ? (const float *) node->src[2]->data : nullptr;
    rope.n_pairs     = n_dims/2;
    rope.adjacent    = mode == GGML_ROPE_TYPE_NORMAL;
    rope.interleaved = mode == GGML_ROPE_TYPE_IMROPE;
    for (int axis = 0; axis < 4; ++axis) {
        rope.sections[axis] = mode & GGML_ROPE_TYPE_MROPE ? ggml_get_op_params_i32(node, 11 + axis) : axis == 0;
    }

    rope.first = qkv_wide::of(1.0/QKV_TURN);
    for (int bit = 0; bit < QKV_PAIR_BITS; ++bit) {
        rope.ratios[bit] = qkv_wide::of(pow((double) base, -(double) (1 << bit)/rope.n_pairs));
    }

    float ramp[2];
    ggml_rope_yarn_corr_dims(n_dims, ggml_get_op_params_i32(node, 4), base, ggml_get_op_params_f32(node, 9), ggml_get_op_params_f32(node, 10),
        ggml_rope_get_truncate(node), ramp);

    rope.freq_scale  = ggml_get_op_params_f32(node, 6);
    rope.ext_factor  = ggml_get_op_params_f32(node, 7);
    rope.ramp_start  = ramp[0];
    rope.ramp_length = fmaxf(ramp[1] - ramp[0], 0.001f);
    rope.magnitude   = ggml_get_op_params_f32(node, 8) * (rope.ext_factor == 0.0f ? 1.0f : 1.0f - 0.1f*logf(rope.freq_scale));
    return rope;
}

// The rotation of values i to i + 3 of a head. It is set up before the dependent-launch wait, which leaves little for after it.
struct qkv_rotation {
    bool     active;
    int      partner;      // where the four values are that hold the other halves of the pairs
    int      pos_at[4];
    qkv_wide frequency[4]; // negative for the first value of a pair

    __device__ __forceinline__ void set_up(const qkv_rope & rope, const bool has_rope, const int i, const int token, const int n_tokens) {
        active = has_rope && i < 2*rope.n_pairs;

        const bool second = i >= rope.n_pairs;
        const int  first  = !active ? 0 : rope.adjacent ? i/2 : second ? i - rope.n_pairs : i;

        partner = !active || rope.adjacent ? i : second ? first : i + rope.n_pairs;

        qkv_wide plain = rope.first;
#pragma unroll
        for (int bit = 0; bit < QKV_PAIR_BITS; ++bit) {
            if (first >> bit & 1) {
                plain = plain.times(rope.ratios[bit]);
            }
        }

#pragma unroll
        for (int j = 0; j < 4; ++j) {
            const int pair = first + (rope.adjacent ? j/2 : j);
            if (j > 0 && (j == 2 || !rope.adjacent)) {
                plain = plain.times(rope.ratios[0]);
            }
            const float sign = (rope.adjacent ? j % 2 == 1 : second) ? 1.0f : -1.0f;

            frequency[j] = plain.times({sign*rope.scale_of(pair), 0.0f}).over(rope.factors ? rope.factors[pair] : 1.0f);
            pos_at[j]    = rope.axis_of(pair)*n_tokens + token;
            pin(frequency[j].hi);
            pin(frequency[j].lo);
            ggml_cuda_pin(pos_at[j]);
        }
    }

    __device__ __forceinline__ float4 load_positions(const int32_t * pos) const {
        return make_float4(pos[pos_at[0]], pos[pos_at[1]], pos[pos_at[2]], pos[pos_at[3]]);
    }

    __device__ __forceinline__ float4 apply(const qkv_rope & rope, const float4 pos, const float4 own, float4 other) const {
        if (!active) {
            return own;
        }
        const auto turn = [&](const qkv_wide f, const float p, const float a, const float b) {
            const float angle = (float) QKV_TURN * fmaf(p, f.lo, fmaf(p, f.hi, -rintf(p*f.hi)));
            return rope.magnitude*(a*cosf(angle) + b*sinf(angle));
        };
        other = rope.adjacent ? make_float4(other.y, other.x, other.w, other.z) : other;
        return make_float4(turn(frequency[0], pos.x, own.x, other.x), turn(frequency[1], pos.y, own.y, other.y),
                           turn(frequency[2], pos.z, own.z, other.z), turn(frequency[3], pos.w, own.w, other.w));
    }

private:
    static __device__ __forceinline__ void pin(float & x) {
        int bits = __float_as_int(x);
        ggml_cuda_pin(bits);
        x = __int_as_float(bits);
    }
};
