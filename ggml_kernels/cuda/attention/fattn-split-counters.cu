#include "fattn-split-counters.cuh"

#include <map>
#include <mutex>

struct fattn_counter_table {
    std::mutex                                              mutex;
    std::map<const ggml_backend_cuda_context *, unsigned *> of_context;
};

// Never destroyed, since a context may outlive the statics of this file.
static fattn_counter_table & fattn_counters() {
    static fattn_counter_table & table = *new fattn_counter_table;
    return table;
}

unsigned * ggml_cuda_fattn_counters(const ggml_backend_cuda_context & ctx, const int n) {
    const std::lock_guard<std::mutex> lock(fattn_counters().mutex);

    unsigned *& counters = fattn_counters().of_context[&ctx];
    if (!counters) {
        // The context's own stream may be capturing, and this must run now and once.
        ggml_cuda_set_device(ctx.device);
        CUDA_CHECK(cudaMalloc((void **) &counters, n*sizeof(unsigned)));
        CUDA_CHECK(cudaMemsetAsync(counters, 0, n*sizeof(unsigned), cudaStreamPerThread));
        CUDA_CHECK(cudaStreamSynchronize(cudaStreamPerThread));
    }
    return counters;
}

void ggml_cuda_fattn_free_counters(const ggml_backend_cuda_context & ctx) {
    const std::lock_guard<std::mutex> lock(fattn_counters().mutex);

    if (const auto entry = fattn_counters().of_context.extract(&ctx)) {
        CUDA_CHECK(cudaFree(entry.mapped()));
    }
}
