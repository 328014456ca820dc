#pragma once

// Bulk tensor copies of boxes of F16 rows to shared memory, where they have the layout that wgmma.cuh describes.

#include "ggml-cuda/device/mbarrier.cuh"

#include <array>
#include <cstring>

#if !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA) && CUDART_VERSION >= 12000
#define GGML_CUDA_USE_TENSOR_MAPS
#include <cudaTypedefs.h>
#endif // !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA) && CUDART_VERSION >= 12000

// A kernel takes it as an argument that is marked so.
#ifdef SM90_AVAILABLE
#define GGML_CUDA_GRID_CONSTANT __grid_constant__
#else
#define GGML_CUDA_GRID_CONSTANT
#endif // SM90_AVAILABLE

struct alignas(64) ggml_cuda_tensor_map {
    uint64_t opaque[16];

    // A box has 64 values of so many rows. The data and the strides are multiples of 16 bytes.
    // The thread must have the device's context, as it does after a launch.
    static ggml_cuda_tensor_map of(const void * data, const std::array<uint64_t, 4> & ne, const std::array<uint64_t, 3> & nb, const uint32_t rows) {
#ifdef GGML_CUDA_USE_TENSOR_MAPS
        // The build need not link the driver's library.
        static const auto encode = [] {
            void * function = nullptr;
#if CUDART_VERSION >= 12050
            CUDA_CHECK(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault));
#else
            CUDA_CHECK(cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &function, cudaEnableDefault));
#endif // CUDART_VERSION >= 12050
            GGML_ASSERT(function != nullptr && "the driver has no tensor maps");
            return (PFN_cuTensorMapEncodeTiled_v12000) function;
        }();

        const uint32_t box[]   = {64, rows, 1, 1};
        const uint32_t steps[] = {1, 1, 1, 1};

        CUtensorMap encoded;
        GGML_ASSERT(encode(&encoded, CU_TENSOR_MAP_DATA_TYPE_FLOAT16, ne.size(), const_cast<void *>(data), ne.data(), nb.data(), box, steps,
            CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS);

        ggml_cuda_tensor_map map;
        static_assert(sizeof(map) == sizeof(encoded));
        memcpy(&map, &encoded, sizeof(map));
        return map;
#else
        GGML_UNUSED_VARS(data, ne, nb, rows);
        GGML_ABORT("this build has no tensor maps");
#endif // GGML_CUDA_USE_TENSOR_MAPS
    }

#ifdef SM90_AVAILABLE
    // cp.async.bulk.tensor: starts a copy of the box with this first element. Its bytes count for the barrier.
    __device__ __forceinline__ void copy(char * dst, const int i0, const int i1, const int i2, const int i3, ggml_cuda_mbarrier & barrier) const {
        asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, %5}], [%6];"
            :: "r"((uint32_t) __cvta_generic_to_shared(dst)), "l"(this), "r"(i0), "r"(i1), "r"(i2), "r"(i3), "r"(barrier.address()) : "memory");
    }
#endif // SM90_AVAILABLE
};
