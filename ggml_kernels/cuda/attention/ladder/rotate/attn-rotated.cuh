#pragma once

// Sixteen rows in F16, which a warp rotates and rounds. A quad has rows `quad` and `quad` + 8, in which its lanes take turns at eight channels.
// The transform's four stages within 16 channels are a product on tensor cores, and all others stay within a lane.

#include "ggml-attn-ladder.h"
#include "ggml-cuda/attention/attn-mma.cuh"
#include "ggml-cuda/device/sm90.cuh"

#ifdef SM90_AVAILABLE

template <int d>
using attn_row_pairs = half2[d/32][ATTN_PAIRS];

// The factor 1/sqrt(d) is left to the steps.
template <int d>
struct attn_rotated {
    static constexpr int blocks = d/16;

    float x[2][d/4];

    __device__ __forceinline__ explicit attn_rotated(const attn_row_pairs<d> (&rows)[2]) {
        // The Hadamard matrix of 16 is [h h; h -h]. These are this lane's two entries of h.
        const int   quad = threadIdx.x % WARP_SIZE/4;
        const float sign = __popc(quad & 2*(threadIdx.x % 4)) % 2 ? -1.0f : 1.0f;
        const half2 h    = __floats2half2_rn(sign, quad % 2 ? -sign : sign);

#pragma unroll
        for (int block = 0; block < blocks; ++block) {
            attn_mma_a a;
#pragma unroll
            for (int i = 0; i < 4; ++i) {
                const int pair    = block % 2*2 + i/2;
                const int channel = block/2*32 + 2*pair;

                a.x[i] = __hmul2(rows[i % 2][block/2][pair], attn_pair_of(0x3c003c00 | GGML_ATTN_ROTATE_FLIPS(channel) << 15 | GGML_ATTN_ROTATE_FLIPS(channel + 1) << 31));
            }
#pragma unroll
            for (int side = 0; side < 2; ++side) {
                attn_mma_d product;
                ggml_cuda_mma::mma(product, a, attn_mma_b{{h, side ? __hneg2(h) : h}});
#pragma unroll
                for (int i = 0; i < 4; ++i) {
                    x[i/2][4*block + 2*side + i % 2] = product.x[i];
                }
            }
        }
#pragma unroll
        for (auto & row : x) {
#pragma unroll
            for (int half_size = 4; half_size < d/4; half_size *= 2) {
#pragma unroll
                for (int i = 0; i < d/4; ++i) {
                    if (!(i & half_size)) {
                        const float other = row[i + half_size];

                        row[i + half_size] = row[i] - other;
                        row[i]            += other;
                    }
                }
            }
        }
    }

    // The lane's largest magnitude of a row, or infinity if that is not finite. The transform has spread any NaN over the row.
    __device__ __forceinline__ float largest(const int r) const {
        float result = fabsf(x[r][0]) < INFINITY ? GGML_ATTN_ROTATE_LEAST : INFINITY;
#pragma unroll
        for (const float value : x[r]) {
            result = fmaxf(result, fabsf(value));
        }
        return result;
    }

    static __device__ __forceinline__ float step(const float largest) { return largest*(rsqrtf(d)/127.0f); }

    // The lane's codes of a row, 16 at a time. Adding 1.5*2^23 leaves the nearest integer in the low byte.
    __device__ __forceinline__ uint4 codes(const int r, const int j, const float largest) const {
        const auto code = [&](const int i) { return (uint32_t) __float_as_int(fmaf(x[r][16*j + i], 127.0f/largest, 12582912.0f)); };
        const auto word = [&](const int i) {
            return __byte_perm(__byte_perm(code(i), code(i + 1), 0x0040), __byte_perm(code(i + 2), code(i + 3), 0x0040), 0x5410);
        };
        return make_uint4(word(0), word(4), word(8), word(12));
    }
};

#endif // SM90_AVAILABLE
