#pragma once

// Rows of F32 values with any strides, read in tiles by teams of threads. A team is blockDim.x threads, and a block has blockDim.y teams.

#include "ggml-cuda/common.cuh"

struct ggml_cuda_row {
    const float * data;
    int64_t       n;
    int64_t       s0;

    // Loads the four values from each position(g) on, with pad beyond the row's end. The positions are multiples of four, and ascend.
    template <int groups, typename Position>
    __device__ __forceinline__ void load(float4 (&values)[groups], const float pad, const Position & position) const {
        if (s0 == 1 && (uintptr_t) data % sizeof(float4) == 0 && position(groups - 1) + 4 <= n) {
#pragma unroll
            for (int g = 0; g < groups; ++g) {
                values[g] = *(const float4 *) (data + position(g));
            }
            return;
        }
#pragma unroll
        for (int g = 0; g < groups; ++g) {
            const float * first = data + position(g)*s0;
            const int64_t left  = n - position(g);
            values[g] = make_float4(left > 0 ? first[0] : pad, left > 1 ? first[s0] : pad, left > 2 ? first[2*s0] : pad, left > 3 ? first[3*s0] : pad);
        }
    }
};

struct ggml_cuda_rows {
    const float * data;
    int64_t       ne0, ne1, ne2, count;
    int64_t       s0, s1, s2, s3;

    // Rows that are evenly spaced become one matrix, which spares the kernels two divisions.
    static ggml_cuda_rows of(const ggml_tensor * t) {
        GGML_ASSERT(t->type == GGML_TYPE_F32);
        const auto s    = [&](const int d) { return (int64_t) (t->nb[d]/sizeof(float)); };
        const bool even = (t->ne[2] == 1 || s(2) == t->ne[1]*s(1)) && (t->ne[3] == 1 || s(3) == t->ne[2]*t->ne[1]*s(1));
        return {(const float *) t->data, t->ne[0], even ? ggml_nrows(t) : t->ne[1], t->ne[2], ggml_nrows(t), s(0), s(1), s(2), s(3)};
    }

    // A row beyond the last is empty, so that its threads can stay for the shuffles and barriers.
    __device__ __forceinline__ ggml_cuda_row operator[](const int64_t row) const {
        if (row >= count) {
            return {data, 0, s0};
        }
        if (row < ne1) {
            return {data + row*s1, ne0, s0};
        }
        const int64_t matrix = row/ne1;
        return {data + row % ne1*s1 + matrix % ne2*s2 + matrix/ne2*s3, ne0, s0};
    }
};

// Where a thread's groups of four values are. A warp owns consecutive values, and each of its loads is contiguous.
template <int groups, typename Index>
struct ggml_cuda_tile {
    Index first;
    int   lanes; // the threads of the team that share a warp

    __device__ __forceinline__ ggml_cuda_tile(const Index start, const bool whole_warps) {
        constexpr int warp_size = ggml_cuda_get_physical_warp_size();

        first = start + 4*(threadIdx.x/warp_size*groups*warp_size + threadIdx.x % warp_size);
        lanes = whole_warps || blockDim.x > warp_size ? warp_size : blockDim.x;
    }

    __device__ __forceinline__ Index operator()(const int g) const { return first + 4*g*lanes; }
};

// How a kernel covers its rows. A row that one team can hold is one tile.
struct ggml_cuda_row_tiling {
    static constexpr int threads     = 256; // of a block, unless one team needs more
    static constexpr int max_threads = 1024;

    dim3    block;
    int64_t tiles;  // a row
    int64_t blocks;

    // A thread takes this many groups of four values.
    ggml_cuda_row_tiling(const ggml_cuda_rows & rows, const int groups, const int warp_size) {
        const int64_t needed = (rows.ne0 + 4*groups - 1) / (4*groups);

        int team = needed > max_threads ? threads : GGML_PAD(needed, warp_size);
        while (team <= warp_size && team/2 >= needed) {
            team /= 2;
        }
        block  = dim3(team, std::max(1, threads/team));
        tiles  = (needed + team - 1) / team;
        blocks = (rows.count + block.y - 1) / block.y * tiles;
        GGML_ASSERT(blocks <= INT_MAX);
    }
};
