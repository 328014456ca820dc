#include "counters.cuh"

#include <map>
#include <mutex>

struct zeroed_table {
    std::mutex                                                          mutex;
    std::map<std::pair<const ggml_backend_cuda_context *, int>, void *> of_context; // and of their bytes an SM
};

// Never destroyed, since a context may outlive the statics of this file.
static zeroed_table & all_zeroed() {
    static zeroed_table & table = *new zeroed_table;
    return table;
}

static void * zeroed_memory(const ggml_backend_cuda_context & ctx, const int nbytes_sm) {
    const std::lock_guard<std::mutex> lock(all_zeroed().mutex);

    void *& data = all_zeroed().of_context[{&ctx, nbytes_sm}];
    if (!data) {
        const size_t nbytes = (size_t) nbytes_sm*ggml_cuda_info().devices[ctx.device].nsm;

        // The context's own stream may be capturing, and this must run now and once.
        ggml_cuda_set_device(ctx.device);
        CUDA_CHECK(cudaMalloc(&data, nbytes));
        CUDA_CHECK(cudaMemsetAsync(data, 0, nbytes, cudaStreamPerThread));
        CUDA_CHECK(cudaStreamSynchronize(cudaStreamPerThread));
    }
    return data;
}

unsigned * ggml_cuda_counters(const ggml_backend_cuda_context & ctx) {
    return (unsigned *) zeroed_memory(ctx, GGML_CUDA_COUNTERS_PER_SM*sizeof(unsigned));
}

void * ggml_cuda_mailboxes(const ggml_backend_cuda_context & ctx) {
    return zeroed_memory(ctx, GGML_CUDA_MAILBOX_BYTES_PER_SM);
}

void ggml_cuda_free_counters(const ggml_backend_cuda_context & ctx) {
    const std::lock_guard<std::mutex> lock(all_zeroed().mutex);

    auto & table = all_zeroed().of_context;
    for (auto entry = table.lower_bound({&ctx, 0}); entry != table.end() && entry->first.first == &ctx; entry = table.erase(entry)) {
        CUDA_CHECK(cudaFree(entry->second));
    }
}
