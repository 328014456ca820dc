#pragma once

// The engine whose logits are products of 8-bit codes. V and the weights are those of the exact one.

#include "attn-codes.cuh"
#include "ggml-cuda/device/wgmma-int8.cuh"

#ifdef SM90_AVAILABLE

template <int d>
struct attn_int8 : prompt_values<attn_codes_shape<d>> {
    using shape = attn_codes_shape<d>;

    using shape::n;
    using shape::runs;

    struct loader {
        prompt_loader<shape> values;
        int                  index;

        __device__ __forceinline__ loader(const prompt_args & args, const prompt_work & work, const prompt_tile tile) :
            values(args, work, tile), index(tile.index) {}

        __device__ __forceinline__ void load(const prompt_args & args, const attn_codes & codes, const prompt_work & work, const bool is_v,
                char * shared, const int stage, ggml_cuda_mbarrier & filled) const {
            if (is_v) {
                values.load(args, codes.maps, work, is_v, shared, stage, filled);
            } else if (threadIdx.x % WARP_SIZE != 0) {
                filled.arrive();
            } else {
                const size_t tile = codes.head(args, work.slice, work.head_kv)*args.tiles.cache_tiles + index;

                constexpr int steps_bytes = shape::tile_steps*sizeof(float);

                filled.arrive_expecting(shape::k_bytes + steps_bytes);
                filled.copy(shared + stage*shape::k_stride, codes.k + tile*shape::k_bytes, shape::k_bytes);
                filled.copy(shared + stage*shape::k_stride + shape::k_bytes, (const char *) (codes.k_steps + tile*shape::tile_steps), steps_bytes);
            }
        }
    };

    const float * steps;

    uint32_t q[d/32][4];
    float    scales[2];
    float    k_steps[runs];
    int      products[n/2];

    __device__ __forceinline__ attn_int8(const prompt_args & args, const attn_codes & codes, const prompt_work & work, char * shared, int /*self*/) :
            prompt_values<shape>(shared), steps((const float *) (shared + shape::k_bytes) + threadIdx.x % 4*runs) {
#pragma unroll
        for (int r = 0; r < 2; ++r) {
            const size_t index = codes.head(args, work.slice, work.head_kv)*args.tiles.query_tiles*PROMPT_QUERIES + prompt_query::index(work, r);

            scales[r] = args.scale*codes.q_steps[index];
#pragma unroll
            for (int i = 0; i < d/16; ++i) {
                q[i/2][i % 2*2 + r] = ((const uint32_t *) (codes.q + index*d))[4*i + threadIdx.x % 4];
            }
        }
    }

    __device__ __forceinline__ void multiply_k(float (&)[n/2], const int stage) {
        const uint64_t k = this->tiles.at(stage*shape::k_stride);

        ggml_cuda_wgmma_int8<false>(products, q[0], k);
#pragma unroll
        for (int i = 1; i < d/32; ++i) {
            ggml_cuda_wgmma_int8<true>(products, q[i], k + ggml_cuda_wgmma_offset(i/4*shape::panel_bytes + i % 4*32));
        }
    }

    __device__ __forceinline__ void finish_k(float (&)[n/2], const int stage) {
#pragma unroll
        for (int run = 0; run < runs; ++run) {
            k_steps[run] = steps[stage*(shape::k_stride/sizeof(float)) + run];
        }
        ggml_cuda_wgmma_settle(products);
    }

    __device__ __forceinline__ float product(const float (&)[n/2], const int i) const { return products[i]; }
    __device__ __forceinline__ float step(const int i)                          const { return k_steps[i/(n/2/runs)]; }

    __device__ __forceinline__ float2 scale(const prompt_args &) const { return make_float2(scales[0], scales[1]); }
};

#endif // SM90_AVAILABLE
