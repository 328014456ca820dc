#include "matvec-rows.cuh"

#include "ggml-cuda/device/launch.cuh"
#include "matvec-kernel.cuh"

template <bool one_column>
MATVEC_LAUNCH_BOUNDS(one_column)
static __global__ void matvec_rows(const matvec_args args) {
    matvec_block<one_column, /*siblings =*/ false>(args);
}

matvec_kernel ggml_cuda_matvec_rows_kernel(const int ncols) {
    return ncols == 1 ? matvec_rows<true> : matvec_rows<false>;
}

static constexpr int MATVEC_QUANTIZE_THREADS = MATRIX_ROW_PADDING/4;

__launch_bounds__(MATVEC_QUANTIZE_THREADS)
static __global__ void matvec_quantize(const float * x, const int ne0, const int64_t s1, const ggml_cuda_q8_columns y) {
    const int i = 4*(blockIdx.x*MATVEC_QUANTIZE_THREADS + threadIdx.x);
    x += blockIdx.y*s1 + i;

    ggml_cuda_pdl_lc();
    ggml_cuda_pdl_sync();
    ggml_cuda_q8_store(i < ne0 ? make_float4(x[0], x[1], x[2], x[3]) : vec4_of(0.0f), y, blockIdx.y, i);
}

void ggml_cuda_matvec_quantize(const ggml_tensor * x, const ggml_cuda_q8_columns & y, cudaStream_t stream) {
    const dim3 blocks(y.padded / MATRIX_ROW_PADDING, ggml_nrows(x));
    ggml_cuda_share_sm(matvec_quantize);
    ggml_cuda_kernel_launch(matvec_quantize, {blocks, dim3(MATVEC_QUANTIZE_THREADS), 0, stream},
        (const float *) x->data, (int) x->ne[0], ggml_is_contiguous(x) ? x->ne[0] : (int64_t) (x->nb[1] / sizeof(float)), y);
}
