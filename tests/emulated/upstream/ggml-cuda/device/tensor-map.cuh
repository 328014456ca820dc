#pragma once

// PTX's bulk tensor copy, of boxes that lie within the tensor.

#include "ggml-cuda/device/mbarrier.cuh"

#include <array>

#define GGML_CUDA_GRID_CONSTANT

struct ggml_cuda_tensor_map {
    const char *            data;
    std::array<uint64_t, 4> ne;
    std::array<uint64_t, 3> nb;
    uint32_t                rows;

    static ggml_cuda_tensor_map of(const void * data, const std::array<uint64_t, 4> & ne, const std::array<uint64_t, 3> & nb, const uint32_t rows) {
        GGML_ASSERT(((uintptr_t) data | nb[0] | nb[1] | nb[2]) % 16 == 0 && rows <= 256);
        return {(const char *) data, ne, nb, rows};
    }

    void copy(char * dst, const uint64_t i0, const uint64_t i1, const uint64_t i2, const uint64_t i3, ggml_cuda_mbarrier & barrier) const {
        GGML_ASSERT((uintptr_t) dst % 1024 == 0 && i0 + 64 <= ne[0] && i1 + rows <= ne[1] && i2 < ne[2] && i3 < ne[3]);

        for (uint32_t row = 0; row < rows; ++row) {
            for (int piece = 0; piece < 8; ++piece) {
                barrier.copy(dst + 128*row + 16*(piece ^ row % 8), data + 2*i0 + (i1 + row)*nb[0] + i2*nb[1] + i3*nb[2] + 16*piece, 16);
            }
        }
    }
};
