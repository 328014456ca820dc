#pragma once

// Selection and sorting by one block, whose size is a multiple of the warp's.

#include "rank-key.cuh"
#include "row-tile.cuh"

static constexpr int TOP_K_MAX_THREADS = 1024;
static constexpr int TOP_K_DIGIT_BITS  = 8;
static constexpr int TOP_K_BINS        = 1 << TOP_K_DIGIT_BITS;
static constexpr int TOP_K_RUN         = 32;   // up to here, counting ranks is quicker than merging
static constexpr int TOP_K_MAX_SORTED  = 1024; // with a larger k the indices come in ascending order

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
    int       bins[TOP_K_BINS]; // zero between sweeps
    int       warp_counts[2][TOP_K_MAX_THREADS/WARP_SIZE];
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

// For a mask with a bit for each of a thread's values: how many are marked before each of its groups, and in the whole tile.
// It has one barrier, and another must come before warp_counts is used again.
template <int groups>
static __device__ __forceinline__ int top_k_count(int (&before)[groups], const uint32_t mask, int * warp_counts) {
    constexpr int warp_size = ggml_cuda_get_physical_warp_size();

    // One scan serves as many groups as have room in a word.
    constexpr int bits   = 4*warp_size < 256 ? 8 : 16;
    constexpr int fields = 32/bits;

    const int warp = threadIdx.x/warp_size;
    const int lane = threadIdx.x % warp_size;

    int of_warp = 0;
#pragma unroll
    for (int first = 0; first < groups; first += fields) {
        uint32_t own = 0;
#pragma unroll
        for (int g = first; g < first + fields && g < groups; ++g) {
            own |= (uint32_t) __popc(mask & 0xfu << 4*g) << bits*(g - first);
        }
        const uint32_t inclusive = warp_prefix_inclusive_sum<uint32_t, warp_size>(own);
        const uint32_t totals    = ggml_cuda_shfl(inclusive, warp_size - 1);
#pragma unroll
        for (int g = first; g < first + fields && g < groups; ++g) {
            before[g] = of_warp + ((inclusive - own) >> bits*(g - first) & ((1 << bits) - 1));
            of_warp  += totals >> bits*(g - first) & ((1 << bits) - 1);
        }
    }
    if (lane == 0) {
        warp_counts[warp] = of_warp;
    }
    __syncthreads();

    const int of_lane = lane < (int) blockDim.x/warp_size ? warp_counts[lane] : 0;
    const int earlier = warp_reduce_sum<warp_size>(lane < warp ? of_lane : 0);
#pragma unroll
    for (int g = 0; g < groups; ++g) {
        before[g] += earlier;
    }
    return warp_reduce_sum<warp_size>(of_lane);
}

// Finds the k best of n values, the earlier one among equals, and calls emit(slot, key, position) for each, with slots in the order of the positions.
// load(values, tile) gets a thread's values or keys. Resident ones fit in one tile and are loaded once; others are loaded in each sweep.
// It ends with a barrier, so all threads see what emit wrote. Returns a key that those k reach.
template <int groups, bool resident, typename Four, typename Load, typename Emit>
static __device__ __forceinline__ uint32_t top_k_select(top_k_shared & shared, const uint32_t n, const int k, const Load & load, const Emit & emit) {
    constexpr int warp_size = ggml_cuda_get_physical_warp_size();
    static_assert(4*groups <= 32, "a thread's masks have 32 bits");

    const uint32_t tile = resident ? 1 : 4*groups*blockDim.x;
    const uint32_t end  = resident ? 1 : n;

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
        if (threadIdx.x < warp_size) {
            top_k_narrow(shared, cut);
        }
        __syncthreads();
        cut = shared.cut;
    } while (cut.shift > 0 && !cut.all_tie);

    const uint32_t lowest = cut.prefix << cut.shift;

    int emitted = 0; // in earlier tiles
    for (uint32_t start = 0; start < end; start += tile) {
        if constexpr (!resident) {
            fetch(start);
        }
        uint32_t taken = 0;
#pragma unroll
        for (int i = 0; i < 4*groups; ++i) {
            taken |= keys[i/4][i % 4] >= lowest ? 1u << i : 0;
        }

        int before[groups];
        if (!cut.all_tie) {
            uint32_t equal = 0;
#pragma unroll
            for (int i = 0; i < 4*groups; ++i) {
                equal |= keys[i/4][i % 4] == lowest ? 1u << i : 0;
            }
            const int n_equal = top_k_count(before, equal, shared.warp_counts[1]);
#pragma unroll
            for (int i = 0; i < 4*groups; ++i) {
                if (equal >> i & 1 && before[i/4]++ >= cut.ties) {
                    taken &= ~(1u << i);
                }
            }
            cut.ties = max(cut.ties - n_equal, 0);
        }

        const int n_taken = top_k_count(before, taken, shared.warp_counts[0]);
#pragma unroll
        for (int g = 0; g < groups; ++g) {
            if (taken >> 4*g & 0xf) {
                int slot = emitted + before[g];
#pragma unroll
                for (int j = 0; j < 4; ++j) {
                    if (taken >> (4*g + j) & 1) {
                        emit(slot++, keys[g][j], top_k_tile<groups>(start, /*whole_warps =*/ true)(g) + j);
                    }
                }
            }
        }
        emitted += n_taken;
        __syncthreads();
    }
    return lowest;
}

// Lists the positions of a tile's values that reach a floor, in order, if there are no more than four a thread. Returns how many there are.
// It ends with a barrier.
template <int groups, typename Load>
static __device__ __forceinline__ int top_k_sieve(top_k_shared & shared, uint16_t * kept, const float floor, const Load & load) {
    const top_k_tile<groups> tile(0, /*whole_warps =*/ true);

    float4 values[groups];
    load(values, tile);

    uint32_t mask = 0;
#pragma unroll
    for (int g = 0; g < groups; ++g) {
        mask |= ((values[g].x >= floor) | (values[g].y >= floor) << 1 | (values[g].z >= floor) << 2 | (uint32_t) (values[g].w >= floor) << 3) << 4*g;
    }

    int       before[groups];
    const int n_kept = top_k_count(before, mask, shared.warp_counts[0]);
    if (n_kept <= 4*(int) blockDim.x) {
#pragma unroll
        for (int g = 0; g < groups; ++g) {
            for (uint32_t rest = mask >> 4*g & 0xf; rest != 0; rest &= rest - 1) {
                kept[before[g]++] = tile(g) + __ffs(rest) - 1;
            }
        }
    }
    __syncthreads();
    return n_kept;
}

// The size of a buffer for top_k_sort.
static __host__ __device__ int top_k_sort_size(const int k) {
    int size = 8;
    while (size < k) {
        size *= 2;
    }
    return size;
}

// Sorts k distinct entries, best first, between two buffers that hold zeros from k on. Returns the one that has the result.
static __device__ __forceinline__ const rank_entry * top_k_sort(rank_entry * from, rank_entry * to, const int k) {
    for (int i = threadIdx.x; i < k; i += blockDim.x) {
        const rank_entry entry = from[i];
        const int        first = i - i % TOP_K_RUN;

        int rank = first;
        for (int eight = first; eight < min(first + TOP_K_RUN, k); eight += 8) {
#pragma unroll
            for (int j = 0; j < 8; ++j) {
                rank += from[eight + j] > entry;
            }
        }
        to[rank] = entry;
    }
    __syncthreads();

    // An entry's place in a pair of runs is its place in its own, plus the number of better ones in the other.
#pragma unroll
    for (int run = TOP_K_RUN; run < TOP_K_MAX_SORTED; run *= 2) {
        if (run >= k) {
            break;
        }
        rank_entry * sorted = to;
        to   = from;
        from = sorted;

#pragma unroll 1
        for (int i = threadIdx.x; i < k; i += blockDim.x) {
            const rank_entry   entry = from[i];
            const rank_entry * other = from + ((i & -run) ^ run);
            const rank_entry * worse = other;
#pragma unroll
            for (int step = run/2; step > 0; step /= 2) {
                worse += worse[step - 1] > entry ? step : 0;
            }
            to[(i & ~run) + (worse - other) + (*worse > entry)] = entry;
        }
        __syncthreads();
    }
    return to;
}
