#pragma once

// Copies the rows of K and V that the mask's columns name to F16, so that each is converted once for all blocks.

#include "prompt-f16.cuh"

static constexpr int PROMPT_EXPAND_THREADS = 256;
static constexpr int PROMPT_EXPAND_LOADS   = 4; // that a thread has in flight

// The copy is [d, n_head_kv, n_columns, slices], for K and then for V. blockIdx.y counts the slices of both.
template <ggml_type type, int d>
__launch_bounds__(PROMPT_EXPAND_THREADS)
static __global__ void prompt_expand(const prompt_args args, uint4 * copy) {
    constexpr int row_threads = d/ATTN_VEC;
    constexpr int block_rows  = PROMPT_EXPAND_THREADS/row_threads;

    const int       slice  = blockIdx.y % (gridDim.y/2);
    const attn_rows cache  = blockIdx.y < gridDim.y/2 ? args.k : args.v;
    const int       n_rows = args.n_columns*args.n_head_kv;
    const int       first  = blockIdx.x*PROMPT_EXPAND_LOADS*block_rows + threadIdx.x/row_threads;

    ggml_cuda_pdl_lc();
    ggml_cuda_pdl_sync();

    attn_vec<type> vecs[PROMPT_EXPAND_LOADS];
#pragma unroll
    for (int j = 0; j < PROMPT_EXPAND_LOADS; ++j) {
        const int index  = min(first + j*block_rows, n_rows - 1);
        const int column = index/args.n_head_kv;
        const int row    = args.kv_rows.data ? max(((const int *) args.kv_rows.row(slice, 0, 0))[column], 0) : column;

        vecs[j].load(cache.row(row, index % args.n_head_kv, slice), threadIdx.x % row_threads);
    }
#pragma unroll
    for (int j = 0; j < PROMPT_EXPAND_LOADS; ++j) {
        float x[ATTN_VEC];
        vecs[j].unpack(x);
        if (first + j*block_rows < n_rows) {
            copy[((size_t) blockIdx.y*n_rows + first + j*block_rows)*row_threads + threadIdx.x % row_threads] =
                make_uint4(prompt_pack(x[0], x[1]), prompt_pack(x[2], x[3]), prompt_pack(x[4], x[5]), prompt_pack(x[6], x[7]));
        }
    }
}

static int prompt_expanded_slices(const prompt_args & args) {
    return args.kv_rows.data || args.k.nb3 != 0 || args.v.nb3 != 0 ? args.n_slices : 1;
}

static size_t prompt_expanded_bytes(const prompt_args & args) {
    return 2*sizeof(half)*args.k.n*args.n_head_kv*args.n_columns*prompt_expanded_slices(args);
}

// Returns the same problem on the copy.
template <int d>
static prompt_args prompt_expanded(prompt_args args, char * copy, const cudaStream_t stream) {
    const int  slices = prompt_expanded_slices(args);
    const dim3 grid(attn_ceil_div((int64_t) args.n_columns*args.n_head_kv*(d/ATTN_VEC), PROMPT_EXPAND_LOADS*PROMPT_EXPAND_THREADS), 2*slices);

    const auto kernel = args.k.type == GGML_TYPE_F32 ? prompt_expand<GGML_TYPE_F32, d> : prompt_expand<GGML_TYPE_Q8_0, d>;

    ggml_cuda_launch(kernel, ggml_cuda_kernel_launch_params(grid, dim3(PROMPT_EXPAND_THREADS), 0, stream), args, (uint4 *) copy);

    args.k = attn_rows::contiguous(copy, GGML_TYPE_F16, d, args.n_head_kv, args.n_columns, slices);
    std::swap(args.k.nb1, args.k.nb2);
    args.v       = args.k;
    args.v.data += prompt_expanded_bytes(args)/2;
    args.kv_rows = {};
    args.n_rows  = args.n_columns;
    return args;
}
