#pragma once

// From an activation to the quantized input of a mat-vec, in one launch. Every stage is optional:
//     value = rms_norm(x) * weight * activation(gate)
//     input = fwht(signs * permute_heads(value))
// In place of the norm, a gated value may have a narrow transform: the one that follows attention over a quantized cache.
//
// The mat-vec waits for this kernel, so it is laid out for latency: four results a thread, and one barrier.

#include "ggml-cuda/device/pin.cuh"
#include "ggml-cuda/quant/columns.cuh"
#include "ggml-cuda/device/vec4.cuh"

static constexpr int PREP_WARPS   = 8;
static constexpr int PREP_THREADS = PREP_WARPS*WARP_SIZE;
static constexpr int PREP_HEAD    = 4*WARP_SIZE;    // the values of a warp; a norm over heads needs heads of this size
static constexpr int PREP_TILE    = 4*PREP_THREADS; // the results of a block

static_assert(PREP_TILE % MATRIX_ROW_PADDING == 0, "the tiles must cover the padding of the input");

enum prep_norm {
    PREP_NORM_NONE,
    PREP_NORM_ROW,
    PREP_NORM_HEAD,
};

// Columns of F32 values, each in runs of equal length.
struct prep_operand {
    const float * data;
    uint3         run; // fastdiv
    int           stride_run;
    int64_t       stride_col;

    __device__ __forceinline__ const float * column() const {
        return data + blockIdx.y*stride_col;
    }

    __device__ __forceinline__ int offset(const int i) const {
        const uint2 pos = fast_div_modulo(i, run);
        return pos.x*stride_run + pos.y;
    }
};

struct prep_args {
    int ne0;

    prep_operand x;
    int          x_fwht; // the width of the transform of x, or 0
    prep_norm    norm;
    float        eps;
    const float * weight;
    prep_operand gate;
    bool         gate_is_silu; // else a sigmoid

    // Head h of the input is head (h % repeats)*groups + h/repeats of the value.
    uint3 head;    // fastdiv
    uint3 repeats; // fastdiv
    int   groups;

    const float * signs;
    float         scale;

    bool constant_vectors; // weight and signs

    float *           value; // or nullptr
    float *           input; // or nullptr
    ggml_cuda_columns columns;
};

// This thread's share of the sum of squares of a column, with batch loads in flight.
template <int batch>
static __device__ __forceinline__ float prep_sum_squares(const float * row, const int ne0) {
    float sum = 0.0f;
#pragma unroll 1
    for (int i = 4*threadIdx.x; i < ne0; i += batch*PREP_TILE) {
        float4 part[batch];
#pragma unroll
        for (int k = 0; k < batch; ++k) {
            part[k] = i + k*PREP_TILE < ne0 ? vec4_load(row + i + k*PREP_TILE) : vec4_of(0.0f);
        }
#pragma unroll
        for (int k = 0; k < batch; ++k) {
            sum += vec4_dot(part[k], part[k]);
        }
    }
    return sum;
}

// The sign at row i, column j of a Hadamard matrix.
static __device__ __forceinline__ float prep_hadamard_sign(const int i, const int j) {
    return __popc(i & j) % 2 ? -1.0f : 1.0f;
}

// One block for each tile of each column. The last tile may be short.
// A transform that is wider than a tile is not passed between blocks: each reads all its tiles and adds them up with its own signs.
template <int LOG_N, bool gated>
__launch_bounds__(PREP_THREADS, LOG_N > 12 ? 1 : gated ? 3 : 4)
static __global__ void prep_activations(const prep_args args) {
    constexpr int N     = 1 << LOG_N;
    constexpr int tiles = N > PREP_TILE ? N/PREP_TILE : 1;         // of a transform
    constexpr int warps = N > PREP_HEAD ? N/PREP_HEAD/tiles : 1;   // of a transform, within a tile

    __shared__ float4 shared[PREP_THREADS];
    __shared__ float  squares[PREP_WARPS];

    const int col  = blockIdx.y;
    const int warp = threadIdx.x / WARP_SIZE;
    const int own  = blockIdx.x % tiles;
    const int i    = blockIdx.x*PREP_TILE + 4*threadIdx.x;

    const bool in_column = i < args.ne0;

    ggml_cuda_pdl_lc();
    if (!args.constant_vectors) {
        ggml_cuda_pdl_sync();
    }

    // Tile k of this block is tile own ^ k of the transform, so that its own tile is the first.
    int    from[tiles]; // the index in the value
    int    x_at[tiles];
    int    gate_at[tiles];
    float4 factor[tiles];
    float4 own_weight;
#pragma unroll
    for (int k = 0; k < tiles; ++k) {
        const int   j    = in_column ? i ^ (k*PREP_TILE) : 0;
        const uint2 head = fast_div_modulo(j, args.head);
        const uint2 rep  = fast_div_modulo(head.x, args.repeats);
        from[k] = (rep.y*args.groups + rep.x)*args.head.z + head.y;

        // Done here, this costs nothing. After the wait it would delay the loads.
        x_at[k]    = args.x.offset(from[k]);
        gate_at[k] = gated ? args.gate.offset(from[k]) : 0;
        ggml_cuda_pin(x_at[k]);
        ggml_cuda_pin(gate_at[k]);

        const float4 weight = args.weight ? vec4_load(args.weight + (args.norm == PREP_NORM_HEAD ? from[k] % PREP_HEAD : from[k])) : vec4_of(1.0f);
        const float4 signs  = args.signs  ? vec4_load(args.signs + j) : vec4_of(1.0f);

        factor[k]  = vec4_mul(vec4_mul(weight, signs), args.scale*prep_hadamard_sign(own, own ^ k));
        own_weight = k == 0 ? weight : own_weight;
    }

    ggml_cuda_pdl_sync();

    float4 x[tiles];
#pragma unroll
    for (int k = 0; k < tiles; ++k) {
        x[k] = vec4_load(args.x.column() + x_at[k]);
    }

    [[maybe_unused]] float4 gate[tiles];
    if constexpr (gated) {
#pragma unroll
        for (int k = 0; k < tiles; ++k) {
            gate[k] = vec4_load(args.gate.column() + gate_at[k]);
        }
    }

    // The scale of a whole column is applied after the barrier, since all that comes between is linear.
    float sum = 0.0f;
    if (args.norm == PREP_NORM_HEAD) {
#pragma unroll
        for (int k = 0; k < tiles; ++k) {
            x[k] = vec4_mul(x[k], rsqrtf(warp_reduce_sum<WARP_SIZE>(vec4_dot(x[k], x[k])) * (1.0f/PREP_HEAD) + args.eps));
        }
    } else if (args.norm == PREP_NORM_ROW && args.ne0 == tiles*PREP_TILE) {
#pragma unroll
        for (int k = 0; k < tiles; ++k) {
            sum += vec4_dot(x[k], x[k]);
        }
    } else if (args.norm == PREP_NORM_ROW) {
        // A hidden size up to 5120 is one trip to L2. The widest transforms have no registers to spare.
        sum = prep_sum_squares<tiles <= 2 ? 5 : 2>(args.x.column(), args.ne0);
    }

    if constexpr (gated) {
        if (args.x_fwht) {
#pragma unroll
            for (int k = 0; k < tiles; ++k) {
                x[k] = vec4_mul(vec4_warp_fwht(x[k], args.x_fwht), rsqrtf((float) args.x_fwht));
            }
        }
        const auto activation = [&](const float g) { return (args.gate_is_silu ? g : 1.0f) / (1.0f + expf(-g)); };
#pragma unroll
        for (int k = 0; k < tiles; ++k) {
            x[k] = vec4_mul(x[k], make_float4(activation(gate[k].x), activation(gate[k].y), activation(gate[k].z), activation(gate[k].w)));
        }
    }

    float4 v = vec4_mul(x[0], factor[0]);
#pragma unroll
    for (int k = 1; k < tiles; ++k) {
        v = vec4_fma(x[k], factor[k], v);
    }

    shared[threadIdx.x] = LOG_N > 0 ? vec4_warp_fwht(v, N) : v;
    sum = warp_reduce_sum<WARP_SIZE>(sum);
    if (threadIdx.x % WARP_SIZE == 0) {
        squares[warp] = sum;
    }
    __syncthreads();

    v   = vec4_of(0.0f);
    sum = 0.0f;
#pragma unroll
    for (int w = 0; w < PREP_WARPS; ++w) {
        if (w < warps) {
            v = vec4_fma(shared[(warp/warps*warps + w)*WARP_SIZE + threadIdx.x % WARP_SIZE], vec4_of(prep_hadamard_sign(warp, w)), v);
        }
        sum += squares[w];
    }
    const float scale = args.norm == PREP_NORM_ROW ? rsqrtf(sum/args.ne0 + args.eps) : 1.0f;

    v = in_column ? vec4_mul(v, scale) : vec4_of(0.0f);
    ggml_cuda_columns_store(v, args.columns, col, i);

    if (args.input && in_column) {
        *(float4 *) (args.input + (int64_t) col*args.ne0 + i) = v;
    }
    if (args.value && in_column) {
        *(float4 *) (args.value + (int64_t) col*args.ne0 + from[0]) = vec4_mul(vec4_mul(x[0], scale), own_weight);
    }
}
