#pragma once

// The engine whose logits are products of 8-bit codes. V is that of the exact one.
//
// Exponentials would bound it. So a weight is 2^x at whole x and linear in between, which makes its bits in F16 a linear function of a product.
// A positive integer is also a subnormal float, so one multiply-add takes a product to those bits.

#include "attn-codes.cuh"
#include "ggml-cuda/attention/attn-mma.cuh"
#include "ggml-cuda/device/wgmma-int8.cuh"

#ifdef SM90_AVAILABLE

template <int d>
struct attn_int8 : prompt_values<attn_codes_shape<d>> {
    using shape = attn_codes_shape<d>;

    using shape::n;
    using shape::runs;

    static constexpr bool takes_turns = true;

    // The largest weight starts near 2^8, so F16 has room above it, and below it for a long cache.
    static constexpr float headroom    = 8.0f;
    static constexpr float guess_limit = 32768.0f;

    // Products start from this, and so stay above zero and below 2^23. The tensor cores set it, but for heads that keep them busy.
    static constexpr int lift = d <= 128 ? ggml_cuda_wgmma_filler::value : 1 << 22;
    static_assert(d*127*127 <= lift);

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

    const float *                                   steps;
    const ggml_cuda_wgmma_filler                    filler;
    const ggml_cuda_named_barrier<PROMPT_WARPGROUP> vote;
    const float                                     faint_share;

    uint32_t q[d/32][4];
    float    scales[2];
    float    k_steps[runs];
    int      products[n/2];

    __device__ __forceinline__ attn_int8(const prompt_args & args, const attn_codes & codes, const prompt_work & work, char * shared, const int self) :
            prompt_values<shape>(shared), steps((const float *) (shared + shape::k_bytes) + threadIdx.x % 4*runs),
            filler(shared + shape::filler_offset, threadIdx.x - PROMPT_WARPGROUP), vote{prompt_turns<true>::next_id + self},
            faint_share(GGML_ATTN_ROTATE_FAINT/args.tiles.cache_tiles) {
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

        if constexpr (lift == ggml_cuda_wgmma_filler::value) {
            filler.fill(products);
        } else {
#pragma unroll
            for (int & product : products) {
                product = lift;
            }
            ggml_cuda_wgmma_settle(products);
            ggml_cuda_wgmma_fence();
        }
#pragma unroll
        for (int i = 0; i < d/32; ++i) {
            ggml_cuda_wgmma_int8(products, q[i], k + ggml_cuda_wgmma_offset(i/4*shape::panel_bytes + i % 4*32));
        }
    }

    __device__ __forceinline__ void load_steps(const int stage) {
#pragma unroll
        for (int run = 0; run < runs; ++run) {
            k_steps[run] = steps[stage*(shape::k_stride/sizeof(float)) + run];
        }
    }

    __device__ __forceinline__ void finish_k(float (&)[n/2]) { ggml_cuda_wgmma_settle(products); }

    __device__ __forceinline__ float product(const float (&)[n/2], const int i) const { return products[i] - lift; }
    __device__ __forceinline__ float step(const int i)                          const { return k_steps[i/(n/2/runs)]; }

    __device__ __forceinline__ float2 scale(const prompt_args &) const { return make_float2(scales[0], scales[1]); }

    // It is whole, so that it scales all weights alike.
    static __device__ __forceinline__ float origin(const float largest) { return ceilf(largest) - headroom; }
    static __device__ __forceinline__ float weight(const float logit)   { return __int_as_float(__float2uint_rn(fmaf(logit, 0x1p23f, 127*0x1p23f))); }

    template <typename Wait>
    __device__ __forceinline__ void guess(const prompt_softmax<n> & softmax, const float (&)[n/2], const prompt_args &, float (&added)[2], const Wait & wait) {
        constexpr float octave = 1024.0f; // in the bits of F16
        constexpr float bias   = 15.0f;

        float slopes[runs][2], intercepts[runs][2];
#pragma unroll
        for (int run = 0; run < runs; ++run) {
#pragma unroll
            for (int r = 0; r < 2; ++r) {
                slopes[run][r]     = octave*PROMPT_LOG2_E*scales[r]*k_steps[run];
                intercepts[run][r] = __fmaf_ieee_rn(fmaf(-lift, slopes[run][r], octave*(bias - softmax.maximum[r])), 0x1p-149f, 0.0f);
            }
        }
        const auto bits = [&](const int i) {
            const int run = i/(n/2/runs);
            return __float_as_int(__fmaf_ieee_rn(__int_as_float(products[i]), slopes[run][i/2 % 2], intercepts[run][i/2 % 2]));
        };

        constexpr int n_early = d <= 128 ? 20 : 2; // as many as the registers have room for

        int early[n_early];
#pragma unroll
        for (int i = 0; i < n_early; ++i) {
            early[i] = bits(i);
            ggml_cuda_pin(early[i]);
        }
        wait();

        // Saturation turns what is too small into -0, and what is too large into NaN, which fails the guess.
        half2 sums[2];
#pragma unroll
        for (int i = 0; i < n/4; ++i) {
            this->pair(i) = 2*i < n_early ? ggml_cuda_pack_int16(early[2*i], early[2*i + 1]) : ggml_cuda_pack_int16(bits(2*i), bits(2*i + 1));
            sums[i % 2]   = i < 2 ? attn_pair_of(this->pair(i)) : __hadd2(sums[i % 2], attn_pair_of(this->pair(i)));
        }
#pragma unroll
        for (int r = 0; r < 2; ++r) {
            added[r] = __low2float(sums[r]) + __high2float(sums[r]);
        }
    }

    // Whether the tile has less than its share of a query's weight so far. Of a quad's lanes, two judge each of its queries.
    __device__ __forceinline__ bool is_faint(const prompt_softmax<n> & softmax, const float (&added)[2]) const {
        const float first  = added[0] - faint_share*softmax.sum[0];
        const float second = added[1] - faint_share*softmax.sum[1];
        const bool  is_odd = threadIdx.x % 2;
        const float excess = (is_odd ? second : first) + ggml_cuda_shfl_xor(is_odd ? first : second, 1, WARP_SIZE);

        return excess + ggml_cuda_shfl_xor(excess, 2, WARP_SIZE) < 0.0f;
    }

    __device__ __forceinline__ bool skips(const bool is_faint) const { return !vote.any(!is_faint); }
};

#endif // SM90_AVAILABLE
