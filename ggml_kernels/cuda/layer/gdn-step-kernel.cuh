#pragma once

// One token of each sequence through a gated delta net layer, with its two states updated where they lie in the cache.
//
// A sequence may continue from the cell that another one is about to overwrite. So one thread handles the same values of all
// the sequences, and loads them all before it stores any.

#include "ggml-cuda/common.cuh"
#include "ggml-cuda/unary.cuh"
#include "ggml-cuda/device/vec4.cuh"

static constexpr int GDN_STEP_HEAD     = 4*WARP_SIZE; // a row of the state is one float4 a lane
static constexpr int GDN_STEP_TAPS     = 4;
static constexpr int GDN_STEP_MAX_SEQS = 8;
static constexpr int GDN_STEP_THREADS  = 256;

// A sequence reads cell ids[s] and writes cell first + s.
struct gdn_step_cache {
    float *         data;
    const int32_t * ids;
    int64_t         stride;
    int             first;

    __device__ __forceinline__ float * own(const int s) const {
        return data + (first + s)*stride;
    }

    // Calls load(s, cell) for each sequence. The two cells are nearly always the same, so the first try does not wait for ids.
    template <int max_seqs, typename F>
    __device__ __forceinline__ void gather(const int n_seqs, const F & load) const {
        int id[max_seqs];
#pragma unroll
        for (int s = 0; s < max_seqs; ++s) {
            if (s < n_seqs) {
                id[s] = ids[s];
                load(s, own(s));
            }
        }
#pragma unroll
        for (int s = 0; s < max_seqs; ++s) {
            if (s < n_seqs && id[s] != first + s) {
                load(s, data + id[s]*stride);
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
    int n_seqs;
    int k_heads;
    int v_heads;
    int channels; // q, k and v

    const float *  qkv;
    int64_t        stride_qkv;
    const float *  taps;
    gdn_step_cache conv;

    gdn_step_gate alpha;
    gdn_step_gate beta;
    const float * dt_bias;
    const float * a;

    float * mixed; // between the kernels, for each sequence: q, k and v, then the decay and the beta of each head

    float          eps[2];   // of the norms of q and k
    float          scale[2];
    gdn_step_cache state;
    float *        dst;

    __host__ __device__ __forceinline__ int stride_mixed() const {
        return channels + GGML_PAD(2*v_heads, 4);
    }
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

template <int max_seqs>
static __device__ __forceinline__ void gdn_step_convolve(const gdn_step_args & args, const int c) {
    constexpr int kept = GDN_STEP_TAPS - 1;

    ggml_cuda_prefetch_l2(args.taps + c*GDN_STEP_TAPS);
    ggml_cuda_prefetch_l2(args.conv.own(0) + c*kept);
    gdn_step_wait(args);

    const float4 taps = vec4_load(args.taps + c*GDN_STEP_TAPS);

    float4 window[max_seqs];
#pragma unroll
    for (int s = 0; s < max_seqs; ++s) {
        window[s].w = s < args.n_seqs ? args.qkv[s*args.stride_qkv + c] : 0.0f;
    }
    args.conv.gather<max_seqs>(args.n_seqs, [&](const int s, const float * cell) {
        window[s].x = cell[c*kept + 0];
        window[s].y = cell[c*kept + 1];
        window[s].z = cell[c*kept + 2];
    });

#pragma unroll
    for (int s = 0; s < max_seqs; ++s) {
        if (s < args.n_seqs) {
            args.mixed[s*args.stride_mixed() + c] = ggml_cuda_op_silu_single(vec4_dot(window[s], taps));

            float * cell = args.conv.own(s);
            cell[c*kept + 0] = window[s].y;
            cell[c*kept + 1] = window[s].z;
            cell[c*kept + 2] = window[s].w;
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

// One gate of one head of one sequence, by a whole block.
static __device__ __forceinline__ void gdn_step_gates(const gdn_step_args & args, const int index) {
    __shared__ float sums[GDN_STEP_THREADS/WARP_SIZE];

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

    float value = !gate.weights              ? (threadIdx.x == 0 ? x[head] : 0.0f) :
                  gate.type == GGML_TYPE_F32 ? gdn_step_dot((const float *) w, x, gate.ne0) : gdn_step_dot((const nv_bfloat16 *) w, x, gate.ne0);

    value = warp_reduce_sum<WARP_SIZE>(value);
    if (threadIdx.x % WARP_SIZE == 0) {
        sums[threadIdx.x / WARP_SIZE] = value;
    }
    __syncthreads();
    if (threadIdx.x != 0) {
        return;
    }
#pragma unroll
    for (int i = 1; i < GDN_STEP_THREADS/WARP_SIZE; ++i) {
        value += sums[i];
    }

    const float dt = value + dt_bias;
    args.mixed[s*args.stride_mixed() + args.channels + slot] =
        is_beta ? 1.0f / (1.0f + expf(-value)) : expf(a * (dt > 20.0f ? dt : log1pf(expf(dt))));
}

// The first blocks do the convolution, one channel a thread. The rest do the gates.
template <int max_seqs>
__launch_bounds__(GDN_STEP_THREADS)
static __global__ void gdn_step_conv(const gdn_step_args args) {
    const int conv_blocks = (args.channels + GDN_STEP_THREADS - 1) / GDN_STEP_THREADS;

    if ((int) blockIdx.x >= conv_blocks) {
        gdn_step_gates(args, blockIdx.x - conv_blocks);
    } else if (const int c = blockIdx.x*GDN_STEP_THREADS + threadIdx.x; c < args.channels) {
        gdn_step_convolve<max_seqs>(args, c);
    }
}

// The rows of the state that 32 threads update: as many as keep it within 32 registers.
static constexpr __host__ __device__ int gdn_step_rows(const int max_seqs) {
    return max_seqs <= 2 ? 4 : GDN_STEP_MAX_SEQS/max_seqs;
}

// The delta rule. Row r of a head's state, with q and k normalized:
//     delta = beta*(v[r] - decay*row.k)    row = decay*row + delta*k    dst[r] = row.q / sqrt(head size)
// The norms and the last product follow from sums over the old values, so all the sums are reduced together.
template <int max_seqs>
__launch_bounds__(GDN_STEP_THREADS)
static __global__ void gdn_step_state(const gdn_step_args args) {
    constexpr int rows = gdn_step_rows(max_seqs);

    const int lane   = threadIdx.x % WARP_SIZE;
    const int row    = (blockIdx.x*GDN_STEP_THREADS + threadIdx.x) / WARP_SIZE * rows;
    const int head   = row / GDN_STEP_HEAD;
    const int k_head = head % args.k_heads;
    const int offset = row*GDN_STEP_HEAD + 4*lane;

    ggml_cuda_pdl_lc();

    // See gdn_step_wait for why this may come first.
    float4 state[max_seqs][rows];
    args.state.gather<max_seqs>(args.n_seqs, [&](const int s, const float * cell) {
#pragma unroll
        for (int r = 0; r < rows; ++r) {
            state[s][r] = vec4_load(cell + offset + r*GDN_STEP_HEAD);
        }
    });
    ggml_cuda_pdl_sync();

    struct token {
        float4 q, k;
        float  v[rows], decay, beta;
    };
    const auto load_token = [&](const int s) {
        const float * mixed = args.mixed + s*args.stride_mixed();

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
    token next = load_token(0);

    const auto dot = [](const float4 a, const float4 b) { return warp_reduce_sum<WARP_SIZE>(vec4_dot(a, b)); };

#pragma unroll
    for (int s = 0; s < max_seqs; ++s) {
        if (s >= args.n_seqs) {
            break;
        }
        const token t = next;
        if (s + 1 < max_seqs && s + 1 < args.n_seqs) {
            next = load_token(s + 1);
        }

        const float q_scale = args.scale[0] * rsqrtf(dot(t.q, t.q) * (1.0f/GDN_STEP_HEAD) + args.eps[0]) * rsqrtf(GDN_STEP_HEAD);
        const float k_scale = args.scale[1] * rsqrtf(dot(t.k, t.k) * (1.0f/GDN_STEP_HEAD) + args.eps[1]);
        const float kq      = dot(t.k, t.q);

        float row_k[rows];
        float row_q[rows];
#pragma unroll
        for (int r = 0; r < rows; ++r) {
            row_k[r] = dot(state[s][r], t.k);
            row_q[r] = dot(state[s][r], t.q);
        }

#pragma unroll
        for (int r = 0; r < rows; ++r) {
            const float step = t.beta * (t.v[r] - t.decay*row_k[r]*k_scale) * k_scale;
            *(float4 *) (args.state.own(s) + offset + r*GDN_STEP_HEAD) = vec4_fma(t.k, vec4_of(step), vec4_mul(state[s][r], t.decay));
            if (lane == r) {
                args.dst[s*args.v_heads*GDN_STEP_HEAD + row + r] = (t.decay*row_q[r] + step*kq) * q_scale;
            }
        }
    }
}
