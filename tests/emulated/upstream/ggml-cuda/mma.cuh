#pragma once

// The one product of tensor cores that the kernels use, and its loads, with the register layout of PTX's mma.m16n8k16.

#include "common.cuh"

namespace ggml_cuda_mma {

template <int I, int J, typename T>
struct tile {
    T x[I*J/WARP_SIZE] = {};
};

// The real ones take threadIdx.x for the lane too. Pair i is in row `quad` or `quad` + 8, at `place` or `place` + 4.
inline void load_ldmatrix(tile<16, 8, half2> & t, const half2 * rows, const int stride) {
    GGML_ASSERT(blockDim.x == WARP_SIZE && (uintptr_t) rows % 16 == 0 && stride % 4 == 0);
    for (int i = 0; i < 4; ++i) {
        t.x[i] = rows[(threadIdx.x/4 + i % 2*8)*stride + threadIdx.x % 4 + i/2*4];
    }
}

inline void load_ldmatrix_trans(tile<16, 8, half2> & t, const half2 * rows, const int stride) {
    GGML_ASSERT(blockDim.x == WARP_SIZE && (uintptr_t) rows % 16 == 0 && stride % 4 == 0);
    for (int i = 0; i < 4; ++i) {
        const half * first = (const half *) (rows + 2*(threadIdx.x % 4 + i/2*4)*stride) + threadIdx.x/4 + i % 2*8;
        t.x[i] = {first[0], first[2*stride]};
    }
}

inline void mma(tile<16, 8, float> & d, const tile<16, 8, half2> & a, const tile<8, 8, half2> & b) {
    struct operands { float a[8], b[4]; } own;
    for (int i = 0; i < 4; ++i) {
        own.a[2*i]     = __low2float(a.x[i]);
        own.a[2*i + 1] = __high2float(a.x[i]);
        own.b[i]       = i % 2 ? __high2float(b.x[i/2]) : __low2float(b.x[i/2]);
    }

    const operands * const * lanes = (const operands * const *) emulated_exchange((uintptr_t) &own);

    for (int i = 0; i < 4; ++i) {
        const int row    = emulated_lane()/4;
        const int column = emulated_lane() % 4*2 + i % 2;
        for (int place = 0; place < 4; ++place) {
            const float * x = lanes[4*row + place]->a + i/2*2;
            const float * y = lanes[4*column + place]->b;
            d.x[i] += x[0]*y[0] + x[1]*y[1] + x[4]*y[2] + x[5]*y[3];
        }
    }
    ggml_cuda_syncwarp();
}

}
