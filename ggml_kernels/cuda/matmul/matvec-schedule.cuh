#pragma once

// The arguments of a mat-vec, and how its warps share the work.
//
// A block has a range of the rows of one matrix, or of up and gate, and takes them in batches that have a thread for each row.
// threadIdx.y goes along the rows, a chunk a warp, in as many steps as that takes. threadIdx.z goes across them, and from up to gate.
// A run is the rows that a warp has in one step of a batch, so it keeps one chunk of activations for a run.
//
// Every instruction that all warps run adds 3 ns to a launch on an H100, so the host computes whatever it can.

#include "ggml-cuda/common.cuh"
#include "ggml-cuda/quant/columns.cuh"
#include "ggml-cuda/quant/slice.cuh"
#include "products-weights.cuh"

static constexpr int MATVEC_MAX_COLS     = 8;
static constexpr int MATVEC_MAX_MATRICES = GGML_CUDA_MAX_SIBLINGS;

// A warp issues an instruction about every fifth cycle, so a block has as many as the registers allow.
static constexpr __host__ __device__ int matvec_max_warps(const bool one_column) {
    return one_column ? 20 : 12;
}

// Of a warp's ring. With several columns the products of a stage last as long as the next one takes to load.
static constexpr __host__ __device__ int matvec_stages(const bool one_column) {
    return one_column ? 2 : 1;
}

// A warp multiplies a tile of 8 rows by one chunk at a time. Lane 4*g + t has slice t of row g.
static constexpr int MATVEC_TILE_ROWS = 8;

// How a stage of a ring holds the rows of a chunk.
struct matvec_stage : quant_staged_row {
    bool one_column;

    // Under 2.5 bits a weight, one tile is too little work for a turn of the loop.
    constexpr __host__ __device__ int tiles() const { return one_column && 16*chunk_bytes >= 5*QUANT_CHUNK ? 1 : 2; }
    constexpr __host__ __device__ int rows()  const { return tiles()*MATVEC_TILE_ROWS; }

    constexpr __host__ __device__ int nbytes() const { return rows()*stride(); }
};

struct matvec_matrix {
    const char *  x;
    float *       dst;
    const float * bias;          // or nullptr
    int64_t       stride_expert; // bytes
    int           stride_x;      // bytes
    int           stride_bias;   // between columns, or between experts
    int           rows;
    int           first_block;
    int           block_rows;
    uint8_t       type;
    bool          aligned;       // as well as the format's slices can be
};

// One column of floats that the launch quantizes itself, after an RMS norm if it has one.
struct matvec_floats {
    const float * x;      // or nullptr, if the input is quantized already
    const float * weight; // or nullptr
    float         eps;
    bool          norm;
};

// A matrix of the next launch, in as many parts as this one has blocks. Each block prefetches the start of its part.
struct matvec_lookahead {
    const char * x;
    int          part;  // bytes
    int          early; // bytes before the input is there, if the rings hold all of the block's own weights
    int          late;  // bytes in all, once the block ends
};

struct matvec_args {
    int ne0;
    int ncols;
    int n_matrices;

    int  row_warps;  // of each matrix
    int  batch_rows; // of each matrix
    int  slots;      // the results of a batch in each column. Up and gate take turns.
    int  k_padded;   // the warps along the row, padded to four
    bool gated;      // the two matrices are up and gate, of one type
    bool constant_weights;

    // Shared memory has the rings, then these.
    int sums_offset;
    int activations_offset;

    ggml_glu_op glu_op;
    float       glu_limit;

    matvec_floats     floats;
    ggml_cuda_columns y;

    matvec_matrix    matrices[MATVEC_MAX_MATRICES];
    matvec_lookahead next[MATVEC_MAX_MATRICES];
};

static __device__ __forceinline__ int matvec_warp()    { return threadIdx.z*blockDim.y + threadIdx.y; }
static __device__ __forceinline__ int matvec_thread()  { return matvec_warp()*WARP_SIZE + threadIdx.x; }
static __device__ __forceinline__ int matvec_threads() { return blockDim.z*blockDim.y*WARP_SIZE; }

// The rows of a block, and a warp's part in them. The warps across the rows take the stages of a batch in turn.
struct matvec_role {
    int row_begin;
    int row_end;
    int row_warp;
    int side; // 1 for the gate
    int k_warp;
    int k_warps;

    __device__ __forceinline__ matvec_role(const matvec_matrix & m, const int row_warp, const int side, const int k_warp, const int k_warps) :
        row_begin((blockIdx.x - m.first_block)*m.block_rows), row_end(min(m.rows, row_begin + m.block_rows)),
        row_warp(row_warp), side(side), k_warp(k_warp), k_warps(k_warps) {}
};
