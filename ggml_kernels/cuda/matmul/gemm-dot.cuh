#pragma once

// One chunk of a tile. A lane has a slice of each of two rows, expands them to BF16 in registers, and gives them to wgmma.
// A weight is computed in F32 and rounded once, so it has all the range of its format.

#include "gemm-loader.cuh"
#include "ggml-cuda/device/pin.cuh"
#include "ggml-cuda/device/wgmma.cuh"

#ifdef SM90_AVAILABLE

// The weights of one sub-block of a slice.
template <typename format>
struct gemm_sub_block {
    static constexpr int groups = 32/format::group;

    // A code in the second byte of this float is added to it.
    static constexpr float base = 32768.0f;

    const format & x;
    const int      j;
    float          scales[groups];
    float          offsets[groups];

    // Past the end of a row the bytes are anything, and the weights zero.
    __device__ __forceinline__ gemm_sub_block(const format & x, const int j, const bool exists) : x(x), j(j) {
#pragma unroll
        for (int g = 0; g < groups; ++g) {
            float minimum = 0.0f;
            if constexpr (format::has_minimum) {
                minimum = exists ? x.minimum(j*groups + g) : 0.0f;
            }
            scales[g]  = exists ? x.scale(j*groups + g) : 0.0f;
            offsets[g] = fmaf(scales[g], -(base + format::zero + 128*format::is_signed), minimum);
        }
    }

    // Weights i and i + 1.
    template <int i>
    __device__ __forceinline__ uint32_t pair() const {
        return ggml_cuda_pack_bf16(weight<i>(), weight<i + 1>());
    }

private:
    static constexpr __device__ int byte_of(const int i) {
        int byte = 0;
        while (format::order(byte/4, byte % 4) != i) {
            ++byte;
        }
        return byte;
    }

    template <int i>
    __device__ __forceinline__ float weight() const {
        constexpr int byte = byte_of(i);

        const uint32_t codes = x.codes(j, byte/4) ^ (format::is_signed ? 0x80808080 : 0);
        return fmaf(__int_as_float(__byte_perm(codes, __float_as_int(base), 0x7404 + byte % 4*16)), scales[i/format::group], offsets[i/format::group]);
    }
};

// What a warp keeps from one chunk to the next.
template <int N>
struct gemm_pipeline {
    // The products in a group. One group runs while the weights of the next are expanded.
    static constexpr int steps = 4;

    gemm_ring              ring;
    gemm_barriers::stage * activations;
    ggml_cuda_wgmma_matrix y;
    uint32_t               parity = 0;

    // offsets are those of the lane's two rows in a stage, and n_weights what is left of them from its slice on.
    template <typename format>
    __device__ __forceinline__ void multiply(const gemm_args & args, const gemm_matrix & m, const int (&offsets)[2], const int n_weights, float (&sums)[N/2]) {
        constexpr int best  = quant_alignment(format::load_bytes);
        constexpr int least = quant_alignment(format::block_bytes);

        const int    t    = threadIdx.x % 4;
        const char * rows = ring.rows(args) + t*QUANT_SLICE/format::block_weights*format::block_bytes;

        format x[2];
        ring.stage().full.wait(ring.parity);
        if (best == least || m.aligned) {
            x[0].template load<best>(rows + offsets[0], t % 2);
            x[1].template load<best>(rows + offsets[1], t % 2);
        } else {
            x[0].template load<least>(rows + offsets[0], t % 2);
            x[1].template load<least>(rows + offsets[1], t % 2);
        }
        ggml_cuda_syncwarp();
        ring.stage().empty.arrive();
        ring.advance(args);

#pragma unroll
        for (int j = 0; j < GEMM_SUB_BLOCKS; ++j) {
            const bool exists = 32*j/format::block_weights*format::block_weights < n_weights;
            multiply<format, 0>({x[0], j, exists}, {x[1], j, exists}, j, sums);
        }
        ggml_cuda_wgmma_wait<0>();
        ggml_cuda_wgmma_settle(sums);
        activations[GEMM_SUB_BLOCKS - 1].empty.arrive();
        parity ^= 1;
    }

private:
    template <typename format, int step>
    static __device__ __forceinline__ void expand(const gemm_sub_block<format> & x0, const gemm_sub_block<format> & x1, uint32_t (&a)[steps][4]) {
        uint32_t (&own)[4] = a[step % steps];

        own[0] = x0.template pair<4*step>();
        own[1] = x1.template pair<4*step>();
        own[2] = x0.template pair<4*step + 2>();
        own[3] = x1.template pair<4*step + 2>();
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            ggml_cuda_pin(own[i]);
        }
        if constexpr ((step + 1) % steps != 0) {
            expand<format, step + 1>(x0, x1, a);
        }
    }

    // The products of a sub-block, from this one on. Each takes four weights of a lane's row, and four of them a run of activations.
    template <typename format, int first>
    __device__ __forceinline__ void multiply(const gemm_sub_block<format> & x0, const gemm_sub_block<format> & x1, const int j, float (&sums)[N/2]) {
        uint32_t a[steps][4];
        expand<format, first>(x0, x1, a);

        if (first == 0) {
            activations[j].full.wait(parity);
        }
        ggml_cuda_wgmma_fence();
#pragma unroll
        for (int step = first; step < first + steps; ++step) {
            ggml_cuda_wgmma_bf16(sums, a[step - first], y.at((2*j + step/4)*N*2*GGML_CUDA_BF16_RUN + step % 4*32));
        }
        ggml_cuda_wgmma_commit();
        ggml_cuda_wgmma_wait<1>();
        if (first == 0 && j > 0) {
            activations[j - 1].empty.arrive();
        }

        if constexpr (first + steps < 8) {
            multiply<format, first + steps>(x0, x1, j, sums);
        }
    }
};

#endif // SM90_AVAILABLE
