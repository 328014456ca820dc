#include "experts-few.cuh"
#include "ggml-cuda/device/mbarrier.cuh"
#include "ggml-cuda/device/pin.cuh"

#ifdef SM90_AVAILABLE

// A stage is a tile of whole rows, which takes one bulk copy. A consumer has a warp for each chunk, and the router fills the rings of all consumers.
// So the loads start with the choice, and the workers spend no instructions on them.
struct experts_bulk_loader {
    struct barriers {
        ggml_cuda_mbarrier filled, freed;
    };

    const experts_block &       block;
    const experts_matvec_args & args;
    const matvec_role &         role;

    char *     ring;
    barriers * of_stages;
    int        stage  = 0;
    uint32_t   parity = 0;

    // What the router loads next.
    int          part;
    int          row = 0; // from the consumer's first
    const char * x;       // of the part's expert 0
    int64_t      stride_expert;
    int          stride_x;

    __device__ __forceinline__ experts_bulk_loader(const experts_block & block, const matvec_role & role, char * shared, const int consumer, const int part) :
            block(block), args(block.args), role(role), ring(shared + consumer*args.ring_bytes), part(part) {
        __shared__ barriers all[EXPERTS_MAX_WORKERS][EXPERTS_STAGES];

        of_stages = all[consumer];
    }

    __device__ __forceinline__ void init() {
        start_part();
        ggml_cuda_pin(x);
#pragma unroll
        for (int i = 0; has_consumer() && i < EXPERTS_STAGES; ++i) {
            of_stages[i].filled.init(1);
            of_stages[i].freed.init(role.k_warps*WARP_SIZE);
        }
        ggml_cuda_fence_async_proxy();
        ggml_cuda_syncwarp();
    }

    static_assert(EXPERTS_STAGES == 2, "each of these loads one");

    __device__ __forceinline__ void start(const experts_chosen & chosen) { load(chosen); }
    __device__ __forceinline__ void fill (const experts_chosen & chosen) { load(chosen); }

    __device__ __forceinline__ void finish(const experts_chosen & chosen) {
#pragma unroll 1
        while (ggml_cuda_any(part < args.n_parts)) {
            of_stages[stage].freed.wait(parity ^ 1);
            ggml_cuda_syncwarp();
            load(chosen);
        }
    }

    template <typename format, int align>
    __device__ __forceinline__ void multiply(const char * x, const int stride_x, const char * column, float * terms, const uint32_t lane) {
        const matvec_args & product = args.product;

        const int first     = role.k_warp*QUANT_CHUNK + lane % 4*QUANT_SLICE;
        const int offset    = lane/4*stride_x + first/format::block_weights*format::block_bytes;
        const int row_terms = product.k_padded << product.gated;

        matvec_column<format> y;
        y.load(column, product.y.padded, role.k_warp, lane);

#pragma unroll 1
        for (int row = first_row(); row < role.row_end; row += turn_rows()) {
            const int skew = ((uint32_t) (uintptr_t) x + row*(uint32_t) stride_x) % EXPERTS_LINE;

            format slice[1];
            of_stages[stage].filled.wait(parity);
            slice[0].template load<align>(ring + stage*args.stage_bytes + skew + offset, lane % 2);
            of_stages[stage].freed.arrive();
            advance();

            y.multiply(slice, product.ne0 - first, lane, [&](int /*tile*/, int /*column*/, const float sum) {
                if (const int own = row + lane/4; own < role.row_end) {
                    terms[(own - role.row_begin)*row_terms + role.k_warp] = sum;
                }
            });
        }
    }

private:
    __device__ __forceinline__ bool has_consumer() const { return threadIdx.x < args.part_warps.z*args.product.row_warps; }
    __device__ __forceinline__ int  first_row()    const { return role.row_begin + role.row_warp*MATVEC_TILE_ROWS; }
    __device__ __forceinline__ int  turn_rows()    const { return args.product.row_warps*MATVEC_TILE_ROWS; }

    __device__ __forceinline__ void advance() {
        parity ^= stage;
        stage  ^= 1;
    }

    __device__ __forceinline__ void start_part() {
        const matvec_matrix & m = block.matrix(min(part, args.n_parts - 1));

        x             = m.x;
        stride_expert = m.stride_expert;
        stride_x      = m.stride_x;
    }

    // One turn of each consumer. Lanes with none keep step with the last.
    __device__ __forceinline__ void load(const experts_chosen & chosen) {
        const int first = first_row() + row;

        if (part < args.n_parts && first < role.row_end) {
            if (const int expert = chosen.ids[block.slot(part)]; block.exists(expert)) {
                const char * src    = x + expert*stride_expert + (int64_t) first*stride_x;
                const int    skew   = (uintptr_t) src % EXPERTS_LINE;
                const int    nbytes = GGML_PAD(skew + min(MATVEC_TILE_ROWS, role.row_end - first)*stride_x, 16);

                if (has_consumer()) {
                    of_stages[stage].filled.arrive_expecting(nbytes);
                    of_stages[stage].filled.copy_once(ring + stage*args.stage_bytes, src - skew, nbytes);
                }
                advance();
            }
        }
        row += turn_rows();
        if (role.row_begin + row >= role.row_end) {
            row   = 0;
            part += args.part_warps.z;
            start_part();
        }
    }
};

#endif // SM90_AVAILABLE

MATVEC_LAUNCH_BOUNDS(true)
static __global__ void experts_matvec_bulk(const experts_matvec_args args) {
#ifdef SM90_AVAILABLE
    experts_matvec_block<experts_bulk_loader>(args);
#else
    GGML_UNUSED(args);
    NO_DEVICE_CODE;
#endif // SM90_AVAILABLE
}

experts_matvec_kernel ggml_cuda_experts_bulk_kernel() {
    return experts_matvec_bulk;
}
