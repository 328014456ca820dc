#pragma once

// The exact engine: Q, K, V and the weights in F16, and all sums in F32.
// In shared memory a tile is cut into panels of 64 channels, in which each row has one run.

#include "ggml-cuda/device/pin.cuh"
#include "ggml-cuda/device/wgmma-f16.cuh"
#include "prompt-loader.cuh"
#include "prompt-loop.cuh"

template <int head_size>
struct prompt_f16_shape {
    static constexpr int d = head_size;

    using part_pair = float2;

    // With heads of 256 the sums take half of the registers, which leaves room neither for Q nor for more logits.
    static constexpr bool q_is_shared = d > 128;

    static constexpr int n        = q_is_shared ? 64 : 128;
    static constexpr int parts    = q_is_shared ? 2 : 1; // of the sums, one for each wgmma
    static constexpr int k_stages = q_is_shared ? 2 : 3;
    static constexpr int v_stages = 3;

    static constexpr int producer_registers = 40;

    static constexpr int panel_bytes   = n*PROMPT_RUN;
    static constexpr int tile_bytes    = n*d*sizeof(half);
    static constexpr int v_offset      = k_stages*tile_bytes;
    static constexpr int q_offset      = v_offset + v_stages*tile_bytes;
    static constexpr int nbytes_shared = q_offset + (q_is_shared ? PROMPT_QUERIES*d*sizeof(half) : 0);
};

#ifdef SM90_AVAILABLE

// The product of the weights and V.
template <typename Shape>
struct prompt_values : Shape {
    using Shape::n;
    using Shape::panel_bytes;
    using Shape::tile_bytes;

    const ggml_cuda_wgmma_matrix tiles;

    uint32_t weights[n/16][4];

    __device__ __forceinline__ explicit prompt_values(const char * shared) : tiles(shared) {}

    // Of logits 2*i and 2*i + 1.
    __device__ __forceinline__ uint32_t & pair(const int i) { return weights[i/4][i % 4]; }

    template <int parts, int m>
    __device__ __forceinline__ void multiply_v(float (&sums)[parts][m], const int stage) const {
        const uint64_t v = tiles.at(Shape::v_offset + stage*tile_bytes) + ggml_cuda_wgmma_leading(panel_bytes);
#pragma unroll
        for (int i = 0; i < n/16; ++i) {
#pragma unroll
            for (int part = 0; part < parts; ++part) {
                const uint64_t b = v + ggml_cuda_wgmma_offset(part*tile_bytes/parts + 16*i*PROMPT_RUN);
                ggml_cuda_wgmma_f16</*adds =*/ true, /*transposed =*/ true>(sums[part], weights[i], b);
            }
        }
    }
};

template <int d>
struct prompt_f16 : prompt_values<prompt_f16_shape<d>> {
    using shape  = prompt_f16_shape<d>;
    using loader = prompt_loader<shape>;

    using shape::n;
    using shape::panel_bytes;
    using shape::tile_bytes;
    using prompt_values<shape>::tiles;

    static constexpr bool  takes_turns = false;  // which gain nothing here
    static constexpr float guess_limit = 256.0f; // so that F16 holds each weight

    const int q_offset;

    uint32_t q[d/16][4];

    __device__ __forceinline__ prompt_f16(const prompt_args & args, const prompt_maps &, const prompt_work & work, char * shared, const int self) :
            prompt_values<shape>(shared), q_offset(shape::q_offset + self*64*d*sizeof(half)) {
#pragma unroll
        for (int r = 0; r < 2; ++r) {
            const prompt_query query(args, work, r);
            const float2 *     pairs = (const float2 *) args.q.row(query.token, query.head, work.slice) + threadIdx.x % 4;
#pragma unroll
            for (int i = 0; i < d/8; ++i) {
                const float2 pair = pairs[4*i];
                q[i/2][i % 2*2 + r] = prompt_pack(pair.x, pair.y);
            }
        }
        if constexpr (shape::q_is_shared) {
            const int row = threadIdx.x % PROMPT_WARPGROUP/WARP_SIZE*16 + threadIdx.x % WARP_SIZE/4;
#pragma unroll
            for (int i = 0; i < d/8; ++i) {
#pragma unroll
                for (int r = 0; r < 2; ++r) {
                    char * run = shared + q_offset + (i/8*64 + row + 8*r)*PROMPT_RUN;
                    ((uint32_t *) run)[(i ^ row) % 8*4 + threadIdx.x % 4] = q[i/2][i % 2*2 + r];
                }
            }
            ggml_cuda_fence_async_proxy();
        }
    }

    template <bool adds>
    __device__ __forceinline__ void multiply_channels(float (&s)[n/2], const uint64_t queries, const uint64_t k, const int i) const {
        const uint64_t b = k + ggml_cuda_wgmma_offset(i/4*panel_bytes + i % 4*32);
        if constexpr (shape::q_is_shared) {
            ggml_cuda_wgmma_f16<adds>(s, queries + ggml_cuda_wgmma_offset(i/4*64*PROMPT_RUN + i % 4*32), b);
        } else {
            ggml_cuda_wgmma_f16<adds, /*transposed =*/ false>(s, q[i], b);
        }
    }

    __device__ __forceinline__ void multiply_k(float (&s)[n/2], const int stage) const {
        // Or the operands of all channels would be kept in registers from step to step.
        int offset = q_offset;
        ggml_cuda_pin(offset);

        const uint64_t queries = tiles.at(offset);
        const uint64_t k       = tiles.at(stage*tile_bytes);

        multiply_channels<false>(s, queries, k, 0);
#pragma unroll
        for (int i = 1; i < d/16; ++i) {
            multiply_channels<true>(s, queries, k, i);
        }
    }

    __device__ __forceinline__ void load_steps(int /*stage*/)   const {}
    __device__ __forceinline__ void finish_k(float (&s)[n/2]) const { ggml_cuda_wgmma_settle(s); }

    __device__ __forceinline__ float product(const float (&s)[n/2], const int i) const { return s[i]; }
    __device__ __forceinline__ float step(int /*i*/)                             const { return 1.0f; }

    __device__ __forceinline__ float2 scale(const prompt_args & args) const { return make_float2(args.scale, args.scale); }

    // What is taken from the logits in base 2, given the largest, and the weight of what remains.
    static __device__ __forceinline__ float origin(const float largest) { return largest; }
    static __device__ __forceinline__ float weight(const float logit)   { return exp2f(logit); }

    // Makes the weights with the old maximum, and leaves the products as they are. It waits before it replaces the last tile's.
    template <typename Wait>
    __device__ __forceinline__ void guess(const prompt_softmax<n> & softmax, const float (&s)[n/2], const prompt_args & args, float (&added)[2], const Wait & wait) {
        const auto weights = [&](const int i) {
            const float low  = weight(fmaf(s[2*i],     args.scale*PROMPT_LOG2_E, -softmax.maximum[i % 2]));
            const float high = weight(fmaf(s[2*i + 1], args.scale*PROMPT_LOG2_E, -softmax.maximum[i % 2]));

            added[i % 2] += low + high;
            return make_float2(low, high);
        };

        constexpr int early_pairs = n/4*3/8; // as many as the registers have room for

        float2 early[early_pairs];
#pragma unroll
        for (int i = 0; i < early_pairs; ++i) {
            early[i] = weights(i);
            ggml_cuda_pin(early[i].x);
            ggml_cuda_pin(early[i].y);
        }
        wait();
#pragma unroll
        for (int i = 0; i < n/4; ++i) {
            const float2 pair = i < early_pairs ? early[i] : weights(i);
            this->pair(i) = prompt_pack(pair.x, pair.y);
        }
    }

    // Every tile is multiplied by V.
    __device__ __forceinline__ bool is_faint(const prompt_softmax<n> &, const float (&)[2]) const { return false; }
    __device__ __forceinline__ bool skips(bool /*is_faint*/)                                const { return false; }
};

#endif // SM90_AVAILABLE
