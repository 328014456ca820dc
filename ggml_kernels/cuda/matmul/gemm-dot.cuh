#pragma once

// One chunk of a tile. A lane has a slice of each of two rows, expands them to BF16 in registers, and gives them to wgmma.
// BF16 has the range of F32, so no scale or activation overflows. Expanding is what bounds a step, so it works on pairs.

#include "gemm-loader.cuh"
#include "ggml-cuda/device/pin.cuh"
#include "ggml-cuda/device/wgmma.cuh"

#ifdef SM90_AVAILABLE

// The weights of one sub-block of a slice: weight = scale*(code - middle) + offset, where the difference is exact and the offset small.
template <typename format>
struct gemm_sub_block {
    static constexpr int groups = 32/format::group;

    // As the low byte of a BF16, a code is that many times 2^-133, which 2^127 brings to this.
    static constexpr float unit = 1.0f/64;

    const format & x;
    const int      j;
    uint32_t       scales[groups];
    uint32_t       offsets[groups];

    // Past the end of a row the bytes are anything, and the weights zero.
    __device__ __forceinline__ gemm_sub_block(const format & x, const int j, const bool exists) : x(x), j(j) {
#pragma unroll
        for (int g = 0; g < groups; ++g) {
            const float scale = x.scale(j*groups + g);

            scales[g]  = exists ? both(scale*(1.0f/unit)) : 0;
            offsets[g] = 0x80008000;
            if constexpr (format::has_minimum) {
                offsets[g] = exists ? both(fmaf(scale, middle(g), x.minimum(j*groups + g))) : 0;
            }
        }
    }

    // Weights i and i + 1.
    template <int i>
    __device__ __forceinline__ uint32_t pair() const {
        constexpr int g      = i/format::group;
        constexpr int first  = byte_of(i);
        constexpr int second = byte_of(i + 1);

        const uint32_t codes = first/4 == second/4 ? __byte_perm(word(first/4), 0, 0x4040 + first % 4 + second % 4*0x100) :
                                                     __byte_perm(word(first/4), word(second/4), 0x0400 + first % 4 + second % 4*0x100) & 0x00FF00FF;

        const uint32_t less_middle = (uint32_t) __float_as_int(-middle(g)*unit)/0x10000*0x10001;
        return ggml_cuda_fma_bf16(ggml_cuda_fma_bf16(codes, 0x7F007F00, less_middle), scales[g], offsets[g]);
    }

private:
    static constexpr __device__ int byte_of(const int i) {
        int byte = 0;
        while (format::order(byte/4, byte % 4) != i) {
            ++byte;
        }
        return byte;
    }

    static __device__ __forceinline__ uint32_t both(const float value) { return ggml_cuda_pack_bf16(value, value); }

    __device__ __forceinline__ float    middle(const int g) const { return format::zero + 128*format::is_signed + format::middle(j*groups + g); }
    __device__ __forceinline__ uint32_t word(const int w)   const { return x.codes(j, w) ^ (format::is_signed ? 0x80808080 : 0); }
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
        ring.stage().empty.arrive();
        ring.advance(args);

#pragma unroll
        for (int j = 0; j < GEMM_SUB_BLOCKS; ++j) {
            const bool exists = 32*j/format::block_weights*format::block_weights < n_weights;
            multiply<format, 0>({x[0], j, exists}, {x[1], j, exists}, j, sums);
        }
        ggml_cuda_wgmma_wait<0>();
        ggml_cuda_wgmma_settle(sums);
        activations[GEMM_SUB_BLOCKS - 1].empty.arrive_as_warp();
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
            activations[j - 1].empty.arrive_as_warp();
        }

        if constexpr (first + steps < 8) {
            multiply<format, first + steps>(x0, x1, j, sums);
        }
    }
};

#endif // SM90_AVAILABLE
