#include "tri-rows.cuh"

#include "ggml-cuda/device/launch.cuh"
#include "ggml-cuda/device/toggle.cuh"

static constexpr int TRI_THREADS = 256;
static constexpr int TRI_GROUPS  = 4;

// The matrices are one list of rows, and the rows one list of vectors.
struct tri_args {
    const void * src;
    void *       dst;
    uint32_t     vectors;
    uint3        row_vectors; // fastdiv
    uint3        n;           // fastdiv
    uint32_t     first_row;   // within its matrix
    int          split;       // row r changes from one half to the other at column r + split
    bool         lower;
};

// T is an integer of the values' size: they are moved, never converted, and zero has no bit set in any of the types.
template <typename T, int width>
__launch_bounds__(TRI_THREADS)
static __global__ void tri_rows(const tri_args args) {
    struct alignas(width*sizeof(T)) vector { T v[width]; };

    const uint32_t first = blockIdx.x*TRI_THREADS*TRI_GROUPS + threadIdx.x;

    int left[TRI_GROUPS]; // how many of a vector's values lie before the split
#pragma unroll
    for (int g = 0; g < TRI_GROUPS; ++g) {
        const uint2 at = fast_div_modulo(first + g*TRI_THREADS, args.row_vectors);
        left[g] = (int) fastmodulo(args.first_row + at.x, args.n) + args.split - (int) at.y*width;
    }

    ggml_cuda_pdl_sync();
    ggml_cuda_pdl_lc();

    vector values[TRI_GROUPS] = {};
#pragma unroll
    for (int g = 0; g < TRI_GROUPS; ++g) {
        if (const uint32_t i = first + g*TRI_THREADS; i < args.vectors && (args.lower ? left[g] > 0 : left[g] < width)) {
            values[g] = ((const vector *) args.src)[i];
        }
    }

#pragma unroll
    for (int g = 0; g < TRI_GROUPS; ++g) {
        if (left[g] > 0 && left[g] < width) {
#pragma unroll
            for (int j = 0; j < width; ++j) {
                values[g].v[j] = (j < left[g]) == args.lower ? values[g].v[j] : 0;
            }
        }
        if (const uint32_t i = first + g*TRI_THREADS; i < args.vectors) {
            ((vector *) args.dst)[i] = values[g];
        }
    }
}

// Takes the widest vector that the rows are aligned to.
template <typename T, int width = 16/sizeof(T)>
static void tri_rows_cuda(const T * src, T * dst, const int64_t n, const int64_t rows, const ggml_tri_type type, cudaStream_t stream) {
    if constexpr (width > 1) {
        if (n % width != 0 || ((uintptr_t) src | (uintptr_t) dst) % (width*sizeof(T)) != 0) {
            return tri_rows_cuda<T, width/2>(src, dst, n, rows, type, stream);
        }
    }
    const int64_t row_vectors = n/width;
    const int64_t max_rows    = (1 << 30)/row_vectors; // for fastdiv

    for (int64_t row = 0; row < rows; row += max_rows) {
        const tri_args args = {
            src + row*n, dst + row*n, (uint32_t) (std::min(max_rows, rows - row)*row_vectors),
            init_fastdiv_values(row_vectors), init_fastdiv_values(n), (uint32_t) (row % n),
            type == GGML_TRI_TYPE_LOWER_DIAG || type == GGML_TRI_TYPE_UPPER,
            type == GGML_TRI_TYPE_LOWER_DIAG || type == GGML_TRI_TYPE_LOWER,
        };
        ggml_cuda_launch(tri_rows<T, width>, {dim3((args.vectors - 1)/(TRI_THREADS*TRI_GROUPS) + 1), dim3(TRI_THREADS), 0, stream}, args);
    }
}

bool ggml_cuda_tri_rows(ggml_backend_cuda_context & ctx, ggml_tensor * dst) {
    static const bool legacy = ggml_cuda_legacy("GGML_CUDA_TRI_LEGACY");
    if (legacy) {
        return false;
    }
    const ggml_tensor * src  = dst->src[0];
    const ggml_tri_type type = (ggml_tri_type) ggml_get_op_params_i32(dst, 0);
    GGML_ASSERT(src->type == dst->type && ggml_is_contiguous(src) && ggml_is_contiguous(dst));

    if (src->type == GGML_TYPE_F32) {
        tri_rows_cuda((const uint32_t *) src->data, (uint32_t *) dst->data, src->ne[0], ggml_nrows(src), type, ctx.stream());
    } else {
        GGML_ASSERT(src->type == GGML_TYPE_F16 || src->type == GGML_TYPE_BF16);
        tri_rows_cuda((const uint16_t *) src->data, (uint16_t *) dst->data, src->ne[0], ggml_nrows(src), type, ctx.stream());
    }
    return true;
}
