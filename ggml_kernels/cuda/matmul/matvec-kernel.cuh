#pragma once

// A Q2_0 or Q1_0 mat-vec at memory speed.
//
// The grid fills the GPU once, and a block has a range of rows. Its last warp streams them through a ring of stages in shared memory, and the others multiply.
// Under dependent launch the rings fill while the small kernels in front of the mat-vec still run.

#include "matvec.cuh"
#include "matvec-dot.cuh"
#include "matvec-ring.cuh"
#include "ggml-cuda/unary.cuh"

static constexpr int MATVEC_MAX_COLS     = 8;
static constexpr int MATVEC_MAX_MATRICES = 4;
static constexpr int MATVEC_MAX_WARPS    = 10; // that multiply
static constexpr int MATVEC_MAX_STAGES   = 8;

struct matvec_matrix {
    const char *  x;
    float *       dst;
    const float * bias;        // or nullptr
    int64_t       stride_x;    // bytes
    int           stride_bias; // 0 for one vector that all columns share
    int           rows;
};

// The weights of the next launch, cut into one slice a block of this launch. A round of prefetching takes a piece of every slice.
struct matvec_lookahead {
    const char * x[MATVEC_MAX_MATRICES];
    int          slice[MATVEC_MAX_MATRICES]; // bytes
    int          piece[MATVEC_MAX_MATRICES]; // bytes
    int          rounds;
    int          interval; // clock cycles
};

// The rows of the matrices are numbered one matrix after the other, or by turns if gated: up, gate, up, gate.
// A block takes its rows a batch at a time, which has a thread for each result, and a batch in steps along the rows.
// A step is one chunk for each of the slices. A stage is one step of one or two tiles, with a warp for each tile and slice.
struct matvec_args {
    ggml_cuda_q8_columns y;

    int ncols;
    int rows;
    int row_bytes;

    int rows_per_block;
    int batch_rows;
    int stage_rows;
    int steps;
    int slices;
    int stages;
    int in_flight;        // stages; more would only lengthen the queues that the small kernels wait in
    int stride_stage_row; // bytes

    bool aligned; // every step of every row starts at a multiple of 16 bytes
    bool constant_weights;
    bool gated;

    ggml_glu_op glu_op;
    float       glu_limit;

    matvec_lookahead next;

    matvec_matrix matrices[MATVEC_MAX_MATRICES];
};

#ifdef AMPERE_MMA_AVAILABLE

struct matvec_stage_state {
    uint64_t full;
    uint64_t empty;
    uint8_t  lead[2*MATVEC_TILE_ROWS]; // the bytes in front of each row that is not aligned
};

// Keeps a shared address in a register. The compiler would rather derive it again for each tile, from a slow special register.
template <typename T>
static __device__ __forceinline__ T * matvec_pin(T * p) {
    return (T *) __cvta_shared_to_generic(__shfl_sync(0xFFFFFFFF, (uint32_t) __cvta_generic_to_shared(p), threadIdx.x));
}

// Brings a chunk of the first column into L1, one sector a lane.
static __device__ __forceinline__ void matvec_prefetch_chunk(const ggml_cuda_q8_columns & y, const int chunk) {
    constexpr int sector = 32;
    constexpr int scales = MATVEC_CHUNK/QK8_1*sizeof(float2);

    const int at = sector*threadIdx.x;
    if (at < MATVEC_CHUNK + scales) {
        asm volatile("prefetch.global.L1 [%0];" :: "l"(y.data + (at < MATVEC_CHUNK ? chunk*MATVEC_CHUNK : y.padded + chunk*scales - MATVEC_CHUNK) + at));
    }
}

// The matrix of a row; row becomes the index within it.
template <int n_matrices>
static __device__ __forceinline__ matvec_matrix matvec_locate(const matvec_args & args, int & row) {
    if (n_matrices == 1 && args.gated) {
        const bool is_gate = row % 2;
        row /= 2;
        return is_gate ? args.matrices[1] : args.matrices[0];
    }
    matvec_matrix m = args.matrices[0];
#pragma unroll
    for (int i = 1; i < n_matrices; ++i) {
        if (row >= m.rows) {
            row -= m.rows;
            m    = args.matrices[i];
        }
    }
    return m;
}

// Prefetches to L2 at a steady pace, until the barrier has passed the phase. A burst would hold up the small kernels that run meanwhile.
static __device__ __forceinline__ void matvec_look_ahead(const matvec_lookahead & next, uint64_t * done, const int parity) {
#if __CUDA_ARCH__ >= GGML_CUDA_CC_HOPPER
    for (int round = 0; round < next.rounds && threadIdx.x == 0; ++round) {
        const long long start = clock64();
#pragma unroll
        for (int i = 0; i < MATVEC_MAX_MATRICES; ++i) {
            if (next.piece[i] > 0) {
                const char * p = next.x[i] + (int64_t) blockIdx.x*next.slice[i] + round*next.piece[i];
                asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" :: "l"(p), "r"(next.piece[i]));
            }
        }
        do {
            if (matvec_ring_test(done, parity)) {
                return;
            }
            __nanosleep(64);
        } while (clock64() - start < next.interval);
    }
#else
    GGML_UNUSED_VARS(next, done, parity);
#endif // __CUDA_ARCH__ >= GGML_CUDA_CC_HOPPER
}

// One row a lane.
template <typename dot, int n_matrices>
static __device__ __forceinline__ void matvec_load_warp(const matvec_args & args, char * ring, matvec_stage_state * state, const int row_begin, const int row_end) {
    const int lane       = threadIdx.x;
    const int step_bytes = args.slices*matvec_chunk_bytes(dot::type);

    if (!args.constant_weights) {
        ggml_cuda_pdl_sync();
    }

    // The round before the first counts as complete.
    matvec_ring_cursor at;
    matvec_ring_cursor oldest = {args.stages - args.in_flight, 1};

    for (int batch = row_begin; batch < row_end; batch += args.batch_rows) {
        for (int offset = 0; offset < args.row_bytes; offset += step_bytes) {
            for (int first = batch; first < min(batch + args.batch_rows, row_end); first += args.stage_rows) {
                int row = min(first + lane, row_end - 1);
                const matvec_matrix m = matvec_locate<n_matrices>(args, row);

                // A row is copied with its neighbors' bytes, out to multiples of 16.
                const char * src    = m.x + row*m.stride_x + offset;
                const int    lead   = dot::aligned ? 0 : (uintptr_t) src % 16;
                const int    nbytes = lane < args.stage_rows && first + lane < row_end ? GGML_PAD(lead + min(step_bytes, args.row_bytes - offset), 16) : 0;

                matvec_ring_wait(&state[at.stage].empty, at.parity ^ 1);
                matvec_ring_wait(&state[oldest.stage].full, oldest.parity);
                if (!dot::aligned) {
                    state[at.stage].lead[lane] = lead;
                }
                matvec_ring_fill(&state[at.stage].full, ring + (at.stage*args.stage_rows + lane)*args.stride_stage_row, src - lead, nbytes);

                at.advance(args.stages);
                oldest.advance(args.stages);
            }
        }
    }

    // Nothing is left to load. Until the last stage is multiplied, often after a long wait for the input, fetch for the next launch.
    const matvec_ring_cursor last = at.previous(args.stages);
    matvec_ring_wait(&state[last.stage].full, last.parity);
    matvec_look_ahead(args.next, &state[last.stage].empty, last.parity);
}

template <typename dot, int n_matrices>
static __device__ __forceinline__ void matvec_multiply_warp(
        const matvec_args & args, char * ring, matvec_stage_state * state, const int threads, const int row_begin, const int row_end) {
    const int tile_row = (int) threadIdx.y >= args.slices ? MATVEC_TILE_ROWS : 0;
    const int slice    = tile_row ? threadIdx.y - args.slices : threadIdx.y;
    const int lane_row = tile_row + threadIdx.x/4;

    const int    stage_bytes  = args.stage_rows*args.stride_stage_row;
    const char * lane_weights = matvec_pin(ring + lane_row*args.stride_stage_row + slice*matvec_chunk_bytes(dot::type));
    state = matvec_pin(state);

    // The sums of each slice, in the order of the threads that finish them.
    float *   partial = matvec_pin((float *) (ring + args.stages*stage_bytes));
    const int tid     = threadIdx.y*WARP_SIZE + threadIdx.x;
    const int out_col = dot::light ? 0   : tid / args.batch_rows;
    const int out_row = dot::light ? tid : tid % args.batch_rows;

    const bool gated = n_matrices == 1 && args.gated;

    // The last step can have slices without weights.
    const int  last_chunk = args.y.padded/MATVEC_CHUNK - 1;
    const auto load_step  = [&](dot & d, const int step) { d.load(args.y, args.ncols, min(step*args.slices + slice, last_chunk)); };
    const auto barrier    = [&] { asm volatile("bar.sync 1, %0;" :: "r"(threads) : "memory"); };

    // This thread's result in a batch.
    const auto locate_result = [&](const int batch, const float * & bias, float * & dst) {
        int row = min(batch + out_row, row_end - 1);
        const matvec_matrix m = matvec_locate<n_matrices>(args, row);

        const bool has_out = out_col < args.ncols && batch + out_row < row_end;
        bias = has_out && m.bias                  ? m.bias + (int64_t) out_col*m.stride_bias + row : nullptr;
        dst  = has_out && !(gated && out_row % 2) ? m.dst  + (int64_t) out_col*m.rows        + row : nullptr;
    };

    // The addresses are ready before the wait, since all that comes after it adds to the time of a token.
    const float * bias_at;
    float *       dst;
    locate_result(row_begin, bias_at, dst);
    asm volatile("" : "+l"(bias_at), "+l"(dst));

    ggml_cuda_pdl_sync();

    dot d;
    load_step(d, 0);

    matvec_ring_cursor at;
    for (int batch = row_begin; ; ) {
        const int   rows = min(args.batch_rows, row_end - batch);
        const float bias = bias_at ? *bias_at : 0.0f;

        for (int step = 0; step < args.steps; ++step) {
            const int  n_blocks  = (args.row_bytes - (step*args.slices + slice)*matvec_chunk_bytes(dot::type)) / MATVEC_BLOCK_BYTES;
            const int  next_step = step + 1 < args.steps ? step + 1 : 0;
            const bool reload    = args.steps > 1 && (next_step > 0 || batch + rows < row_end);

            if (dot::light && reload) {
                matvec_prefetch_chunk(args.y, min(next_step*args.slices + slice, last_chunk));
            }

            float * sums = partial + slice*threads + tile_row;
#pragma unroll 1
            for (int first = 0; first < rows; first += args.stage_rows, sums += args.stage_rows) {
                matvec_stage_state & stage = state[at.stage];
                matvec_ring_wait(&stage.full, at.parity);

                const char * weights = lane_weights + at.stage*stage_bytes;
                d.multiply(weights + (dot::aligned ? 0 : stage.lead[lane_row]), weights + 8*args.stride_stage_row + (dot::aligned ? 0 : stage.lead[lane_row + 8]),
                    n_blocks, args.ncols, [&](const int r, const int col, const float sum) {
                        float & slot = sums[col*args.batch_rows + r];
                        slot = step == 0 ? sum : slot + sum;
                    });

                matvec_ring_arrive(&stage.empty);
                at.advance(args.stages);
            }

            if (reload) {
                load_step(d, next_step);
            }
        }

        barrier();
        float result = 0.0f;
        float terms[MATVEC_MAX_WARPS];
#pragma unroll
        for (int i = 0; i < MATVEC_MAX_WARPS; ++i) {
            terms[i] = partial[min(i, args.slices - 1)*threads + tid];
        }
#pragma unroll
        for (int i = 0; i < MATVEC_MAX_WARPS; ++i) {
            result = fmaf(terms[i], i < args.slices ? 1.0f : 0.0f, result);
        }
        result += bias;

        if (gated) {
            result = ggml_cuda_op_glu_single(args.glu_op, ggml_cuda_shfl_xor(result, 1), result, args.glu_limit);
        }
        if (dst) {
            *dst = result;
        }

        batch += rows;
        if (batch == row_end) {
            return;
        }
        locate_result(batch, bias_at, dst);
        barrier();
    }
}

#endif // AMPERE_MMA_AVAILABLE

// A gated pair counts as one matrix.
template <typename dot, int n_matrices>
static __device__ __forceinline__ void matvec_block(const matvec_args & args) {
#ifdef AMPERE_MMA_AVAILABLE
    extern __shared__ int4        matvec_ring[];
    __shared__ matvec_stage_state state[MATVEC_MAX_STAGES];

    const int warps     = args.slices*args.stage_rows/MATVEC_TILE_ROWS; // that multiply
    const int row_begin = blockIdx.x*args.rows_per_block;
    const int row_end   = min(args.rows, row_begin + args.rows_per_block);

    ggml_cuda_pdl_lc();
    if (threadIdx.x == 0) {
        for (int i = threadIdx.y; i < args.stages; i += blockDim.y) {
            matvec_ring_init(&state[i].full,  WARP_SIZE);
            matvec_ring_init(&state[i].empty, warps*WARP_SIZE);
        }
        matvec_ring_publish();
    }
    __syncthreads();

    if ((int) threadIdx.y < warps) {
        matvec_multiply_warp<dot, n_matrices>(args, (char *) matvec_ring, state, warps*WARP_SIZE, row_begin, row_end);
    } else {
        matvec_load_warp<dot, n_matrices>(args, (char *) matvec_ring, state, row_begin, row_end);
    }
#else
    GGML_UNUSED(args);
    NO_DEVICE_CODE;
#endif // AMPERE_MMA_AVAILABLE
}

// Two blocks share an SM with one column. More columns need the registers more than the overlap.
#define MATVEC_LAUNCH_BOUNDS(dot) __launch_bounds__((MATVEC_MAX_WARPS + 1)*WARP_SIZE, dot::light ? 2 : 1)

template <template <typename> class kernels, ggml_type type, bool aligned>
static matvec_kernel matvec_select_columns(const int ncols) {
    return ncols == 1 ? kernels<matvec_dot_column<type, aligned>>::kernel : kernels<matvec_dot_columns<type, aligned>>::kernel;
}

// Picks kernels<dot>::kernel for a launch.
template <template <typename> class kernels>
static matvec_kernel matvec_select(const ggml_type type, const matvec_args & args) {
    if (type == GGML_TYPE_Q2_0) {
        return args.aligned ? matvec_select_columns<kernels, GGML_TYPE_Q2_0, true>(args.ncols) : matvec_select_columns<kernels, GGML_TYPE_Q2_0, false>(args.ncols);
    }
    return args.aligned ? matvec_select_columns<kernels, GGML_TYPE_Q1_0, true>(args.ncols) : matvec_select_columns<kernels, GGML_TYPE_Q1_0, false>(args.ncols);
}
