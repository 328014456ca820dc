#pragma once

// The arguments of a product with many columns, and how its blocks share the work.
//
// A tile is 128 rows of weights by N columns. Blocks take whole tiles in turn. The tiles that would leave most SMs idle in a last round
// are first shared out by chunks, and the block that has the end of one adds the parts up, always in the same order.

#include "ggml-cuda/quant/columns.cuh"
#include "ggml-cuda/quant/formats.cuh"
#include "products-weights.cuh"

// Two warpgroups multiply. One more warp for each loads its weights, and the last one loads the activations.
static constexpr int GEMM_WARPGROUPS = 2;
static constexpr int GEMM_WARPS      = 4*GEMM_WARPGROUPS;
static constexpr int GEMM_THREADS    = (GEMM_WARPS + GEMM_WARPGROUPS + 1)*WARP_SIZE;
static constexpr int GEMM_TILE_ROWS  = 16*GEMM_WARPS;
static constexpr int GEMM_MAX_STAGES = 4; // of weights
static constexpr int GEMM_MAX_PARTS  = 8; // of a tile

// The ring of activations holds one chunk, with a stage for each sub-block of the four slices.
static constexpr int GEMM_SUB_BLOCKS = QUANT_SLICE/32;

static constexpr __host__ __device__ int gemm_activation_bytes(const int n) {
    return n*QUANT_CHUNK*2;
}

struct gemm_matrix {
    const char *  x;
    float *       dst;           // or nullptr
    const float * bias;          // or nullptr
    int64_t       stride_expert; // bytes
    int           stride_x;      // bytes
    int           stride_bias;   // between columns, or between experts
    int           rows;
    int           first_tile;    // among the tiles of rows
    int           row_bytes;
    int           chunk_bytes;
    int           stride_stage;
    int           skew_mask;
    uint8_t       type;
    bool          aligned;       // as well as the format's slices can be
};

// Up to N neighboring columns that one expert takes.
struct alignas(16) gemm_group {
    int expert;
    int matrix;
    int first;
    int count;
};

// What the device has decided about a product of experts.
struct gemm_routing {
    const gemm_group * groups;
    const int *        n_groups;
    const int *        targets; // the column of dst that each column goes to
};

// The tiles before `split` are shared out, so many chunks to a block.
struct gemm_shares {
    int tiles;
    int split;
    int share;

    // Adding up the parts takes about as long as a chunk.
    static __host__ __device__ gemm_shares of(const uint32_t tiles, const uint32_t chunks, const uint32_t blocks, const uint32_t max_parts = GEMM_MAX_PARTS) {
        const uint32_t split = tiles % blocks;
        const uint32_t least = (split*chunks + blocks - 1)/blocks;
        const uint32_t parts = least > 0 ? chunks/least : 1;
        const uint32_t share = parts < 2 ? least : (chunks - 1)/(parts < max_parts ? parts : max_parts) + 1;

        return {(int) tiles, share + 1 < chunks ? (int) split : 0, (int) share};
    }
};

struct gemm_args {
    int   ne0;
    int   ncols;
    int   n_matrices;
    uint3 chunks;      // fastdiv
    uint3 minor_tiles; // fastdiv: those of columns, or with experts those of rows
    int   row_tiles;
    int   stages;
    int   stage_bytes;
    bool  gated;       // the matrices are pairs of up and gate, and a tile has 64 rows of each
    bool  permuted;    // tiles go by the positions of `next`, so that a warp's stores are neighbors
    bool  constant_weights;

    gemm_shares shares; // unless the device decides

    ggml_glu_op glu_op;
    float       glu_limit;

    ggml_cuda_columns y;
    ggml_cuda_columns next; // if it has data, the results go there as the input of another product
    gemm_routing      routing;

    void * mailboxes; // a tile for each block

    gemm_matrix matrices[GGML_CUDA_MAX_SIBLINGS];
};

// The work of a block, as runs of the chunks of one tile. It goes through its share backwards, so that it sends a part before it waits for any.
template <int N, bool experts>
struct gemm_schedule {
    gemm_shares shares;
    int         unit;  // the end of what is left of its share
    int         whole; // the next tile after that

    int tile;
    int begin;
    int end;

    // Of the tile.
    int matrix;
    int expert = 0;
    int row_tile;
    int first_col;
    int ncols;

    // With experts this reads what the launch before has written.
    __device__ __forceinline__ explicit gemm_schedule(const gemm_args & args) :
        shares(experts ? gemm_shares::of(args.row_tiles * *args.routing.n_groups, args.chunks.z, gridDim.x) : args.shares),
        unit(min((int) (blockIdx.x + 1)*shares.share, shares.split*(int) args.chunks.z)), whole(shares.split + blockIdx.x) {}

    __device__ __forceinline__ bool next(const gemm_args & args) {
        if (const int left = unit - blockIdx.x*shares.share; left > 0) {
            const uint2 last = fast_div_modulo(unit - 1, args.chunks);

            tile  = last.x;
            end   = last.y + 1;
            begin = max(end - left, 0);
            unit -= end - begin;
        } else if (whole < shares.tiles) {
            tile   = whole;
            begin  = 0;
            end    = args.chunks.z;
            whole += gridDim.x;
        } else {
            return false;
        }
        locate(args);
        return true;
    }

    // Place 16*w + 8*h + g of a tile is row g + 8*h of warp w. With a gate, h is the side.
    __device__ __forceinline__ int side(const gemm_args & args, const int place) const {
        return args.gated ? place/8 % 2 : 0;
    }

    __device__ __forceinline__ int output(const gemm_args & args, const int place) const {
        return args.gated ? row_tile*(GEMM_TILE_ROWS/2) + place/16*8 + place % 8 : row_tile*GEMM_TILE_ROWS + place;
    }

    __device__ __forceinline__ int row(const gemm_args & args, const int place) const {
        return args.permuted ? ggml_cuda_bf16_value(output(args, place)) : output(args, place);
    }

    // The last row stands in for those that a matrix lacks.
    __device__ __forceinline__ const char * weights(const gemm_args & args, const int place) const {
        const gemm_matrix & m = args.matrices[matrix + side(args, place)];
        return m.x + (experts ? expert*m.stride_expert : 0) + (int64_t) min(row(args, place), m.rows - 1)*m.stride_x;
    }

private:
    // Blocks that run at the same time have the same weights, which then come from memory once.
    __device__ __forceinline__ void locate(const gemm_args & args) {
        const uint2 at = fast_div_modulo(tile, args.minor_tiles);
        if constexpr (experts) {
            const gemm_group group = args.routing.groups[at.x];

            matrix    = group.matrix << args.gated;
            expert    = group.expert;
            row_tile  = at.y;
            first_col = group.first;
            ncols     = group.count;
        } else {
            row_tile  = at.x;
            first_col = at.y*N;
            ncols     = min(N, args.ncols - first_col);
            matrix    = 0;
#pragma unroll
            for (int i = 1; i < GGML_CUDA_MAX_SIBLINGS; ++i) {
                matrix += !args.gated && i < args.n_matrices && row_tile >= args.matrices[i].first_tile;
            }
            row_tile -= args.matrices[matrix].first_tile;
        }
    }
};
