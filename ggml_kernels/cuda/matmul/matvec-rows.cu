#include "matvec-rows.cuh"

#include "matvec-kernel.cuh"
#include "products.cuh"

template <bool one_column>
MATVEC_LAUNCH_BOUNDS(one_column)
static __global__ void matvec_rows(const matvec_args args) {
    matvec_block<one_column, /*siblings =*/ false>(args);
}

matvec_kernel ggml_cuda_matvec_rows_kernel(const int ncols) {
    return ncols == 1 ? matvec_rows<true> : matvec_rows<false>;
}

__launch_bounds__(GGML_CUDA_PREPARE_THREADS)
static __global__ void matvec_quantize(const float * x, const int ne0, const int64_t s1, const ggml_cuda_columns y) {
    ggml_cuda_prepare_chunk(x, ne0, s1, y);
}

void ggml_cuda_matvec_quantize(ggml_cuda_shared_input & copy, cudaStream_t stream) {
    ggml_cuda_prepare_input(copy, matvec_quantize, stream);
}
