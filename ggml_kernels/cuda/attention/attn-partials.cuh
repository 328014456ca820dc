#pragma once

// Each split of a softmax leaves a partial result, and attn_merge joins them.

#include "attn-grid.cuh"

#include <cfloat>

// The maximum of no logits. It is finite, so that the difference of two is never NaN.
static constexpr float ATTN_NO_LOGIT = -FLT_MAX/2;

// A partial result is the weighted sum of the values, then these.
enum { ATTN_PARTIAL_MAX, ATTN_PARTIAL_SUM, ATTN_PARTIAL_EXTRA };

// A row of K and V in a softmax, and what is added to its logit. The default leaves it out unread.
struct attn_entry {
    int   row  = -1;
    float bias = -INFINITY;
};

struct attn_attend_args {
    attn_grid grid;
    attn_rows q, k, v, mask;
    float     scale;
    float     bias;     // of every logit, if there is no mask
    float *   partials; // [group][head][n_partials][v.n + ATTN_PARTIAL_EXTRA]
    int       n_partials;

    __device__ __forceinline__ const char * query(const attn_share & share, const int h) const {
        return q.row(share.group.i1, share.group.i2*grid.groups.group_size + share.first_head + h, share.group.i3);
    }

    __device__ __forceinline__ float bias_of(const attn_group & group, const int column) const {
        return mask.data ? __half2float(((const half *) mask.row(group.i1, 0, group.i3))[column]) : bias;
    }

    // For a mask that has a column for each row.
    __device__ __forceinline__ attn_entry entry(const attn_group & group, const int row) const {
        return row < 0 ? attn_entry{} : attn_entry{row, bias_of(group, row)};
    }

    // The floats of partial results that one group takes.
    size_t partials_size() const {
        return (size_t) grid.groups.group_size*n_partials*(v.n + ATTN_PARTIAL_EXTRA);
    }
};

// One channel of a softmax over some of the entries.
struct attn_softmax {
    float maximum;
    float sum;
    float result;

    static __device__ __forceinline__ attn_softmax empty() {
        return {ATTN_NO_LOGIT, 0.0f, 0.0f};
    }

    __device__ __forceinline__ void join(const attn_softmax & other) {
        const float larger = fmaxf(maximum, other.maximum);
        const float own    = expf(maximum - larger);
        const float theirs = expf(other.maximum - larger);

        *this = {larger, own*sum + theirs*other.sum, own*result + theirs*other.result};
    }
};

// Joins what the parts of a block left in shared memory, between two barriers. part_of(head, part, channel) reads it.
template <typename PartOf>
static __device__ __forceinline__ void attn_store_partial(
        const attn_attend_args & args, const attn_share & share, const int index, const int n_parts, const PartOf & part_of) {
    const int dv = args.v.n;

    __syncthreads();
    for (int h = 0; h < share.n_heads; ++h) {
        const int64_t head    = (int64_t) share.group.index*args.grid.groups.group_size + share.first_head + h;
        float *       partial = args.partials + (head*args.n_partials + index)*(dv + ATTN_PARTIAL_EXTRA);

        for (int c = threadIdx.x; c < dv; c += ATTN_THREADS) {
            attn_softmax all = part_of(h, 0, c);
            for (int part = 1; part < n_parts; ++part) {
                all.join(part_of(h, part, c));
            }
            partial[c] = all.result;
            if (c == 0) {
                partial[dv + ATTN_PARTIAL_MAX] = all.maximum;
                partial[dv + ATTN_PARTIAL_SUM] = all.sum;
            }
        }
    }
    __syncthreads();
}

static constexpr int ATTN_MERGE_MIN_THREADS = 256;
static constexpr int ATTN_MERGE_MAX_THREADS = 1024;
static constexpr int ATTN_MERGE_LOADS       = 4; // that a thread has in flight

// A column of threads takes one value of the result, and each of its threads some of the partials. A query that saw nothing gets zeros.
__launch_bounds__(ATTN_MERGE_MAX_THREADS)
static __global__ void attn_merge(const float * partials, float * dst, const int n_partials, const uint3 dv, const int n_values) {
    __shared__ attn_softmax parts[ATTN_MERGE_MAX_THREADS];

    const int   value  = blockIdx.x*blockDim.x + threadIdx.x;
    const uint2 place  = fast_div_modulo(min(value, n_values - 1), dv);
    const int   stride = dv.z + ATTN_PARTIAL_EXTRA;

    partials += (int64_t) place.x*n_partials*stride;

    ggml_cuda_pdl_sync();
    ggml_cuda_pdl_lc();

    attn_softmax all = attn_softmax::empty();
    for (int first = threadIdx.y; first < n_partials; first += ATTN_MERGE_LOADS*blockDim.y) {
        attn_softmax loaded[ATTN_MERGE_LOADS];
#pragma unroll
        for (int j = 0; j < ATTN_MERGE_LOADS; ++j) {
            const int     i       = first + j*blockDim.y;
            const float * partial = partials + (int64_t) i*stride;

            loaded[j] = i < n_partials ? attn_softmax{partial[dv.z + ATTN_PARTIAL_MAX], partial[dv.z + ATTN_PARTIAL_SUM], partial[place.y]} : attn_softmax::empty();
        }
#pragma unroll
        for (int j = 0; j < ATTN_MERGE_LOADS; ++j) {
            all.join(loaded[j]);
        }
    }

    for (int rows = blockDim.y/2; rows > 0; rows /= 2) {
        if ((int) threadIdx.y/rows == 1) {
            parts[threadIdx.y*blockDim.x + threadIdx.x] = all;
        }
        __syncthreads();
        if ((int) threadIdx.y < rows) {
            all.join(parts[(threadIdx.y + rows)*blockDim.x + threadIdx.x]);
        }
    }
    if (threadIdx.y == 0 && value < n_values) {
        dst[value] = all.sum == 0.0f ? 0.0f : all.result/all.sum;
    }
}

// dst is the result of all batches.
static void attn_merge_cuda(const attn_attend_args & args, float * dst, cudaStream_t stream) {
    const attn_groups & groups   = args.grid.groups;
    const int64_t       n_values = (int64_t) groups.count*groups.group_size*args.v.n;
    GGML_ASSERT(n_values <= INT_MAX - ATTN_MERGE_MIN_THREADS);

    int rows = 1;
    while (rows < ATTN_MERGE_MAX_THREADS/WARP_SIZE && rows*ATTN_MERGE_LOADS < args.n_partials) {
        rows *= 2;
    }
    const int columns = std::max(WARP_SIZE, ATTN_MERGE_MIN_THREADS/rows);

    ggml_cuda_launch(attn_merge, {dim3(attn_ceil_div(n_values, columns)), dim3(columns, rows), 0, stream},
        args.partials, dst + (int64_t) groups.first*groups.group_size*args.v.n, args.n_partials, init_fastdiv_values(args.v.n), (int) n_values);
}
