#pragma once

// The mat-vec of experts. A block has the same rows of several matrices, its parts: up and gate of one slot, or down of all slots of a token.
// So neither the GLU nor the sum over experts leaves the block.
//
// The warps along the rows are a consumer. Consumers go over the parts, and then across the rows. Each warp leaves a term for each of its rows.
// One more warp, the router, chooses the experts while the others quantize the input. Doing so in each block is quicker than a launch that does it once.
// While the others multiply, it finds the factor of each term and the offset of each row.

#include "experts-choose.cuh"
#include "matvec-kernel.cuh"

// A bulk copy is much quicker between multiples of so many bytes. No buffer starts inside such a line.
static constexpr int EXPERTS_LINE = 128;

struct experts_matvec_args {
    matvec_args      product; // a block's rows are one batch
    experts_choices  choices;
    experts_router   router;
    experts_sum_args sum;

    // Where a launch with a router leaves its choices for the one that sums.
    int32_t * ids;
    float *   weights;

    int64_t stride_token; // of the input
    int     stride_slot;

    int n_parts;
    int n_columns;  // of the input, in a block
    int part_terms; // from one part's terms to the next one's
    int has_bias;

    // fastdiv
    uint3 token_blocks; // in blockIdx.y
    uint3 k_warps;
    uint3 part_warps;
    uint3 padded;

    // Shared memory has the rings, the columns, the terms, and then these.
    int ring_bytes;  // of a warp, or of a consumer
    int stage_bytes; // of a consumer's ring, or else 0
    int factors_offset;
    int offsets_offset;
};

#ifdef AMPERE_MMA_AVAILABLE

struct experts_block {
    const experts_matvec_args & args;

    const int token;
    const int first_slot;
    const int workers; // threads

    __device__ __forceinline__ experts_block(const experts_matvec_args & args, const uint2 place) :
        args(args), token(place.x), first_slot(place.y), workers((blockDim.y - 1)*WARP_SIZE) {}

    __device__ __forceinline__ bool sums()               const { return args.sum.dst; }
    __device__ __forceinline__ int  slot(const int part) const { return sums() ? part : first_slot; }

    // The choices that the block needs. They come in turn, so the first slots start first.
    __device__ __forceinline__ int n_choices() const { return sums() ? args.choices.n_used : first_slot < args.choices.n_used ? first_slot + 1 : 0; }

    __device__ __forceinline__ bool exists(const int expert) const { return (uint32_t) expert < (uint32_t) args.choices.n_experts; }

    __device__ __forceinline__ const matvec_matrix & matrix(const int part) const {
        return args.product.matrices[((slot(part) == args.choices.n_used) << args.product.gated) + (part & args.product.gated)];
    }

    // By the workers. Each warp also leaves its sum of squares.
    __device__ __forceinline__ void quantize(char * columns, float * squares) const {
        constexpr int at_once = 4; // loads in flight

        const matvec_args & product = args.product;

        const int     end    = args.n_columns*args.padded.z;
        const int     stride = matvec_values::size*workers;
        const float * floats = product.floats.x + token*args.stride_token + (int64_t) first_slot*args.stride_slot;

        float sum = 0.0f;
#pragma unroll 1
        for (int first = matvec_values::size*matvec_thread(); first < end; first += at_once*stride) {
            matvec_values x[at_once];
#pragma unroll
            for (int k = 0; k < at_once; ++k) {
                if (first + k*stride < end) {
                    const uint2 at = fast_div_modulo(first + k*stride, args.padded);
                    x[k] = matvec_values::load(floats, at.x*product.ne0 + at.y, (int) at.y < product.ne0, 0.0f);
                }
            }
#pragma unroll
            for (int k = 0; k < at_once; ++k) {
                if (first + k*stride < end) {
                    const uint2 at = fast_div_modulo(first + k*stride, args.padded);
                    if (product.floats.norm) {
                        x[k].weigh(product, at.y, sum);
                    }
                    x[k].quantize(columns + at.x*product.y.stride, args.padded.z, at.y);
                }
            }
        }
        if (product.floats.norm) {
            matvec_leave_squares(sum, squares);
        }
    }

    // By the router. A term's factor is its expert's weight, or the scale of the norm. A row's offset is its biases and its residual.
    __device__ __forceinline__ void prepare(const matvec_role & role, const experts_chosen & chosen, const float * squares, float * factors, float * offsets) const {
        const matvec_args & product = args.product;

        const int lane = threadIdx.x;

        float weight = 1.0f; // of part `lane`
        float scale  = 1.0f;
        if (sums()) {
            weight = args.sum.scale*args.sum.weights[token*args.n_parts + min(lane, args.n_parts - 1)];
        } else if (product.floats.norm) {
            scale = matvec_norm_scale(product, squares, blockDim.y - 1);
        }

#pragma unroll 1
        for (int first = 0; first < product.k_padded; first += WARP_SIZE) {
            const float factor = scale*ggml_cuda_shfl(weight, min((int) fast_div_modulo(first + lane, args.k_warps).x, args.n_parts - 1));
            if (first + lane < product.k_padded) {
                factors[first + lane] = factor;
            }
        }

#pragma unroll 1
        for (int first = role.row_begin; first < role.row_end; first += WARP_SIZE) {
            const int row = min(first + lane, role.row_end - 1);

            float2 offset = {args.sum.residual ? args.sum.residual[(int64_t) token*args.sum.ne0 + row] : 0.0f, 0.0f};
#pragma unroll 4
            for (int part = 0; part < (args.has_bias ? args.n_parts : 0); ++part) {
                const matvec_matrix & m      = matrix(part);
                const int             expert = chosen.ids[slot(part)];

                const float bias = ggml_cuda_shfl(weight, part)*(m.bias && exists(expert) ? m.bias[(int64_t) expert*m.stride_bias + row] : 0.0f);
                offset.x += part & product.gated ? 0.0f : bias;
                offset.y += part & product.gated ? bias : 0.0f;
            }
            if (first + lane < role.row_end) {
                ((float2 *) offsets)[row - role.row_begin] = offset;
            }
        }
    }

    // By the workers. The terms are added in their order, so every run gives the same bits.
    __device__ __forceinline__ void store(const matvec_role & role, const float * terms, const float * factors, const float * offsets) const {
        const matvec_args & product = args.product;

        const auto add_up = [&](const int i) {
            float4 sum = vec4_of(0.0f);
#pragma unroll 2
            for (int k = 0; k < product.k_padded; k += 4) {
                sum = vec4_fma(vec4_load(terms + i*product.k_padded + k), vec4_load(factors + k), sum);
            }
            return (sum.x + sum.y) + (sum.z + sum.w);
        };

        float * dst = product.matrices[0].dst + (int64_t) blockIdx.y*product.matrices[0].rows + role.row_begin;
#pragma unroll 1
        for (int i = matvec_thread(); role.row_begin + i < role.row_end; i += workers) {
            const float2 offset = ((const float2 *) offsets)[i];
            const float  value  = add_up(i << product.gated) + offset.x;

            dst[i] = product.gated ? ggml_cuda_op_glu_single(product.glu_op, add_up(2*i + 1) + offset.y, value, product.glu_limit) : value;
        }
    }
};

// A loader brings the weights to the workers. The router calls start once it has chosen, fill once the input is there, and finish after its other work.
template <typename Loader>
static __device__ __forceinline__ void experts_matvec_block(const experts_matvec_args & args) {
    extern __shared__ __align__(EXPERTS_LINE) uint4 experts_shared[];

    __shared__ experts_chosen chosen;
    __shared__ float          squares[MATVEC_SQUARES];

    const matvec_args & product = args.product;
    const experts_block block(args, fast_div_modulo(blockIdx.y, args.token_blocks));

    char *         shared  = ggml_cuda_keep_shared((char *) experts_shared);
    char *         columns = shared + product.activations_offset;
    float *        terms   = (float *) (shared + product.sums_offset);
    float *        factors = (float *) (shared + args.factors_offset);
    float *        offsets = (float *) (shared + args.offsets_offset);
    const uint32_t lane    = ggml_cuda_keep(threadIdx.x);

    // The router has a lane for each consumer.
    const bool  is_router = threadIdx.y + 1 == blockDim.y;
    const uint2 along     = fast_div_modulo(threadIdx.y, args.k_warps);
    const int   consumer  = is_router ? min(threadIdx.x, along.x - 1) : along.x;
    const uint2 across    = fast_div_modulo(consumer, args.part_warps);

    const matvec_role role(product.matrices[0], /*row_warp =*/ across.x, /*side =*/ 0, along.y, args.k_warps.z);

    Loader loader(block, role, shared, consumer, across.y);

    ggml_cuda_pdl_lc();
    if (is_router) {
        loader.init();
    } else {
        matvec_prefetch_norm(product);
#pragma unroll 1
        for (float * p = terms + 4*matvec_thread(); p < factors; p += 4*block.workers) {
            *(float4 *) p = vec4_of(0.0f);
        }
    }
    ggml_cuda_pdl_sync();

    if (is_router) {
        experts_choose(args.router, args.choices, block.token, block.n_choices(), chosen);
        loader.start(chosen);
    } else {
        block.quantize(columns, squares);
    }
    __syncthreads();

    if (is_router) {
        loader.fill(chosen);
        block.prepare(role, chosen, squares, factors, offsets);
        loader.finish(chosen);
        if (args.ids && blockIdx.x == 0 && block.n_choices() == args.choices.n_used) {
            experts_publish(args.router, args.choices, block.token, chosen, args.ids, args.weights);
        }
    } else {
#pragma unroll 1
        for (int part = across.y; part < args.n_parts; part += args.part_warps.z) {
            const matvec_matrix & m = block.matrix(part);
            if (const int expert = chosen.ids[block.slot(part)]; block.exists(expert)) {
                matvec_with_format(m, [&](auto * format, auto align) {
                    loader.template multiply<std::remove_pointer_t<decltype(format)>, decltype(align)::value>(
                        m.x + expert*m.stride_expert, m.stride_x, columns + (block.sums() ? part*product.y.stride : 0), terms + part*args.part_terms, lane);
                });
            }
        }
    }
    __syncthreads();

    if (!is_router) {
        block.store(role, terms, factors, offsets);
    }
}

#endif // AMPERE_MMA_AVAILABLE
