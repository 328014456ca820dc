#pragma once

// The product of tiles of weights with the activations of their chunk, on int8 mma.
//
// A lane expands a slice of its own, and an mma gives it back the sums of its own weights alone, so no scale is decoded twice.
// For that B is block-diagonal: its columns 2*t and 2*t + 1 hold activations in the places of the lanes t, and zero elsewhere.

#include "ggml-cuda/device/mma-int8.cuh"
#include "ggml-cuda/device/pin.cuh"
#include "matvec-schedule.cuh"

// A slice of one column, as the formats need it. With several columns each warp keeps those of its chunk in shared memory.
struct alignas(16) matvec_staged_slice {
    uint32_t codes[4][8];
    float    steps[4];
    float    sums[8];
};

#ifdef AMPERE_MMA_AVAILABLE

static __device__ __forceinline__ bool matvec_on_diagonal(const uint32_t lane) {
    return lane/8 == lane % 4;
}

// The codes of a sub-block of activations, in the format's order.
template <typename format>
static __device__ __forceinline__ void matvec_reorder(uint32_t (&b)[8], const quant_bytes<QK8_1> & q) {
    const auto two = [&](const int i, const int j) { return __byte_perm(q.words[i/4], q.words[j/4], i % 4 | (4 + j % 4) << 4); };
#pragma unroll
    for (int w = 0; w < 8; ++w) {
        b[w] = format::order(0, 1) == 1 ? q.words[w] :
            __byte_perm(two(format::order(w, 0), format::order(w, 1)), two(format::order(w, 2), format::order(w, 3)), 0x5410);
    }
}

// The scales of a slice of activations.
template <typename format>
struct matvec_steps {
    static constexpr int groups = QUANT_SLICE/format::group;
    static constexpr int n_sums = format::zero != 0 || format::has_minimum ? groups : 0;

    static_assert(format::zero == 0 || !format::has_minimum, "a minimum can hold the zero");

    float steps[4];
    float sums[groups]; // of the values of each group, times -zero if the format has one

    // From a column in the planar layout.
    __device__ __forceinline__ void load(const char * column, const int padded, const int slice) {
        ggml_cuda_q8_scale own[4];
        ggml_cuda_memcpy_1<16>(own,     (const ggml_cuda_q8_scale *) (column + padded) + 4*slice);
        ggml_cuda_memcpy_1<16>(own + 2, (const ggml_cuda_q8_scale *) (column + padded) + 4*slice + 2);
#pragma unroll
        for (int g = 0; g < groups; ++g) {
            const ggml_cuda_q8_scale & s = own[4*g/groups];
            steps[4*g/groups] = s.step;
            sums[g]           = (format::zero ? -format::zero*s.step : s.step) * (groups == 4 ? s.sums[0] + s.sums[1] : s.sums[g % 2]);
        }
    }

    template <typename To, typename From>
    static __device__ __forceinline__ void copy(To & dst, const From & src) {
        ggml_cuda_memcpy_1<16>(dst.steps, src.steps);
#pragma unroll
        for (int g = 0; g < n_sums; g += 4) {
            ggml_cuda_memcpy_1<16>(dst.sums + g, src.sums + g);
        }
    }
};

// The scales of a slice of weights, of which only the first n_weights exist. The rest is any bytes, against activations of zero.
template <typename format>
struct matvec_scales {
    static constexpr int  groups      = QUANT_SLICE/format::group;
    static constexpr bool ends_inside = format::block_weights < QUANT_SLICE; // a row can

    float scales[groups];
    float minimums[groups];

    __device__ __forceinline__ void load(const format & x, const int n_weights) {
#pragma unroll
        for (int g = 0; g < groups; ++g) {
            const bool exists = !ends_inside || g*format::group/format::block_weights*format::block_weights < n_weights;

            scales[g] = exists ? x.scale(g) : 0.0f;
            if constexpr (format::has_minimum) {
                minimums[g] = exists ? x.minimum(g) : 0.0f;
            }
        }
    }

    // Adds group g to a sum, given the product of its codes.
    __device__ __forceinline__ void add(float & sum, const int g, const float dot, const matvec_steps<format> & y) const {
        sum += scales[g] * (format::zero ? fmaf(dot, y.steps[4*g/groups], y.sums[g]) : dot*y.steps[4*g/groups]);
        if constexpr (format::has_minimum) {
            sum += minimums[g] * y.sums[g];
        }
    }

    static __device__ __forceinline__ float finish(const float sum, const int n_weights) {
        return ends_inside || n_weights > 0 ? sum : 0.0f;
    }
};

// Adds up two lanes that differ in this bit. The first gets the total of a, and the second that of b.
static __device__ __forceinline__ float matvec_fold(const float a, const float b, const uint32_t lane, const int bit) {
    return (lane & bit ? b : a) + ggml_cuda_shfl_xor(lane & bit ? a : b, bit);
}

// One column, in registers. The rows g and g + 8 of A are an even and an odd sub-block of one row of weights, and so are the two columns of B.
template <typename format>
struct matvec_column {
    uint32_t             b[2][8];
    matvec_steps<format> y;

    __device__ __forceinline__ void load(const char * column, const int padded, const int chunk, const uint32_t lane) {
        const int slice = 4*chunk + lane % 4;

        quant_bytes<QK8_1> q[2] = {};
        if (matvec_on_diagonal(lane)) {
            q[0].template load<16>(column + QUANT_SLICE*slice + QK8_1*(lane/4 % 2));
            q[1].template load<16>(column + QUANT_SLICE*slice + QK8_1*(lane/4 % 2 + 2));
        }
        y.load(column, padded, slice);
        matvec_reorder<format>(b[0], q[0]);
        matvec_reorder<format>(b[1], q[1]);
    }

    __device__ __forceinline__ float dot(const format & x, const int n_weights) const {
        constexpr int parts = QK8_1/format::group; // of a sub-block

        matvec_scales<format> scales;
        scales.load(x, n_weights);

        float sums[2] = {};
#pragma unroll
        for (int i = 0; i < 2*parts; ++i) {
            const int j    = i/parts*2;
            const int part = i % parts;

            int c[4] = {};
#pragma unroll
            for (int w = 8*part/parts; w < 8*(part + 1)/parts; w += 2) {
                const uint32_t a[4] = {x.codes(j, w), x.codes(j + 1, w), x.codes(j, w + 1), x.codes(j + 1, w + 1)};
                ggml_cuda_mma_int8<format::is_signed>(c, a, b[j/2][w], b[j/2][w + 1]);
            }
            scales.add(sums[0], j*parts + part,       c[0], y);
            scales.add(sums[1], (j + 1)*parts + part, c[3], y);
        }
        return scales.finish(sums[0] + sums[1], n_weights);
    }

    // Calls add(tile, column, sum) in the lanes that have a sum.
    template <int tiles, typename F>
    __device__ __forceinline__ void multiply(const format (&x)[tiles], const int n_weights, const uint32_t lane, const F & add) const {
        const float first = dot(x[0], n_weights);
        const float half  = matvec_fold(first, tiles == 1 ? first : dot(x[tiles - 1], n_weights), lane, 1);
        const float sum   = matvec_fold(half, half, lane, 2);
        if (lane % 4 < tiles) {
            add(tiles == 1 ? 0 : lane % 4, 0, sum);
        }
    }
};

// Several columns, in shared memory. A is two tiles, and B two columns at a time. An odd number of columns gets the last one twice.
template <typename format>
struct matvec_columns {
    matvec_staged_slice * staged; // the lane's slice of the first column
    int                   ncols;

    // Lane 4*g + t takes slice t of column g.
    __device__ __forceinline__ void load(const ggml_cuda_columns & y, const int chunk, const uint32_t lane) const {
        ggml_cuda_syncwarp();
        if ((int) lane/4 >= GGML_PAD(ncols, 2)) {
            return;
        }
        const char * column = y.data + min((int) lane/4, ncols - 1)*y.stride;
        const int    slice  = 4*chunk + lane % 4;

        quant_bytes<QK8_1> q[4];
#pragma unroll
        for (int j = 0; j < 4; ++j) {
            q[j].template load<16>(column + QUANT_SLICE*slice + QK8_1*j);
        }
        matvec_steps<format> steps;
        steps.load(column, y.padded, slice);

        matvec_staged_slice & dst = staged[lane/4*4];
#pragma unroll
        for (int j = 0; j < 4; ++j) {
            uint32_t b[8];
            matvec_reorder<format>(b, q[j]);
            ggml_cuda_memcpy_1<16>(dst.codes[j],     b);
            ggml_cuda_memcpy_1<16>(dst.codes[j] + 4, b + 4);
        }
        steps.copy(dst, steps);
    }

    template <typename F>
    __device__ __forceinline__ void multiply(const format (&x)[2], const int n_weights, const uint32_t lane, const F & add) const {
        constexpr int parts = QK8_1/format::group;

        // Without the pins the compiler would expand the weights again for each two columns.
        uint32_t a[4][4][4];
#pragma unroll
        for (int i = 0; i < 64; ++i) {
            ggml_cuda_pin(a[i/16][i/4 % 4][i % 4] = x[i % 2].codes(i/16, i/2 % 8));
        }
        matvec_scales<format> scales[2];
#pragma unroll
        for (int tile = 0; tile < 2; ++tile) {
            scales[tile].load(x[tile], n_weights);
#pragma unroll
            for (int g = 0; g < 4*parts; ++g) {
                ggml_cuda_pin(scales[tile].scales[g]);
            }
        }

        uint32_t b[2][8] = {}; // which stays zero off the diagonal
#pragma unroll 1
        for (int col = 0; col < ncols; col += 2) {
            matvec_steps<format> y[2];
            y[0].copy(y[0], staged[4*col]);
            y[1].copy(y[1], staged[4*col + 4]);

            float sums[4] = {};
#pragma unroll
            for (int g = 0; g < 4*parts; ++g) {
                const int j    = g / parts;
                const int part = g % parts;

                if (part == 0 && matvec_on_diagonal(lane)) {
                    ggml_cuda_memcpy_1<16>(b[j % 2],     staged[4*col + (lane & 4)].codes[j]);
                    ggml_cuda_memcpy_1<16>(b[j % 2] + 4, staged[4*col + (lane & 4)].codes[j] + 4);
                }
                int c[4] = {};
#pragma unroll
                for (int k = 4*part/parts; k < 4*(part + 1)/parts; ++k) {
                    ggml_cuda_mma_int8<format::is_signed>(c, a[j][k], b[j % 2][2*k], b[j % 2][2*k + 1]);
                }
#pragma unroll
                for (int i = 0; i < 4; ++i) {
                    scales[i/2].add(sums[i], g, c[i], y[i % 2]);
                }
            }

#pragma unroll
            for (int i = 0; i < 4; ++i) {
                sums[i] = scales[0].finish(sums[i], n_weights);
            }
            const float sum = matvec_fold(matvec_fold(sums[0], sums[1], lane, 1), matvec_fold(sums[2], sums[3], lane, 1), lane, 2);
            if (col + (int) (lane % 2) < ncols) {
                add(lane/2 % 2, col + lane % 2, sum);
            }
        }
    }
};

#endif // AMPERE_MMA_AVAILABLE
