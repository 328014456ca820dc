#pragma once

// Selection and sorting by one block, whose size is a multiple of the warp's.

#include "rank-key.cuh"
#include "row-tile.cuh"

static constexpr int TOP_K_MAX_THREADS = 1024;
static constexpr int TOP_K_DIGIT_BITS  = 8;
static constexpr int TOP_K_BINS        = 1 << TOP_K_DIGIT_BITS;
static constexpr int TOP_K_RUN         = 32; // up to here, counting ranks is quicker than merging

template <int groups>
using top_k_tile = ggml_cuda_tile<groups, uint32_t>;

// The best keys are those whose bits from shift on exceed prefix, and the first few of those that equal it.
struct top_k_cut {
    uint32_t prefix;
    int      shift;
    int      ties;    // how many of the equal ones are taken
    bool     all_tie; // whether that is all of them
};

struct top_k_shared {
    int       bins[TOP_K_BINS]; // zero between passes
    uint32_t  warp_counts[TOP_K_MAX_THREADS/WARP_SIZE];
    top_k_cut cut;

    __device__ __forceinline__ void init() {
        for (int i = threadIdx.x; i < TOP_K_BINS; i += blockDim.x) {
            bins[i] = 0;
        }
        __syncthreads();
    }
};

// Extends the cut by the digit whose bin holds the last key that is taken, and clears the bins. For one warp.
static __device__ __forceinline__ void top_k_narrow(top_k_shared & shared, const top_k_cut & cut) {
    constexpr int warp_size = ggml_cuda_get_physical_warp_size();
    constexpr int lane_bins = TOP_K_BINS/warp_size;

    const int highest = TOP_K_BINS - 1 - threadIdx.x*lane_bins;

    int counts[lane_bins];
    int sum = 0;
#pragma unroll
    for (int j = 0; j < lane_bins; ++j) {
        counts[j] = shared.bins[highest - j];
        sum      += counts[j];
        shared.bins[highest - j] = 0;
    }

    int wanted = cut.ties - (warp_prefix_inclusive_sum<int, warp_size>(sum) - sum);
#pragma unroll
    for (int j = 0; j < lane_bins; ++j) {
        if (wanted > 0 && wanted <= counts[j]) {
            shared.cut = {cut.prefix << TOP_K_DIGIT_BITS | (highest - j), cut.shift - TOP_K_DIGIT_BITS, wanted, wanted == counts[j]};
        }
        wanted -= counts[j];
    }
}

// Finds the k best of n values, the earlier one among equals, and calls emit(slot, key, position) for each, with slots in the order of the positions.
// load(values, tile) gets a thread's values or keys. Resident ones fit in one tile and are loaded once; others are loaded in each pass.
// It ends with a barrier, so all threads see what emit wrote.
template <int groups, bool resident, typename Four, typename Load, typename Emit>
static __device__ __forceinline__ void top_k_select(top_k_shared & shared, const uint32_t n, const int k, const Load & load, const Emit & emit) {
    constexpr int warp_size = ggml_cuda_get_physical_warp_size();
    static_assert(4*groups <= 32 && 4*groups*TOP_K_MAX_THREADS <= 0xffff, "a thread's masks have 32 bits, and a tile's counts 16");

    const uint32_t tile = resident ? 1 : 4*groups*blockDim.x;
    const uint32_t end  = resident ? 1 : n;
    const int      warp = threadIdx.x/warp_size;
    const int      lane = threadIdx.x % warp_size;

    uint32_t keys[groups][4];
    const auto fetch = [&](const uint32_t start) {
        Four values[groups];
        load(values, top_k_tile<groups>(start, /*whole_warps =*/ true));
#pragma unroll
        for (int g = 0; g < groups; ++g) {
            const uint4 four = rank_key(values[g]);
            keys[g][0] = four.x;
            keys[g][1] = four.y;
            keys[g][2] = four.z;
            keys[g][3] = four.w;
        }
    };
    if constexpr (resident) {
        fetch(0);
    }

    top_k_cut cut = {0, 32, k, false};
    do {
        const int      shift = cut.shift - TOP_K_DIGIT_BITS;
        const uint32_t first = cut.prefix << TOP_K_DIGIT_BITS;

        for (uint32_t start = 0; start < end; start += tile) {
            if constexpr (!resident) {
                fetch(start);
            }
#pragma unroll
            for (int i = 0; i < 4*groups; ++i) {
                if (const uint32_t bin = (keys[i/4][i % 4] >> shift) - first; bin < TOP_K_BINS) {
                    atomicAdd(&shared.bins[bin], 1);
                }
            }
        }
        __syncthreads();
        if (warp == 0) {
            top_k_narrow(shared, cut);
        }
        __syncthreads();
        cut = shared.cut;
    } while (cut.shift > 0 && !cut.all_tie);

    int better = 0; // in earlier tiles
    int equal  = 0;
    for (uint32_t start = 0; start < end; start += tile) {
        if constexpr (!resident) {
            fetch(start);
        }
        uint32_t is_better = 0;
        uint32_t is_equal  = 0;
#pragma unroll
        for (int i = 0; i < 4*groups; ++i) {
            is_better |= keys[i/4][i % 4] >> cut.shift >  cut.prefix ? 1u << i : 0;
            is_equal  |= keys[i/4][i % 4] >> cut.shift == cut.prefix ? 1u << i : 0;
        }
        // Better keys count in the high half, and equal ones in the low half.
        const auto tally = [&](const uint32_t mask) -> uint32_t { return (uint32_t) __popc(is_better & mask) << 16 | __popc(is_equal & mask); };

        const uint32_t of_warp = warp_reduce_sum<warp_size>((int) tally(~0u));
        if (lane == 0) {
            shared.warp_counts[warp] = of_warp;
        }
        __syncthreads();

        const uint32_t of_lane = lane < (int) blockDim.x/warp_size ? shared.warp_counts[lane] : 0;
        const uint32_t of_tile = warp_reduce_sum<warp_size>((int) of_lane);
        uint32_t       earlier = warp_reduce_sum<warp_size>((int) (lane < warp ? of_lane : 0));
#pragma unroll
        for (int g = 0; g < groups; ++g) {
            const uint32_t own = tally(0xfu << 4*g);
            if (!ggml_cuda_any(own)) {
                continue;
            }
            const uint32_t inclusive = warp_prefix_inclusive_sum<uint32_t, warp_size>(own);

            for (uint32_t rest = (is_better | is_equal) >> 4*g & 0xf; rest != 0; rest &= rest - 1) {
                const int      j      = __ffs(rest) - 1;
                const uint32_t before = earlier + inclusive - own + tally(((1u << j) - 1) << 4*g);
                const int      ties   = equal + (before & 0xffff);

                if (ties < cut.ties || is_better >> (4*g + j) & 1) {
                    const uint32_t key = j == 0 ? keys[g][0] : j == 1 ? keys[g][1] : j == 2 ? keys[g][2] : keys[g][3];
                    emit(better + (before >> 16) + min(ties, cut.ties), key, top_k_tile<groups>(start, /*whole_warps =*/ true)(g) + j);
                }
            }
            earlier += ggml_cuda_shfl(inclusive, warp_size - 1);
        }
        better += of_tile >> 16;
        equal   = min(equal + (int) (of_tile & 0xffff), cut.ties);
        __syncthreads();
    }
}

// Sorts k distinct entries, best first, between two buffers. Returns the one that has the result.
static __device__ __forceinline__ const rank_entry * top_k_sort(rank_entry * from, rank_entry * to, const int k) {
    for (int i = threadIdx.x; i < k; i += blockDim.x) {
        const rank_entry entry = from[i];
        const int        first = i - i % TOP_K_RUN;

        int rank = first;
#pragma unroll 8
        for (int j = first; j < min(first + TOP_K_RUN, k); ++j) {
            rank += from[j] > entry;
        }
        to[rank] = entry;
    }
    __syncthreads();

    // An entry's place in a pair of runs is its place in its own, plus the number of better ones in the other.
    for (int run = TOP_K_RUN; run < k; run *= 2) {
        rank_entry * sorted = to;
        to   = from;
        from = sorted;

        for (int i = threadIdx.x; i < k; i += blockDim.x) {
            const rank_entry entry  = from[i];
            const int        other  = (i & -run) ^ run;
            const int        length = min(k - other, run);

            int better = 0;
            for (int step = run; step > 0; step /= 2) {
                better += better + step <= length && from[other + better + step - 1] > entry ? step : 0;
            }
            to[(i & ~run) + better] = entry;
        }
        __syncthreads();
    }
    return to;
}
