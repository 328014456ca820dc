#include "upload.cuh"

#include "ggml-cuda/common.cuh"
#include "ggml-backend-impl.h"
#include "toggle.cuh"

#include <algorithm>

// The bytes travel as an argument of the kernel. Arguments over 4 KiB need CUDA 12.1 and Volta.
#if !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA) && CUDART_VERSION >= 12010
#define GGML_CUDA_USE_UPLOAD

static constexpr int UPLOAD_THREADS   = 256;
static constexpr int UPLOAD_MIN_WORDS = 64;

// A build that also targets Pascal cannot have the large ones.
static constexpr int UPLOAD_MAX_WORDS = std::min({ __CUDA_ARCH_LIST__ }) >= GGML_CUDA_CC_VOLTA ? 8000 : 1000;

template <int capacity>
struct upload_payload {
    uint32_t words[capacity];
};

// A runtime can be newer than its driver.
static bool upload_fits(const size_t nbytes) {
    static const int driver = [] {
        int version;
        CUDA_CHECK(cudaDriverGetVersion(&version));
        return version;
    }();
    return driver >= 12010 && nbytes > 0 && nbytes <= UPLOAD_MAX_WORDS*sizeof(uint32_t);
}

template <int capacity>
static __global__ void upload_input(const upload_payload<capacity> payload, uint32_t * dst, const int n) {
    if (const int i = blockIdx.x*UPLOAD_THREADS + threadIdx.x; i < n) {
        dst[i] = payload.words[i];
    }
}

// A launch copies the whole payload, so this takes the smallest that fits.
template <int capacity = UPLOAD_MIN_WORDS>
static void upload_cuda(const void * src, uint32_t * dst, const int n, cudaStream_t stream) {
    if constexpr (capacity < UPLOAD_MAX_WORDS) {
        if (n > capacity) {
            return upload_cuda<std::min(UPLOAD_MAX_WORDS, capacity < 1024 ? 4*capacity : 2*capacity)>(src, dst, n, stream);
        }
    }
    upload_payload<capacity> payload;
    memcpy(payload.words, src, n*sizeof(uint32_t));

    upload_input<<<(n + UPLOAD_THREADS - 1) / UPLOAD_THREADS, UPLOAD_THREADS, 0, stream>>>(payload, dst, n);
    CUDA_CHECK(cudaGetLastError());
}

#endif // !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA) && CUDART_VERSION >= 12010

bool ggml_backend_cuda_upload_input(ggml_backend_t backend, const ggml_tensor * src, ggml_tensor * dst) {
#ifdef GGML_CUDA_USE_UPLOAD
    static const bool enabled = !ggml_cuda_legacy("GGML_CUDA_UPLOAD_LEGACY");

    const size_t nbytes = ggml_nbytes(src);
    if (!enabled || !upload_fits(nbytes) || (nbytes | (uintptr_t) dst->data) % sizeof(uint32_t) != 0 ||
            !src->buffer || !ggml_backend_buffer_is_host(src->buffer) || dst->buffer->buft != ggml_backend_get_default_buffer_type(backend)) {
        return false;
    }

    ggml_backend_cuda_context & ctx = *(ggml_backend_cuda_context *) backend->context;
    ggml_cuda_set_device(ctx.device);
    upload_cuda(src->data, (uint32_t *) dst->data, nbytes / sizeof(uint32_t), ctx.stream());
    return true;
#else
    GGML_UNUSED_VARS(backend, src, dst);
    return false;
#endif // GGML_CUDA_USE_UPLOAD
}
