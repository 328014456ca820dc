#pragma once

// What the ops of transformed attention share.

#include "ggml-attn.h"
#include "ggml-cuda/argsort.cuh"
#include "ggml-cuda/attention/attn-operands.cuh"

struct attn_op {
    bool (*supported)(const ggml_tensor * dst);
    void (*compute)  (ggml_backend_cuda_context & ctx, ggml_tensor * dst);
    bool (*runs_on)  (int device) = nullptr; // or on all
};

static ggml_attn_params attn_params(const ggml_tensor * dst) {
    ggml_attn_params p;
    memcpy(&p, dst->op_params, sizeof(p));
    return p;
}

// For the versions that read rows of K and V in place.
static bool attn_in_place_supported(const ggml_tensor * dst) {
    const ggml_tensor * k = dst->src[GGML_ATTN_SRC_K];
    const ggml_tensor * v = dst->src[GGML_ATTN_SRC_V];

    return k->type == v->type && attn_has_vecs(k) && attn_has_vecs(v) && std::max(k->ne[0], v->ne[0]) <= ATTN_MAX_HEAD;
}

// Calls f with even batches of the groups, so that their scratch stays bounded.
template <typename F>
static void attn_in_batches(const attn_groups & all, const size_t nbytes_group, const F & f) {
    const int size = attn_ceil_div(all.count, attn_ceil_div(all.count, ggml_cuda_chunk_nrows(std::max<size_t>(nbytes_group, 1), all.count)));

    for (int done = 0; done < all.count; done += size) {
        f(attn_groups{all.first + done, std::min(size, all.count - done), all.n_queries, all.n_head_kv, all.group_size});
    }
}

// Lists of indices that are padded with -1: one for each slice of q, or for each group. With no data, they count up from 0.
struct attn_lists {
    const int32_t * data;
    int             size;
    bool            of_groups;

    __device__ __forceinline__ const int32_t * of(const attn_group & group) const {
        return data + (int64_t) (of_groups ? group.index : group.i3)*size;
    }

    __device__ __forceinline__ int get(const attn_group & group, const int i) const {
        return i >= size ? -1 : data ? of(group)[i] : i;
    }

    // One of several blocks that share the work.
    __device__ __forceinline__ void prefetch(const attn_group & group, const int index, const int count) const {
        if (const int64_t i = (index + (int64_t) threadIdx.x*count)*8; data && i < size) {
            ggml_cuda_prefetch_l2(of(group) + i);
        }
    }

    // Without the padding. For the whole block, each of whose threads probes one place in a round.
    __device__ __forceinline__ int length(const attn_group & group) const {
        int first = data ? 0 : size;
        for (int end = size; first < end; ) {
            const int step  = (end - first - 1)/blockDim.x + 1;
            const int place = first + (threadIdx.x + 1)*step - 1;

            first += step*__syncthreads_count(place < end && get(group, place) >= 0);
            end    = min(end, first + step - 1);
        }
        return first;
    }
};
