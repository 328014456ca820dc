#pragma once

// A few tokens of each sequence through a gated delta net layer, with its two states updated where they lie in the cache.
// A column is one token of one sequence.
//
// A sequence may continue from the cell that another one is about to overwrite. So one block handles the same values of all
// the sequences, and loads them all before it stores any.

#include "ggml-cuda/common.cuh"
#include "ggml-cuda/unary.cuh"
#include "ggml-cuda/device/vec4.cuh"

static constexpr int GDN_STEP_HEAD     = 4*WARP_SIZE; // a row of the state is one float4 a lane
static constexpr int GDN_STEP_TAPS     = 4;
static constexpr int GDN_STEP_WARPS    = 8;
static constexpr int GDN_STEP_THREADS  = GDN_STEP_WARPS*WARP_SIZE;
static constexpr int GDN_STEP_MAX_OWN  = 8; // the columns or sequences of a thread
static constexpr int GDN_STEP_MAX_COLS = GDN_STEP_WARPS*GDN_STEP_MAX_OWN;

// A sequence reads cell ids[s] and writes cell first + s. Snapshot k is the state k tokens before the last.
struct gdn_step_cache {
    float *         data;
    const int32_t * ids;
    int64_t         stride;
    int64_t         stride_snapshot;
    int             first;

    __device__ __forceinline__ float * own(const int s, const int snapshot = 0) const {
        return data + (first + s)*stride + snapshot*stride_snapshot;
    }

    // Calls load(k, cell) for each k under count, with the cell of sequence(k). It is nearly always its own, so the first try does not wait for ids.
    template <int most, typename S, typename F>
    __device__ __forceinline__ void gather(const int count, const S & sequence, const F & load) const {
        int id[most];
#pragma unroll
        for (int k = 0; k < most; ++k) {
            if (k < count) {
                id[k] = ids[sequence(k)];
                load(k, own(sequence(k)));
            }
        }
#pragma unroll
        for (int k = 0; k < most; ++k) {
            if (k < count && id[k] != first + sequence(k)) {
                load(k, data + id[k]*stride);
            }
        }
    }
};

// The input of a gate, one value a head: given, or the product of rows of F32 or BF16 weights with x.
struct gdn_step_gate {
    const float * x;
    int64_t       stride_x;
    const char *  weights; // or nullptr
    int64_t       stride_weights;
    ggml_type     type;
    int           ne0;
};

struct gdn_step_args {
    int   n_seqs;
    uint3 n_tokens;    // of each sequence; fastdiv
    int   n_snapshots; // at least the last state
    int   k_heads;
    int   v_heads;
    int   channels;    // q, k and v

    // The warps of a block that share out the columns, or the sequences, are 2 to the power of these.
    int log_conv_warps;
    int log_state_warps;

    const float *  qkv;
    int64_t        stride_qkv;
    const float *  taps;
    gdn_step_cache conv;

    gdn_step_gate alpha;
    gdn_step_gate beta;
    const float * dt_bias;
    const float * a;

    float * mixed; // between the kernels, for each column: q, k and v, then the decay and the beta of each head

    float          eps[2];   // of the norms of q and k
    float          scale[2];
    gdn_step_cache state;
    float *        dst;

    __host__ __device__ __forceinline__ int ncols()        const { return n_seqs*n_tokens.z; }
    __host__ __device__ __forceinline__ int stride_mixed() const { return channels + GGML_PAD(2*v_heads, 4); }
    __host__ __device__ __forceinline__ int conv_blocks()  const { return ((channels << log_conv_warps) + GDN_STEP_THREADS - 1)/GDN_STEP_THREADS; }

    __host__ __device__ __forceinline__ bool projects() const { return alpha.weights || beta.weights; }
};

// The first kernel lets the second start only after its own wait. The blocks of the second then find empty SMs and spread over them,
// and all that ran before the first is complete, so they can load the state while it runs.
static __device__ __forceinline__ void gdn_step_wait(const gdn_step_args & args) {
    const int sectors = args.v_heads*GDN_STEP_HEAD*GDN_STEP_HEAD/8;
    for (int i = blockIdx.x*GDN_STEP_THREADS + threadIdx.x; i < sectors; i += gridDim.x*GDN_STEP_THREADS) {
        ggml_cuda_prefetch_l2(args.state.own(0) + 8*i);
    }
    ggml_cuda_pdl_sync();
    ggml_cuda_pdl_lc();
}

// A thread has one channel of its columns.
template <int most>
static __device__ __forceinline__ void gdn_step_convolve(const gdn_step_args & args) {
    constexpr int kept = GDN_STEP_TAPS - 1;

    const int warp    = threadIdx.x/WARP_SIZE;
    const int channel = ((blockIdx.x*GDN_STEP_WARPS + warp) >> args.log_conv_warps)*WARP_SIZE + threadIdx.x % WARP_SIZE;
    const int c       = min(channel, args.channels - 1);
    const int first   = (warp & ((1 << args.log_conv_warps) - 1))*most;
    const int count   = channel == c ? args.ncols() - first : 0;

    const auto place = [&](const int k) { return fast_div_modulo(first + k, args.n_tokens); }; // the sequence and the token

    ggml_cuda_prefetch_l2(args.taps + c*GDN_STEP_TAPS);
    ggml_cuda_prefetch_l2(args.conv.own(0) + c*kept);
    gdn_step_wait(args);

    const float4 taps = vec4_load(args.taps + c*GDN_STEP_TAPS);

    float window[most][GDN_STEP_TAPS] = {};
#pragma unroll
    for (int i = 0; i < most*GDN_STEP_TAPS; ++i) {
        if (const int k = i/GDN_STEP_TAPS, back = kept - i % GDN_STEP_TAPS; k < count && back <= (int) place(k).y) {
            window[k][kept - back] = args.qkv[(first + k - back)*args.stride_qkv + c];
        }
    }
    args.conv.gather<most>(count, [&](const int k) { return (int) place(k).x; }, [&](const int k, const float * cell) {
#pragma unroll
        for (int tap = 0; tap < kept; ++tap) {
            if (const int at = place(k).y + tap; at < kept) {
                window[k][tap] = cell[c*kept + at];
            }
        }
    });
    if (args.log_conv_warps > 0) {
        __syncthreads();
    }

#pragma unroll
    for (int k = 0; k < most; ++k) {
        if (k >= count) {
            break;
        }
        const float (&w)[GDN_STEP_TAPS] = window[k];
        args.mixed[(first + k)*args.stride_mixed() + c] = ggml_cuda_op_silu_single(vec4_dot(make_float4(w[0], w[1], w[2], w[3]), taps));

        if (const int snapshot = args.n_tokens.z - 1 - place(k).y; snapshot < args.n_snapshots) {
            float * cell = args.conv.own(place(k).x, snapshot);
            cell[c*kept + 0] = w[1];
            cell[c*kept + 1] = w[2];
            cell[c*kept + 2] = w[3];
        }
    }
}

// This thread's share of a row of weights times x.
template <typename T>
static __device__ __forceinline__ float gdn_step_dot(const T * w, const float * x, const int ne0) {
    constexpr int batch = 5; // loads in flight; a hidden size up to 5120 is one trip to L2

    float sum = 0.0f;
    for (int i0 = 4*threadIdx.x; i0 < ne0; i0 += 4*batch*GDN_STEP_THREADS) {
#pragma unroll
        for (int k = 0; k < batch; ++k) {
            const int   i    = i0 + 4*k*GDN_STEP_THREADS;
            const int   safe = i < ne0 ? i : i0;
            const float dot  = vec4_dot(vec4_load(w + safe), vec4_load(x + safe));
            sum += i < ne0 ? dot : 0.0f;
        }
    }
    return sum;
}

// One gate of one head of one column: by a whole block if any has a projection, and else by a thread.
static __device__ __forceinline__ void gdn_step_gates(const gdn_step_args & args, const int block) {
    __shared__ float sums[GDN_STEP_WARPS];

    const int  index   = args.projects() ? block : min(block*GDN_STEP_THREADS + (int) threadIdx.x, 2*args.v_heads*args.ncols() - 1);
    const bool writes  = args.projects() ? threadIdx.x == 0 : index == (int) (block*GDN_STEP_THREADS + threadIdx.x);
    const int  s       = index / (2*args.v_heads);
    const int  slot    = index % (2*args.v_heads);
    const bool is_beta = slot >= args.v_heads;
    const int  head    = slot - is_beta*args.v_heads;

    const gdn_step_gate gate = is_beta ? args.beta : args.alpha;
    const char *        w    = gate.weights + head*gate.stride_weights;
    const float *       x    = gate.x + s*gate.stride_x;

    for (int i = 32*threadIdx.x; gate.weights && i < gate.ne0*(gate.type == GGML_TYPE_F32 ? 4 : 2); i += 32*GDN_STEP_THREADS) {
        ggml_cuda_prefetch_l2(w + i);
    }
    ggml_cuda_prefetch_l2(args.dt_bias + head);
    ggml_cuda_prefetch_l2(args.a + head);
    gdn_step_wait(args);

    const float dt_bias = args.dt_bias[head];
    const float a       = args.a[head];

    float value = !gate.weights              ? (writes ? x[head] : 0.0f) :
                  gate.type == GGML_TYPE_F32 ? gdn_step_dot((const float *) w, x, gate.ne0) : gdn_step_dot((const nv_bfloat16 *) w, x, gate.ne0);

    if (args.projects()) {
        value = warp_reduce_sum<WARP_SIZE>(value);
        if (threadIdx.x % WARP_SIZE == 0) {
            sums[threadIdx.x / WARP_SIZE] = value;
        }
        __syncthreads();
#pragma unroll
        for (int i = 1; i < GDN_STEP_WARPS; ++i) {
            value += sums[i];
        }
    }
    if (!writes) {
        return;
    }

    const float dt = value + dt_bias;
    args.mixed[s*args.stride_mixed() + args.channels + slot] =
        is_beta ? 1.0f / (1.0f + expf(-value)) : expf(a * (dt > 20.0f ? dt : log1pf(expf(dt))));
}

// The first blocks do the convolution. The rest do the gates.
template <int most>
__launch_bounds__(GDN_STEP_THREADS)
static __global__ void gdn_step_conv(const gdn_step_args args) {
    if ((int) blockIdx.x >= args.conv_blocks()) {
        gdn_step_gates(args, blockIdx.x - args.conv_blocks());
    } else {
        gdn_step_convolve<most>(args);
    }
}

// The rows of the state that 32 threads update: as many as keep it within 32 registers.
static constexpr __host__ __device__ int gdn_step_rows(const int max_seqs) {
    return max_seqs <= 2 ? 4 : GDN_STEP_MAX_OWN/max_seqs;
}

// The warp's sums of n values, in all lanes. A lane gives half of what it has away at each step, which takes half the shuffles of n reductions.
template <int n>
static __device__ __forceinline__ void gdn_step_sum(float (&values)[n]) {
    constexpr int padded = n <= 8 ? 8 : 16;
    static_assert(n <= padded, "a lane ends with one value");

    float own[padded] = {};
#pragma unroll
    for (int i = 0; i < n; ++i) {
        own[i] = values[i];
    }
#pragma unroll
    for (int step = 1; step <= 5; ++step) {
        const int  offset = WARP_SIZE >> step;
        const int  half   = padded >> step;
        const bool upper  = half > 0 && threadIdx.x & offset;
#pragma unroll
        for (int i = 0; i < padded/2; ++i) {
            if (i == 0 || i < half) {
                own[i] = (upper ? own[i + half] : own[i]) + ggml_cuda_shfl_xor(upper ? own[i] : own[i + half], offset, WARP_SIZE);
            }
        }
    }
#pragma unroll
    for (int i = 0; i < n; ++i) {
        values[i] = ggml_cuda_shfl(own[0], i*WARP_SIZE/padded, WARP_SIZE);
    }
}

// The delta rule. Row r of a head's state, with q and k normalized:
//     delta = beta*(v[r] - decay*row.k)    row = decay*row + delta*k    dst[r] = row.q / sqrt(head size)
// The norms and the last product follow from sums over the old values, so all the sums are reduced together.
template <int max_seqs>
__launch_bounds__(GDN_STEP_THREADS)
static __global__ void gdn_step_state(const gdn_step_args args) {
    constexpr int rows = gdn_step_rows(max_seqs);

    const int lane   = threadIdx.x % WARP_SIZE;
    const int warp   = blockIdx.x*GDN_STEP_WARPS + threadIdx.x/WARP_SIZE;
    const int first  = (warp & ((1 << args.log_state_warps) - 1))*max_seqs;
    const int count  = args.n_seqs - first;
    const int row    = (warp >> args.log_state_warps)*rows;
    const int head   = row / GDN_STEP_HEAD;
    const int k_head = head % args.k_heads;
    const int offset = row*GDN_STEP_HEAD + 4*lane;

    ggml_cuda_pdl_lc();

    // See gdn_step_wait for why this may come first.
    float4 state[max_seqs][rows] = {};
    args.state.gather<max_seqs>(count, [&](const int s) { return first + s; }, [&](const int s, const float * cell) {
#pragma unroll
        for (int r = 0; r < rows; ++r) {
            state[s][r] = vec4_load(cell + offset + r*GDN_STEP_HEAD);
        }
    });
    if (args.log_state_warps > 0) {
        __syncthreads();
    }
    ggml_cuda_pdl_sync();

    // Sequences past the last repeat it and store nothing, so that the halves of a wider warp stay together.
    struct token {
        float4 q, k;
        float  v[rows], decay, beta;
    };
    const auto load_token = [&](const int s, const int i) {
        const float * mixed = args.mixed + (min(first + s, args.n_seqs - 1)*args.n_tokens.z + i)*args.stride_mixed();

        token t;
        t.q     = vec4_load(mixed + k_head*GDN_STEP_HEAD + 4*lane);
        t.k     = vec4_load(mixed + (args.k_heads + k_head)*GDN_STEP_HEAD + 4*lane);
        t.decay = mixed[args.channels + head];
        t.beta  = mixed[args.channels + args.v_heads + head];
#pragma unroll
        for (int r = 0; r < rows; ++r) {
            t.v[r] = mixed[2*args.k_heads*GDN_STEP_HEAD + row + r];
        }
        return t;
    };
    token next = load_token(0, 0);

#pragma unroll 1
    for (int i = 0, snapshot = args.n_tokens.z - 1; snapshot >= 0; ++i, --snapshot) {
#pragma unroll
        for (int s = 0; s < max_seqs; ++s) {
            const token t = next;
            if (const bool more = s + 1 < max_seqs; more || snapshot > 0) {
                next = load_token(more ? s + 1 : 0, more ? i : i + 1);
            }

            float dots[3 + 2*rows] = {vec4_dot(t.q, t.q), vec4_dot(t.k, t.k), vec4_dot(t.k, t.q)};

            float * row_k = dots + 3;
            float * row_q = row_k + rows;
#pragma unroll
            for (int r = 0; r < rows; ++r) {
                row_k[r] = vec4_dot(state[s][r], t.k);
                row_q[r] = vec4_dot(state[s][r], t.q);
            }
            gdn_step_sum(dots);

            const float q_scale = args.scale[0] * rsqrtf(dots[0] * (1.0f/GDN_STEP_HEAD) + args.eps[0]) * rsqrtf(GDN_STEP_HEAD);
            const float k_scale = args.scale[1] * rsqrtf(dots[1] * (1.0f/GDN_STEP_HEAD) + args.eps[1]);
            const float kq      = dots[2];

#pragma unroll
            for (int r = 0; r < rows; ++r) {
                const float step = t.beta * (t.v[r] - t.decay*row_k[r]*k_scale) * k_scale;

                state[s][r] = vec4_fma(t.k, vec4_of(step), vec4_mul(state[s][r], t.decay));
                if (s < count && snapshot < args.n_snapshots) {
                    *(float4 *) (args.state.own(first + s, snapshot) + offset + r*GDN_STEP_HEAD) = state[s][r];
                }
                if (s < count && lane == r) {
                    args.dst[((first + s)*args.n_tokens.z + i)*args.v_heads*GDN_STEP_HEAD + row + r] = (t.decay*row_q[r] + step*kq) * q_scale;
                }
            }
        }
    }
}
