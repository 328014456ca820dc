#pragma once

// The product of a tile of 16 rows x 512 weights of Q2_0 or Q1_0 with its activations, by one warp, on int8 mma. Needs Ampere.
// A warp keeps the activations of its chunk of 512 in registers while the tiles go by.
// Lane 4*g + t works on rows g and g + 8. A run is 32 weights, which share a scale of the activations.

#include "ggml-cuda/common.cuh"
#include "ggml-cuda/quant/q8-input.cuh"

static constexpr int MATVEC_TILE_ROWS   = 16;
static constexpr int MATVEC_CHUNK       = MATRIX_ROW_PADDING;
static constexpr int MATVEC_BLOCK_BYTES = 18;

static_assert(sizeof(block_q2_0) == MATVEC_BLOCK_BYTES && sizeof(block_q1_0) == MATVEC_BLOCK_BYTES, "both types are a half and 16 bytes");
static_assert(MATVEC_CHUNK == 512, "four lanes own 128 weights each");

static constexpr __host__ __device__ int matvec_block_weights(const ggml_type type) {
    return type == GGML_TYPE_Q2_0 ? QK2_0 : QK1_0;
}

static constexpr __host__ __device__ int matvec_chunk_bytes(const ggml_type type) {
    return MATVEC_CHUNK/matvec_block_weights(type) * MATVEC_BLOCK_BYTES;
}

// Consecutive blocks of a row, n weights in all, in registers.
template <ggml_type type, int n>
struct matvec_blocks {
    static constexpr int count   = n/matvec_block_weights(type);
    static constexpr int runs    = matvec_block_weights(type)/QK8_1; // a block
    static constexpr int nbytes  = count*MATVEC_BLOCK_BYTES;
    static constexpr int n_words = (nbytes + 3)/4;

    uint32_t w[n_words];

    // If aligned, p is a multiple of nbytes past a multiple of 16. Otherwise it is only even.
    template <bool aligned>
    __device__ __forceinline__ void load(const char * p) {
        if constexpr (aligned && nbytes % 4 == 0) {
            constexpr int width = nbytes % 16 == 0 ? 16 : nbytes % 8 == 0 ? 8 : 4;
#pragma unroll
            for (int i = 0; i < nbytes; i += width) {
                ggml_cuda_memcpy_1<width>(w + i/4, p + i);
            }
        } else {
            const int        odd   = (uintptr_t) p % 4;
            const uint32_t * words = (const uint32_t *) (p - odd);
#pragma unroll
            for (int i = 0; i < n_words; ++i) {
                w[i] = __funnelshift_r(words[i], words[i + 1], 8*odd);
            }
        }
    }

    __device__ __forceinline__ float scale(const int b) const {
        return __half2float(__ushort_as_half(w[b*MATVEC_BLOCK_BYTES/4] >> 16*(b % 2)));
    }

    // How much smaller codes<true> are for an even i. Two codes then come out of one shift.
    static constexpr int even_loss = type == GGML_TYPE_Q2_0 ? 4 : 2;

    // Byte m is GGML_CUDA_Q8_CRUMB_GAIN times (weight + 1), for weight 16*i16 + 4*m + i of block b.
    template <bool paired = false>
    __device__ __forceinline__ uint32_t codes(const int b, const int i16, const int i) const {
        const int top  = paired ? i | 1 : i;
        const int loss = top == i ? 1 : even_loss;

        const int      at = (b*MATVEC_BLOCK_BYTES + 2)/4 + (type == GGML_TYPE_Q2_0 ? i16 : i16/2);
        const uint32_t qs = b % 2 ? w[at] : __funnelshift_r(w[at], w[at + 1], 16);

        if constexpr (type == GGML_TYPE_Q2_0) {
            return (qs << (6 - 2*top)) & (0xC0C0C0C0/loss);
        } else {
            return (__byte_perm(qs, qs >> 4, i16 % 2 ? 0x7362 : 0x5140) << (7 - top)) & (0x80808080/loss);
        }
    }
};

static __device__ __forceinline__ void matvec_mma(int * c, const uint32_t a0, const uint32_t a1, const uint32_t a2, const uint32_t a3, const int b0, const int b1) {
#ifdef AMPERE_MMA_AVAILABLE
    asm("mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3]) : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
#else
    GGML_UNUSED_VARS(c, a0, a1, a2, a3, b0, b1);
    NO_DEVICE_CODE;
#endif // AMPERE_MMA_AVAILABLE
}

// Both products have the same interface:
//     load(y, ncols, chunk)                      takes the activations
//     multiply(row, row8, n_blocks, ncols, add)  is given the lane's two rows of the chunk, of which only n_blocks blocks are valid,
//                                                and calls add(row of the tile, column, sum) once in the warp for each result

// One column. Lane t owns weights 128*t and up, and an mma serves it as eight dp4a:
// columns 2*t and 2*t + 1 of the B operand are an even and an odd run in the slots of the lanes t, and zero elsewhere.
// So a lane gets back the sums of its own weights, and there are an eighth as many to scale as with one run for the whole warp.
template <ggml_type type_, bool aligned_>
struct matvec_dot_column {
    static constexpr ggml_type type    = type_;
    static constexpr bool      aligned = aligned_;
    static constexpr bool      light   = true; // on registers

    using blocks = matvec_blocks<type, MATVEC_CHUNK/4>;

    int    qs[2][4][2]; // for each pair of runs, code and half of a run
    float4 scales[2];

    __device__ __forceinline__ void load(const ggml_cuda_q8_columns & y, const int /*ncols*/, const int chunk) {
        const uint32_t g   = threadIdx.x / 4;
        const uint32_t t   = threadIdx.x % 4;
        const uint32_t run = 16*chunk + 4*t;

#pragma unroll
        for (int k = 0; k < 4; ++k) {
            const int4 four = g/2 == t ? ((const int4 *) y.data + 2*(run + g%2))[k/2*4 + k%2] : make_int4(0, 0, 0, 0);
            memcpy(qs[k/2][k%2*2], &four, sizeof(four));
        }
        scales[0] = ((const float4 *) (y.data + y.padded) + run/2)[0];
        scales[1] = ((const float4 *) (y.data + y.padded) + run/2)[1];
    }

    template <typename F>
    __device__ __forceinline__ void multiply(const char * row, const char * row8, const int n_blocks, const int /*ncols*/, const F & add) const {
        const int t = threadIdx.x % 4;

        blocks x[2];
        x[0].template load<aligned>(row  + t*blocks::nbytes);
        x[1].template load<aligned>(row8 + t*blocks::nbytes);

        float sum[2] = {};
#pragma unroll
        for (int b = 0; b < blocks::count; ++b) {
            const float4 * pair   = scales + b*blocks::runs/2;
            const float    offset = blocks::runs == 2 ? pair[0].y + pair[0].w : (pair[0].y + pair[0].w) + (pair[1].y + pair[1].w);

            float block_sum[2] = {offset, offset};
#pragma unroll
            for (int j = 0; j < blocks::runs; ++j) {
                const int run = b*blocks::runs + j;

                const auto a = [&](const int r, const int h, const int i) { return x[r].template codes<true>(b, 2*j + h, i); };

                int c[2][4] = {}; // of the even and of the odd codes
#pragma unroll
                for (int i = 0; i < 4; ++i) {
                    matvec_mma(c[i%2], a(0, 0, i), a(1, 0, i), a(0, 1, i), a(1, 1, i), qs[run/2][i][0], qs[run/2][i][1]);
                }

                const float4 s = scales[run/2];
#pragma unroll
                for (int r = 0; r < 2; ++r) {
                    const int dot = blocks::even_loss*c[0][2*r + run%2] + c[1][2*r + run%2];
                    block_sum[r] += dot * (run % 2 ? s.z : s.x);
                }
            }
#pragma unroll
            for (int r = 0; r < 2; ++r) {
                sum[r] += (t*blocks::count + b < n_blocks ? x[r].scale(b) : 0.0f) * block_sum[r];
            }
        }

        // Even lanes collect the first row and odd lanes the second.
        float total = (t % 2 ? sum[1] : sum[0]) + ggml_cuda_shfl_xor(t % 2 ? sum[0] : sum[1], 1);
        total += ggml_cuda_shfl_xor(total, 2);
        if (t < 2) {
            add(threadIdx.x/4 + 8*t, 0, total);
        }
    }
};

// Two to eight columns, one mma a run. The four lanes of a row read the same bytes, and lane t takes code t of each.
template <ggml_type type_, bool aligned_>
struct matvec_dot_columns {
    static constexpr ggml_type type    = type_;
    static constexpr bool      aligned = aligned_;
    static constexpr bool      light   = false;

    using blocks = matvec_blocks<type, MATVEC_CHUNK/2>; // half a chunk at a time saves registers

    int2  qs[MATVEC_CHUNK/QK8_1];         // of column g
    float scales[MATVEC_CHUNK/QK8_1][2];  // of columns 2*t and 2*t + 1
    float offsets[2*blocks::count][2];

    // Columns past the last one repeat it.
    __device__ __forceinline__ void load(const ggml_cuda_q8_columns & y, const int ncols, const int chunk) {
        const int g = threadIdx.x / 4;
        const int t = threadIdx.x % 4;

        const int2 * words = (const int2 *) (y.data + min(g, ncols - 1)*y.stride + chunk*MATVEC_CHUNK) + t;
#pragma unroll
        for (int run = 0; run < MATVEC_CHUNK/QK8_1; ++run) {
            qs[run] = words[4*run];
        }

#pragma unroll
        for (int c = 0; c < 2; ++c) {
            const float4 * pairs = (const float4 *) (y.data + min(2*t + c, ncols - 1)*y.stride + y.padded) + 8*chunk;
#pragma unroll
            for (int run = 0; run < MATVEC_CHUNK/QK8_1; run += 2) {
                const float4 s = pairs[run/2];
                scales[run][c]     = s.x;
                scales[run + 1][c] = s.z;
                offsets[run/blocks::runs][c] = (run % blocks::runs ? offsets[run/blocks::runs][c] + s.y : s.y) + s.w;
            }
        }
    }

    template <typename F>
    __device__ __forceinline__ void multiply(const char * row, const char * row8, const int n_blocks, const int ncols, const F & add) const {
        const int t = threadIdx.x % 4;

        blocks x[2];
        float  sum[4] = {};
#pragma unroll
        for (int b = 0; b < 2*blocks::count; ++b) {
            const int bx = b % blocks::count;
            if (bx == 0) {
                x[0].template load<aligned>(row  + b*MATVEC_BLOCK_BYTES);
                x[1].template load<aligned>(row8 + b*MATVEC_BLOCK_BYTES);
            }

            float block_sum[4] = {offsets[b][0], offsets[b][1], offsets[b][0], offsets[b][1]};
#pragma unroll
            for (int j = 0; j < blocks::runs; ++j) {
                const int run = b*blocks::runs + j;

                int c[4] = {};
                matvec_mma(c, x[0].codes(bx, 2*j, t), x[1].codes(bx, 2*j, t), x[0].codes(bx, 2*j + 1, t), x[1].codes(bx, 2*j + 1, t), qs[run].x, qs[run].y);
#pragma unroll
                for (int k = 0; k < 4; ++k) {
                    block_sum[k] += c[k]*scales[run][k%2];
                }
            }
#pragma unroll
            for (int k = 0; k < 4; ++k) {
                sum[k] += (b < n_blocks ? x[k/2].scale(bx) : 0.0f) * block_sum[k];
            }
        }

#pragma unroll
        for (int k = 0; k < 4; ++k) {
            if (2*t + k%2 < ncols) {
                add(threadIdx.x/4 + 8*(k/2), 2*t + k%2, sum[k]);
            }
        }
    }
};
