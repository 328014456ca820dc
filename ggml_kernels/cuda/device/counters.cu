#include "counters.cuh"

#include <map>
#include <mutex>

struct counter_table {
    std::mutex                                              mutex;
    std::map<const ggml_backend_cuda_context *, unsigned *> of_context;
};

// Never destroyed, since a context may outlive the statics of this file.
static counter_table & all_counters() {
    static counter_table & table = *new counter_table;
    return table;
}

unsigned * ggml_cuda_counters(const ggml_backend_cuda_context & ctx) {
    const std::lock_guard<std::mutex> lock(all_counters().mutex);

    unsigned *& counters = all_counters().of_context[&ctx];
    if (!counters) {
        const size_t nbytes = GGML_CUDA_COUNTERS_PER_SM*ggml_cuda_info().devices[ctx.device].nsm*sizeof(unsigned);

        // The context's own stream may be capturing, and this must run now and once.
        ggml_cuda_set_device(ctx.device);
        CUDA_CHECK(cudaMalloc((void **) &counters, nbytes));
        CUDA_CHECK(cudaMemsetAsync(counters, 0, nbytes, cudaStreamPerThread));
        CUDA_CHECK(cudaStreamSynchronize(cudaStreamPerThread));
    }
    return counters;
}

void ggml_cuda_free_counters(const ggml_backend_cuda_context & ctx) {
    const std::lock_guard<std::mutex> lock(all_counters().mutex);

    if (const auto entry = all_counters().of_context.extract(&ctx)) {
        CUDA_CHECK(cudaFree(entry.mapped()));
    }
}
