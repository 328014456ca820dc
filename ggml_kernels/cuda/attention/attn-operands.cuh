#pragma once

// The operands of attention, as the split-K kernels read them.

#include "ggml-cuda/device/launch.cuh"

#include <algorithm>
#include <climits>
#include <cstring>
#include <type_traits>
#include <utility>

static constexpr int ATTN_THREADS   = 128;
static constexpr int ATTN_SM_BLOCKS = 3;                  // that an SM has registers for
static constexpr int ATTN_VEC       = 8;                  // the values of a row that one thread holds
static constexpr int ATTN_MAX_HEAD  = WARP_SIZE*ATTN_VEC; // so that a row lies in one warp

static int attn_ceil_div(const int64_t a, const int64_t b) {
    return (a + b - 1)/b;
}

// The shared memory that each of n blocks on an SM can have, where one alone can have nbytes_sm. The driver takes 1 KiB for each.
static size_t attn_shared_per_block(const size_t nbytes_sm, const int n) {
    return (nbytes_sm + 1024)/n - 1024;
}

static const ggml_cuda_device_info::cuda_device_info & attn_device(const ggml_backend_cuda_context & ctx) {
    return ggml_cuda_info().devices[ctx.device];
}

// As many blocks as the device holds at once, of a kernel whose launch bounds allow sm_blocks.
static int attn_wave(const ggml_backend_cuda_context & ctx, const size_t nbytes_shared = 0, int sm_blocks = ATTN_SM_BLOCKS) {
    while (sm_blocks > 1 && attn_shared_per_block(attn_device(ctx).smpbo, sm_blocks) < nbytes_shared) {
        --sm_blocks;
    }
    return sm_blocks*attn_device(ctx).nsm;
}

// The rows of a tensor, or a range of values in each. An absent tensor has rows of no values.
struct attn_rows {
    const char * data;
    ggml_type    type;
    int          n;
    size_t       nb1, nb2, nb3;

    static attn_rows of(const ggml_tensor * t, const int64_t first, const int64_t n) {
        return {(const char *) t->data + ggml_row_size(t->type, first), t->type, (int) n, t->nb[1], t->nb[2], t->ne[3] == 1 ? 0 : t->nb[3]};
    }

    static attn_rows of(const ggml_tensor * t) {
        return t ? of(t, 0, t->ne[0]) : attn_rows{};
    }

    static attn_rows contiguous(const void * data, const ggml_type type, const int ne0, const int ne1, const int ne2, const int ne3) {
        const size_t nb1 = ggml_row_size(type, ne0);
        return {(const char *) data, type, ne0, nb1, nb1*ne1, ne3 == 1 ? 0 : nb1*ne1*ne2};
    }

    __device__ __forceinline__ const char * row(const int i1, const int i2, const int i3) const {
        return data + i1*nb1 + i2*nb2 + i3*nb3;
    }

    // For F32 and F16 alone.
    __device__ __forceinline__ float value(const char * row, const int c) const {
        return type == GGML_TYPE_F32 ? ((const float *) row)[c] : __half2float(((const half *) row)[c]);
    }
};

// ATTN_VECTOR values as they are stored, so that several loads can be in flight before the first conversion. {} is zeros.
template <ggml_type type>
struct attn_vec;

template <>
struct attn_vec<GGML_TYPE_F32> {
    float4 low, high;

    __device__ __forceinline__ void load(const char * row, const int i) {
        low  = ((const float4 *) row)[2*i];
        high = ((const float4 *) row)[2*i + 1];
    }

    __device__ __forceinline__ void unpack(float (&x)[ATTN_VEC]) const {
        x[0] = low.x;  x[1] = low.y;  x[2] = low.z;  x[3] = low.w;
        x[4] = high.x; x[5] = high.y; x[6] = high.z; x[7] = high.w;
    }
};

template <>
struct attn_vec<GGML_TYPE_F16> {
    uint4 bits;

    __device__ __forceinline__ void load(const char * row, const int i) {
        bits = ((const uint4 *) row)[i];
    }

    __device__ __forceinline__ void unpack(float (&x)[ATTN_VEC]) const {
        const uint32_t pairs[] = {bits.x, bits.y, bits.z, bits.w};
#pragma unroll
        for (int c = 0; c < ATTN_VEC; ++c) {
            x[c] = __half2float(__ushort_as_half(pairs[c/2] >> 16*(c % 2)));
        }
    }
};

// A block of q8_0 is aligned to two bytes only.
template <>
struct attn_vec<GGML_TYPE_Q8_0> {
    uint16_t scale;
    uint16_t pairs[ATTN_VEC/2];

    __device__ __forceinline__ void load(const char * row, const int i) {
        constexpr int vecs = QK8_0/ATTN_VEC;

        const block_q8_0 * block = (const block_q8_0 *) row + i/vecs;

        scale = *(const uint16_t *) &block->d;
#pragma unroll
        for (int j = 0; j < ATTN_VEC/2; ++j) {
            pairs[j] = ((const uint16_t *) block->qs)[i % vecs*(ATTN_VEC/2) + j];
        }
    }

    __device__ __forceinline__ void unpack(float (&x)[ATTN_VEC]) const {
        const float d = __half2float(__ushort_as_half(scale));
#pragma unroll
        for (int c = 0; c < ATTN_VEC; ++c) {
            x[c] = d*(int8_t) (pairs[c/2] >> 8*(c % 2));
        }
    }
};

// Whether attn_vector can read the rows.
static bool attn_has_vecs(const ggml_tensor * t) {
    const bool is_aligned = (t->view_offs | t->nb[1] | t->nb[2] | t->nb[3]) % sizeof(uint4) == 0;
    return t->type == GGML_TYPE_Q8_0 || ((t->type == GGML_TYPE_F16 || t->type == GGML_TYPE_F32) && t->ne[0] % ATTN_VEC == 0 && is_aligned);
}

// Calls f with the type as a constant.
template <typename F>
static void attn_with_type(const ggml_type type, const F & f) {
    switch (type) {
        case GGML_TYPE_F32:  return f(std::integral_constant<ggml_type, GGML_TYPE_F32>());
        case GGML_TYPE_F16:  return f(std::integral_constant<ggml_type, GGML_TYPE_F16>());
        case GGML_TYPE_Q8_0: return f(std::integral_constant<ggml_type, GGML_TYPE_Q8_0>());
        default:             GGML_ABORT("split-K attention has no kernel for %s", ggml_type_name(type));
    }
}

// A group, as in grouped-query attention, is one query and the query heads of one KV head. They see the same rows, and each row is read once for them.
struct attn_group {
    int index; // in its batch
    int i1;
    int i2;    // the KV head
    int i3;
};

// A batch of groups. They are numbered in the order of their rows in the result.
struct attn_groups {
    int first;
    int count;
    int n_queries;
    int n_head_kv;
    int group_size;

    static attn_groups of(const ggml_tensor * q, const ggml_tensor * k) {
        return {0, (int) (q->ne[1]*k->ne[2]*q->ne[3]), (int) q->ne[1], (int) k->ne[2], (int) (q->ne[2]/k->ne[2])};
    }

    __device__ __forceinline__ attn_group operator[](const int index) const {
        const int query = (first + index)/n_head_kv;
        return {index, query % n_queries, (first + index) % n_head_kv, query/n_queries};
    }
};
