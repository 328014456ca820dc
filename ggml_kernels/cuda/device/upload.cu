#include "upload.cuh"

#include "ggml-cuda/common.cuh"
#include "ggml-backend-impl.h"
#include "toggle.cuh"

#include <algorithm>
#include <vector>

// The bytes travel as an argument of the kernel. Arguments over 4 KiB need CUDA 12.1 and Volta.
#if !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA) && CUDART_VERSION >= 12010
#define GGML_CUDA_USE_UPLOAD

static constexpr int UPLOAD_THREADS    = 256;
static constexpr int UPLOAD_MAX_INPUTS = 16;
static constexpr int UPLOAD_MIN_WORDS  = 128;
static constexpr int UPLOAD_STEP_WORDS = 512;

// A build that also targets Pascal cannot have the large ones.
static constexpr int UPLOAD_MAX_WORDS = std::min({ __CUDA_ARCH_LIST__ }) >= GGML_CUDA_CC_VOLTA ? 8000 : 960;

// The inputs lie one after the other. Input k is the words from bounds[k] to bounds[k + 1].
struct upload_targets {
    uint32_t * dst[UPLOAD_MAX_INPUTS];
    int        bounds[UPLOAD_MAX_INPUTS + 1];
    int        count;
};

template <int capacity>
struct upload_payload {
    upload_targets targets;
    uint32_t       words[capacity];
};

// What a thread has added since its last launch.
struct upload_batch {
    upload_targets        targets = {};
    std::vector<uint32_t> words;
};

static thread_local upload_batch upload_pending;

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
static __global__ void upload_input(const upload_payload<capacity> payload, const int n) {
    const int i = blockIdx.x*UPLOAD_THREADS + threadIdx.x;

    ggml_cuda_pdl_sync();
    if (i >= n) {
        return;
    }
    int k = 0;
    while (i >= payload.targets.bounds[k + 1]) {
        ++k;
    }
    payload.targets.dst[k][i - payload.targets.bounds[k]] = payload.words[i];
}

template <int capacity>
static void upload_cuda(const upload_batch & batch, cudaStream_t stream) {
    const int n = batch.words.size();

    upload_payload<capacity> payload;
    payload.targets = batch.targets;
    std::copy(batch.words.begin(), batch.words.end(), payload.words);

    ggml_cuda_kernel_launch(upload_input<capacity>, {dim3((n + UPLOAD_THREADS - 1) / UPLOAD_THREADS), dim3(UPLOAD_THREADS), 0, stream}, payload, n);
}

// A launch copies the whole payload, so this takes the smallest that holds n words.
template <int capacity = UPLOAD_MIN_WORDS>
static auto upload_select([[maybe_unused]] const int n) -> void (*)(const upload_batch &, cudaStream_t) {
    if constexpr (capacity < UPLOAD_MAX_WORDS) {
        if (n > capacity) {
            return upload_select<std::min(UPLOAD_MAX_WORDS, capacity + UPLOAD_STEP_WORDS)>(n);
        }
    }
    return upload_cuda<capacity>;
}

#endif // !defined(GGML_USE_HIP) && !defined(GGML_USE_MUSA) && CUDART_VERSION >= 12010

bool ggml_backend_cuda_upload_add(ggml_backend_t backend, const ggml_tensor * src, ggml_tensor * dst) {
#ifdef GGML_CUDA_USE_UPLOAD
    static const bool enabled = !ggml_cuda_legacy("GGML_CUDA_UPLOAD_LEGACY");

    const size_t nbytes = ggml_nbytes(src);
    if (!enabled || !upload_fits(nbytes) || (nbytes | (uintptr_t) src->data | (uintptr_t) dst->data) % sizeof(uint32_t) != 0 ||
            !src->buffer || !ggml_backend_buffer_is_host(src->buffer) || dst->buffer->buft != ggml_backend_get_default_buffer_type(backend)) {
        return false;
    }

    upload_batch &   batch = upload_pending;
    const uint32_t * words = (const uint32_t *) src->data;
    const size_t     n     = nbytes / sizeof(uint32_t);

    if (batch.targets.count == UPLOAD_MAX_INPUTS || batch.words.size() + n > UPLOAD_MAX_WORDS) {
        ggml_backend_cuda_upload_flush(backend);
    }
    batch.words.insert(batch.words.end(), words, words + n);
    batch.targets.dst[batch.targets.count++]  = (uint32_t *) dst->data;
    batch.targets.bounds[batch.targets.count] = batch.words.size();
    return true;
#else
    GGML_UNUSED_VARS(backend, src, dst);
    return false;
#endif // GGML_CUDA_USE_UPLOAD
}

void ggml_backend_cuda_upload_flush([[maybe_unused]] ggml_backend_t backend) {
#ifdef GGML_CUDA_USE_UPLOAD
    upload_batch & batch = upload_pending;
    if (batch.words.empty()) {
        return;
    }
    ggml_backend_cuda_context & ctx = *(ggml_backend_cuda_context *) backend->context;
    ggml_cuda_set_device(ctx.device);
    upload_select(batch.words.size())(batch, ctx.stream());

    batch.targets.count = 0;
    batch.words.clear();
#endif // GGML_CUDA_USE_UPLOAD
}
