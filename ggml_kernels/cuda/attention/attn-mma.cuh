#pragma once

// One split of attention on tensor cores, for up to eight query heads. It needs Ampere.
//
// Each warp streams 16 rows of K and V at a time through its own ring in shared memory, so the loop has no barrier.
// The logits come out of Q K^T in the layout in which V^T P^T takes its weights, and never leave their registers.
// The order of the channels in a product is free, so a lane works on whole vectors of a row, and nothing is transposed in memory.

#include "attn-partials.cuh"
#include "ggml-cuda/device/copy-async.cuh"
#include "ggml-cuda/mma.cuh"

// Of a warp's lanes, four adjacent ones are a quad. In the products:
using attn_mma_a = ggml_cuda_mma::tile<16, 8, half2>; // x[0] and x[2] are two pairs of row `quad`, x[1] and x[3] the same of row `quad` + 8
using attn_mma_b = ggml_cuda_mma::tile< 8, 8, half2>; // the two pairs of column `quad`
using attn_mma_d = ggml_cuda_mma::tile<16, 8, float>; // x[0] and x[1] are adjacent columns of row `quad`, x[2] and x[3] of row `quad` + 8

#ifdef AMPERE_MMA_AVAILABLE

static constexpr int ATTN_PAIRS = ATTN_VEC/2;

static __device__ __forceinline__ half2 attn_pair_of(const uint32_t bits) {
    half2 pair;
    memcpy((void *) &pair, &bits, sizeof(pair));
    return pair;
}

static __device__ __forceinline__ void attn_pairs(half2 (&x)[ATTN_PAIRS], const attn_vec<GGML_TYPE_F16> & vec) {
    x[0] = attn_pair_of(vec.bits.x);
    x[1] = attn_pair_of(vec.bits.y);
    x[2] = attn_pair_of(vec.bits.z);
    x[3] = attn_pair_of(vec.bits.w);
}

// An unsigned byte under 0x64 is that much more than 1024 in F16.
static __device__ __forceinline__ void attn_pairs(half2 (&x)[ATTN_PAIRS], const attn_vec<GGML_TYPE_Q8_0> & vec) {
#pragma unroll
    for (int j = 0; j < ATTN_PAIRS; ++j) {
        const half2 biased = attn_pair_of(__byte_perm(vec.pairs[j] ^ 0x8080, 0x64, 0x4140));
        x[j] = __hmul2(__hsub2(biased, attn_pair_of(0x64806480)), attn_pair_of(vec.scale*0x10001u));
    }
}

// Two values as F16, or what that rounding loses. Queries enter the products as both, in room that would be padding.
static __device__ __forceinline__ half2 attn_split_pair(const float a, const float b, const bool rest) {
    const half2 rounded = __floats2half2_rn(a, b);
    return rest ? __floats2half2_rn(a - __low2float(rounded), b - __high2float(rounded)) : rounded;
}

#endif // AMPERE_MMA_AVAILABLE

static constexpr int ATTN_MMA_HEADS      = 8;
static constexpr int ATTN_MMA_RING_BYTES = 17*1024; // of a warp, so that three blocks fit on an SM of Hopper

// What rows that lie end to end are aligned to.
static constexpr __host__ __device__ int attn_mma_alignment(const int nbytes_row) {
    return nbytes_row % 16 == 0 ? 16 : nbytes_row % 8 == 0 ? 8 : 4;
}

template <ggml_type type, int d>
struct attn_mma_engine {
    static constexpr ggml_type row_type = type;

    static constexpr int head_size  = d;
    static constexpr int heads      = ATTN_MMA_HEADS;
    static constexpr int warps      = ATTN_THREADS/WARP_SIZE;
    static constexpr int rows       = 16; // of a stage
    static constexpr int nbytes_row = type == GGML_TYPE_F16 ? d*sizeof(half) : d/QK8_0*sizeof(block_q8_0);

    // Only copies of 16 aligned bytes bypass L1, so a row of q8_0 comes with some of its neighbours, and starts at a skew.
    static constexpr int max_skew = 16 - attn_mma_alignment(nbytes_row);
    static constexpr int span     = GGML_PAD(nbytes_row + max_skew, 16);

    // A row of K and its row of V lie side by side. The padding spreads the vectors that a warp reads over the banks.
    static constexpr int stride = 2*span + 16;
    static constexpr int stages = ATTN_MMA_RING_BYTES/(rows*stride) < 4 ? ATTN_MMA_RING_BYTES/(rows*stride) : 4;

    static constexpr size_t nbytes_ring   = stages*rows*stride; // of a warp
    static constexpr size_t nbytes_shared = warps*nbytes_ring;

    // What a warp leaves for a head. It takes the place of the rings.
    struct alignas(16) part {
        float results[d];
        float maximum;
        float sum;
    };
    static_assert(heads*sizeof(part) <= nbytes_ring, "the parts do not fit");

    template <typename Kernel, typename... Args>
    static void launch(const Kernel kernel, const int blocks, cudaStream_t stream, const Args &... args) {
        ggml_cuda_share_sm(kernel, nbytes_shared);
        ggml_cuda_launch(kernel, {dim3(blocks), dim3(ATTN_THREADS), nbytes_shared, stream}, args...);
    }

#ifdef AMPERE_MMA_AVAILABLE
    // The vectors of Q and K that the lane at this place in its quad multiplies.
    static __device__ __forceinline__ int key_vec(const int i, const int place) {
        return i/2*8 + 2*place + i % 2;
    }

    static __device__ __forceinline__ void load_pairs(half2 (&x)[ATTN_PAIRS], const char * row, const int i) {
        attn_vec<type> vec;
        vec.load(row, i);
        attn_pairs(x, vec);
    }

    static __device__ __forceinline__ int skew(const char * row) {
        return max_skew > 0 ? (uintptr_t) row % 16 : 0;
    }

    // What lane r keeps of row r of a stage.
    struct row_info {
        float bias;
        int   skews; // of the key, and above 16 of the value

        __device__ __forceinline__ int skews_of(const int r) const {
            return max_skew > 0 ? ggml_cuda_shfl(skews, r) : 0;
        }
    };

    // Lane r names row r of the stage, and eight lanes copy it. A stage with no row is neither filled nor read.
    static __device__ __forceinline__ row_info fill(char * stage, const attn_attend_args & args, const attn_group & group, const attn_entry & own) {
        const int lane = threadIdx.x % WARP_SIZE;

        const auto row_in = [&](const attn_rows & x, const int row) { return x.row(max(row, 0), group.i2, group.i3); };

        if (ggml_cuda_any(own.row >= 0)) {
#pragma unroll
            for (int first = 0; first < rows; first += WARP_SIZE/8) {
                const int row = ggml_cuda_shfl(own.row, first + lane/8);

                const auto copy = [&](char * dst, const char * src) {
#pragma unroll
                    for (int i = 0; i < span; i += 8*16) {
                        if (const int at = i + lane % 8*16; i + 8*16 <= nbytes_row || at < skew(src) + nbytes_row) {
                            ggml_cuda_copy_async(dst + at, src - skew(src) + at, row >= 0);
                        }
                    }
                };
                copy(stage + (first + lane/8)*stride,        row_in(args.k, row));
                copy(stage + (first + lane/8)*stride + span, row_in(args.v, row));
            }
        }
        cp_async_commit_group();

        return {own.bias, skew(row_in(args.k, own.row)) + 16*skew(row_in(args.v, own.row))};
    }

    // What a lane holds of its warp's softmax.
    struct state {
        attn_mma_a queries[d/32][2];          // of head `quad`
        attn_mma_d results[d/64][ATTN_PAIRS]; // a pair of channels of vector `quad` + 8*i, for heads 2*place and the next
        float      maximum = ATTN_NO_LOGIT;   // of head `quad`
        float      sum     = 0.0f;            // of that, over the lane's own rows

        template <bool is_aligned_f32>
        __device__ __forceinline__ void load_queries(const attn_attend_args & args, const attn_share & share) {
            const int    quad  = threadIdx.x % WARP_SIZE/4;
            const char * query = args.query(share, min(quad, share.n_heads - 1));
#pragma unroll
            for (int i = 0; i < d/32; ++i) {
                const int vec = key_vec(i, threadIdx.x % 4);

                float x[ATTN_VEC];
                if constexpr (is_aligned_f32) {
                    attn_vec<GGML_TYPE_F32> stored;
                    stored.load(query, vec);
                    stored.unpack(x);
                } else {
#pragma unroll
                    for (int c = 0; c < ATTN_VEC; ++c) {
                        x[c] = args.q.value(query, vec*ATTN_VEC + c);
                    }
                }
#pragma unroll
                for (int j = 0; j < ATTN_PAIRS; ++j) {
                    queries[i][j/2].x[2*(j % 2)]     = attn_split_pair(args.scale*x[2*j], args.scale*x[2*j + 1], false);
                    queries[i][j/2].x[2*(j % 2) + 1] = attn_split_pair(args.scale*x[2*j], args.scale*x[2*j + 1], true);
                }
            }
        }

        template <typename Cap>
        __device__ __forceinline__ void add(const char * stage, const row_info & own, const Cap & cap) {
            const int quad  = threadIdx.x % WARP_SIZE/4;
            const int place = threadIdx.x % 4;

            const auto own_row = [&](const int r) { return r/2*8 + 2*place + r % 2; };

            const char * keys[2];
            const char * values[4];
#pragma unroll
            for (int r = 0; r < 2; ++r) {
                keys[r] = stage + (8*r + quad)*stride + own.skews_of(8*r + quad) % 16;
            }
#pragma unroll
            for (int r = 0; r < 4; ++r) {
                values[r] = stage + own_row(r)*stride + span + own.skews_of(own_row(r))/16;
            }

            attn_mma_d products[2];
#pragma unroll
            for (int i = 0; i < 2*d/32; ++i) {
                half2 key[ATTN_PAIRS];
                load_pairs(key, keys[i % 2], key_vec(i/2, place));
                ggml_cuda_mma::mma(products[i % 2], queries[i/2][0], attn_mma_b{{key[0], key[1]}});
                ggml_cuda_mma::mma(products[i % 2], queries[i/2][1], attn_mma_b{{key[2], key[3]}});
            }

            float weights[4];
            float larger = maximum;
#pragma unroll
            for (int r = 0; r < 4; ++r) {
                weights[r] = cap(products[r/2].x[r % 2] + products[r/2].x[r % 2 + 2]) + ggml_cuda_shfl(own.bias, own_row(r));
                larger     = fmaxf(larger, weights[r]);
            }
            larger = fmaxf(larger, ggml_cuda_shfl_xor(larger, 1));
            larger = fmaxf(larger, ggml_cuda_shfl_xor(larger, 2));

            if (ggml_cuda_any(larger > maximum)) {
                const float shrink     = expf(maximum - larger);
                const float shrinks[2] = {ggml_cuda_shfl(shrink, 8*place), ggml_cuda_shfl(shrink, 8*place + 4)};

                maximum = larger;
                sum    *= shrink;
#pragma unroll
                for (int i = 0; i < d/4; ++i) {
                    results[i/16][i/4 % 4].x[i % 4] *= shrinks[i % 2];
                }
            }

#pragma unroll
            for (int r = 0; r < 4; ++r) {
                weights[r] = expf(weights[r] - maximum);
                sum       += weights[r];
            }
            const attn_mma_b p = {{__floats2half2_rn(weights[0], weights[1]), __floats2half2_rn(weights[2], weights[3])}};

#pragma unroll
            for (int i = 0; i < d/64; ++i) {
                half2 v[4][ATTN_PAIRS];
#pragma unroll
                for (int r = 0; r < 4; ++r) {
                    load_pairs(v[r], values[r], 8*i + quad);
                }
#pragma unroll
                for (int j = 0; j < ATTN_PAIRS; ++j) {
                    const attn_mma_a a = {{
                        __lows2half2(v[0][j], v[1][j]), __highs2half2(v[0][j], v[1][j]),
                        __lows2half2(v[2][j], v[3][j]), __highs2half2(v[2][j], v[3][j]),
                    }};
                    ggml_cuda_mma::mma(results[i][j], a, p);
                }
            }
        }
    };

    // The warp's first entry. Its later stages follow at a distance of stage_step.
    static __device__ __forceinline__ int first_entry(const attn_share & share, const int n_warps) {
        return (share.split*n_warps + threadIdx.x/WARP_SIZE)*rows;
    }

    static __device__ __forceinline__ int stage_step(const attn_share & share, const int n_warps) {
        return share.n_splits*n_warps*rows;
    }

    // One split of a softmax of n_entries entries. entry_of gives each, or what converts to it, and cap makes a logit of a scaled product.
    // Returns the parts in shared memory, as [warp][head], which may be read after a barrier.
    template <bool is_aligned_f32, typename EntryOf, typename Cap>
    static __device__ __forceinline__ part * accumulate(
            const attn_attend_args & args, const attn_share & share, const int n_warps, const int n_entries, const EntryOf & entry_of, const Cap & cap) {
        extern __shared__ uint4 attn_rings[];

        const int warp = threadIdx.x/WARP_SIZE;
        const int lane = threadIdx.x % WARP_SIZE;
        const int step = stage_step(share, n_warps);

        char * ring  = (char *) attn_rings + warp*nbytes_ring;
        int    entry = first_entry(share, n_warps);

        using found = decltype(entry_of(0));

        const auto look_up = [&](const int first) { return first + lane % rows < n_entries ? entry_of(first + lane % rows) : found{}; };

        found first_entries[stages];
#pragma unroll
        for (int s = 0; s < stages; ++s) {
            first_entries[s] = look_up(entry + s*step);
        }
        row_info infos[stages]; // of the stages in the ring, the oldest first
#pragma unroll
        for (int s = 0; s < stages; ++s) {
            infos[s] = fill(ring + s*rows*stride, args, share.group, first_entries[s]);
        }

        state own;
        own.template load_queries<is_aligned_f32>(args, share);

        for (int stage = 0; entry < n_entries; entry += step, stage = stage + 1 < stages ? stage + 1 : 0) {
            const found next = look_up(entry + stages*step);

            cp_async_wait_group<stages - 1>();
            ggml_cuda_syncwarp();
            if (ggml_cuda_any(infos[0].bias != -INFINITY)) {
                own.add(ring + stage*rows*stride, infos[0], cap);
            }
            ggml_cuda_syncwarp();

#pragma unroll
            for (int s = 1; s < stages; ++s) {
                infos[s - 1] = infos[s];
            }
            infos[stages - 1] = fill(ring + stage*rows*stride, args, share.group, next);
        }
        __syncthreads();

        part * parts = (part *) attn_rings;

        own.sum += ggml_cuda_shfl_xor(own.sum, 1);
        own.sum += ggml_cuda_shfl_xor(own.sum, 2);
        if (lane % 4 == 0 && lane/4 < share.n_heads) {
            parts[warp*share.n_heads + lane/4].maximum = own.maximum;
            parts[warp*share.n_heads + lane/4].sum     = own.sum;
        }
#pragma unroll
        for (int h = 0; h < 2; ++h) {
            if (const int head = 2*(lane % 4) + h; head < share.n_heads) {
                float4 * results = (float4 *) parts[warp*share.n_heads + head].results + 2*(lane/4);
#pragma unroll
                for (int i = 0; i < d/32; ++i) {
                    const attn_mma_d & low  = own.results[i/2][i % 2*2];
                    const attn_mma_d & high = own.results[i/2][i % 2*2 + 1];

                    results[i/2*16 + i % 2] = make_float4(low.x[h], low.x[h + 2], high.x[h], high.x[h + 2]);
                }
            }
        }
        return parts;
    }
#endif // AMPERE_MMA_AVAILABLE

    // The same in a block of ATTN_THREADS, left as partial result `index`.
    template <typename EntryOf>
    static __device__ __forceinline__ void attend(
            const attn_attend_args & args, const attn_share & share, const int index, const int n_entries, const EntryOf & entry_of) {
#ifdef AMPERE_MMA_AVAILABLE
        const part * parts = accumulate<false>(args, share, warps, n_entries, entry_of, [](const float product) { return product; });

        attn_store_partial(args, share, index, warps, [&](const int h, const int w, const int c) {
            const part & p = parts[w*share.n_heads + h];
            return attn_softmax{p.maximum, p.sum, p.results[c]};
        });
#else
        GGML_UNUSED_VARS(args, share, index, n_entries, entry_of);
        NO_DEVICE_CODE;
#endif // AMPERE_MMA_AVAILABLE
    }
};

// Whether the GPU and the head sizes suit the kernels for tensor cores.
static bool attn_mma_fits(const int cc, const attn_rows & k, const attn_rows & v) {
    return ampere_mma_available(cc) && (k.n == 64 || k.n == 128 || k.n == 256) && v.n == k.n;
}

// Calls f with such a head size as a constant.
template <int d = 64, typename F>
static void attn_with_head_size(const int head_size, const F & f) {
    if constexpr (d < ATTN_MAX_HEAD) {
        if (head_size > d) {
            return attn_with_head_size<2*d>(head_size, f);
        }
    }
    f(std::integral_constant<int, d>());
}

static bool attn_mma_takes(const int cc, const attn_rows & k, const attn_rows & v) {
    const auto is_aligned = [](const attn_rows & x) {
        return ((uintptr_t) x.data | x.nb1 | x.nb2 | x.nb3) % attn_mma_alignment(ggml_row_size(x.type, x.n)) == 0;
    };
    return attn_mma_fits(cc, k, v) && (k.type == GGML_TYPE_F16 || k.type == GGML_TYPE_Q8_0) && v.type == k.type && is_aligned(k) && is_aligned(v);
}

// Calls f with the engine for rows that attn_mma_takes.
template <typename F>
static void attn_with_mma_engine(const attn_rows & k, const F & f) {
    attn_with_head_size(k.n, [&](auto d) {
        if (k.type == GGML_TYPE_F16) {
            f(attn_mma_engine<GGML_TYPE_F16, decltype(d)::value>());
        } else {
            f(attn_mma_engine<GGML_TYPE_Q8_0, decltype(d)::value>());
        }
    });
}
