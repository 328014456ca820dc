#pragma once

// What the two kernels of exact attention share: their operands, and the way from a column of the mask to a row of the cache.

#include "attn-mma.cuh"
#include "fattn-split-tuning.cuh"

// A column of the mask and its entry in the list of rows, as they are stored, so that other loads can start before these arrive.
struct fattn_column {
    static constexpr uint16_t masked = 0xfc00; // -inf

    int      listed = -1;
    uint16_t bits   = masked;

    // A masked column has no row, so whatever the cache holds there stays out of the result.
    __device__ __forceinline__ int row() const {
        return bits == masked ? -1 : listed;
    }

    __device__ __forceinline__ float bias() const {
        return listed < 0 ? -INFINITY : __half2float(__ushort_as_half(bits));
    }

    __device__ __forceinline__ operator attn_entry() const {
        return {row(), bias()};
    }
};

struct fattn_args {
    attn_attend_args attend;
    attn_rows        kv_rows;   // for each sequence, the row of each column; without it they are the same
    const float *    sinks;     // for each head, a logit that has no value
    float *          dst;
    int              n_columns; // of the mask
    int              n_rows;    // of the cache
    float            softcap;   // 0 for none; attend.scale has been divided by it

#ifdef AMPERE_MMA_AVAILABLE
    __device__ __forceinline__ fattn_column column(const attn_group & group, const int i) const {
        return load_column(group, i, [](const auto * p) { return __ldcg(p); });
    }

    // Its row before the dependent-launch wait, when the mask and the list may still be written.
    // It lies in the cache or is negative, and is nearly always right, but no result may depend on it.
    __device__ __forceinline__ int guess_row(const attn_group & group, const int i) const {
        return min(load_column(group, i, [](const auto * p) { return __ldcv(p); }).row(), n_rows - 1);
    }

    static __device__ __forceinline__ void prefetch(const char * data, const int nbytes) {
#pragma unroll
        for (int i = 0; i < nbytes; i += FATTN_PREFETCH_STEP) {
            ggml_cuda_prefetch_l2(data + i);
        }
    }

    // The fast tanhf is good to 11 bits only, and the cap multiplies its error.
    __device__ __forceinline__ float cap(const float product) const {
        return softcap == 0.0f ? product : softcap - 2.0f*softcap/(expf(2.0f*product) + 1.0f);
    }

    __device__ __forceinline__ float sink(const int head) const {
        return sinks ? sinks[head] : -INFINITY;
    }

private:
    template <typename Load>
    __device__ __forceinline__ fattn_column load_column(const attn_group & group, const int i, const Load & load) const {
        fattn_column found = i < n_columns ? fattn_column{i, 0} : fattn_column{};
        if (i < n_columns && kv_rows.data) {
            found.listed = load((const int32_t *) kv_rows.row(group.i3, 0, 0) + i);
        }
        if (i < n_columns && attend.mask.data) {
            found.bits = load((const uint16_t *) attend.mask.row(group.i1, 0, group.i3) + i);
        }
        return found;
    }
#endif // AMPERE_MMA_AVAILABLE
};

// What turns a weighted sum of values into the result. A query that saw nothing gets zeros.
static __device__ __forceinline__ float fattn_normalizer(const float sum) {
    return sum == 0.0f ? 0.0f : 1.0f/sum;
}
