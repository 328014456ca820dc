#pragma once

#include "common.cuh"

// Far less scratch than the real one allows, so that small cases take several batches.
inline int ggml_cuda_chunk_nrows(size_t row_bytes, int64_t nrows) {
    return std::clamp<int64_t>(8192/row_bytes, 1, nrows);
}
