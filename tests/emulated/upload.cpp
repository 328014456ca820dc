// The real upload under the real scheduler, with devices that run their work only when the host waits for it.

#include "ggml-backend-impl.h"
#include "ggml-cpp.h"
#include "ggml-cpu.h"
#include "ggml-cuda/common.cuh"

#include <deque>
#include <numeric>
#include <vector>

struct device : ggml_backend_cuda_context {
    bool   lags;
    int    waits = 0;
    size_t done  = 0;

    std::deque<std::function<void()>> work;

    ggml_backend_reg         reg     = {};
    ggml_backend_device      dev     = {};
    ggml_backend_buffer_type buft    = {};
    ggml_backend             backend = {};

    explicit device(bool lags);

    void run_until(const size_t count) {
        for (; done < count; ++done) {
            work[done]();
        }
    }
    void wait(const size_t count) {
        ++waits;
        run_until(count);
    }
    void enqueue(std::function<void()> task) {
        work.push_back(std::move(task));
        run_until(lags ? 0 : work.size());
    }
};

static device * uploading;

template <typename Kernel, typename... Args>
static void enqueue_launch(Kernel kernel, const ggml_cuda_kernel_launch_params & params, Args... args) {
    uploading->enqueue([=] { ggml_cuda_kernel_launch(kernel, params, args...); });
}

#undef GGML_CUDA_CC_VOLTA
#undef CUDART_VERSION
#undef __CUDA_ARCH_LIST__
#define GGML_CUDA_CC_VOLTA 700
#define CUDART_VERSION 12010
#define __CUDA_ARCH_LIST__ 900
#define cudaDriverGetVersion(version) (*(version) = CUDART_VERSION)
#define ggml_cuda_set_device(id) (uploading = static_cast<struct device *>(&ctx))
#define ggml_cuda_kernel_launch enqueue_launch
#include "ggml-cuda/device/upload.cu"

template <typename T>
static device & of(T * object) {
    return *static_cast<device *>((ggml_backend_cuda_context *) object->context);
}

device::device(const bool lags) : lags(lags) {
    dev.context = buft.context = backend.context = static_cast<ggml_backend_cuda_context *>(this);
    buft.device = backend.device = &dev;
    dev.reg     = &reg;

    reg.iface.get_proc_address = [](ggml_backend_reg_t, const char * name) {
        return !strcmp(name, "ggml_backend_upload_add")   ? (void *) ggml_backend_cuda_upload_add :
               !strcmp(name, "ggml_backend_upload_flush") ? (void *) ggml_backend_cuda_upload_flush : nullptr;
    };

    buft.iface.get_name      = [](ggml_backend_buffer_type_t) { return "device"; };
    buft.iface.get_alignment = [](ggml_backend_buffer_type_t) { return size_t(32); };
    buft.iface.alloc_buffer  = [](ggml_backend_buffer_type_t buft, size_t size) {
        ggml_backend_buffer_t buffer = ggml_backend_buft_alloc_buffer(ggml_backend_cpu_buffer_type(), size);
        buffer->buft = buft;
        return buffer;
    };

    dev.iface.get_name          = [](ggml_backend_dev_t) { return "device"; };
    dev.iface.get_type          = [](ggml_backend_dev_t) { return GGML_BACKEND_DEVICE_TYPE_GPU; };
    dev.iface.get_buffer_type   = [](ggml_backend_dev_t d) { return &of(d).buft; };
    dev.iface.supports_op       = [](ggml_backend_dev_t, const ggml_tensor *) { return true; };
    dev.iface.supports_buft     = [](ggml_backend_dev_t d, ggml_backend_buffer_type_t buft) { return buft == &of(d).buft; };
    dev.iface.event_new         = [](ggml_backend_dev_t d) { return new ggml_backend_event{d, nullptr}; };
    dev.iface.event_free        = [](ggml_backend_dev_t, ggml_backend_event_t event) { delete event; };
    dev.iface.event_synchronize = [](ggml_backend_dev_t d, ggml_backend_event_t event) { of(d).wait((size_t) event->context); };

    backend.iface.get_name     = [](ggml_backend_t) { return "device"; };
    backend.iface.synchronize  = [](ggml_backend_t b) { of(b).wait(of(b).work.size()); };
    backend.iface.event_record = [](ggml_backend_t b, ggml_backend_event_t event) { event->context = (void *) of(b).work.size(); };
    backend.iface.event_wait   = [](ggml_backend_t b, ggml_backend_event_t event) { GGML_ASSERT(event->device == b->device); };

    backend.iface.get_tensor_async = [](ggml_backend_t b, const ggml_tensor * t, void * data, size_t offset, size_t size) {
        of(b).enqueue([=, from = (const char *) t->data] { memcpy(data, from + offset, size); });
    };

    // As in CUDA, a copy between devices is the sender's work, and does not wait for the receiver.
    backend.iface.cpy_tensor_async = [](ggml_backend_t from, ggml_backend_t, const ggml_tensor * src, ggml_tensor * dst) {
        if (ggml_backend_buffer_is_host(src->buffer)) {
            return false;
        }
        GGML_ASSERT(!of(from).lags);
        memcpy(dst->data, src->data, ggml_nbytes(src));
        return true;
    };

    // Every op is a CONCAT of vectors.
    backend.iface.graph_compute = [](ggml_backend_t b, ggml_cgraph * cgraph) {
        for (int i = 0; i < cgraph->n_nodes; ++i) {
            const ggml_tensor * t = cgraph->nodes[i];
            of(b).enqueue([dst = (char *) t->data, x = *t->src[0], y = *t->src[1]] {
                memcpy(dst, x.data, ggml_nbytes(&x));
                memcpy(dst + ggml_nbytes(&x), y.data, ggml_nbytes(&y));
            });
        }
        return GGML_STATUS_SUCCESS;
    };
}

// Evaluates the CONCAT of inputs of these sizes many times, with no wait between. The last device joins the last input.
// Prints the wrong results, and the waits and launches of that device in one evaluation.
static void evaluate(const std::vector<device *> & devices, const bool pipeline, const std::vector<int> & sizes) {
    constexpr int evaluations = 12;

    const ggml_backend_ptr      cpu(ggml_backend_cpu_init());
    std::vector<ggml_backend_t> backends;
    for (device * d : devices) {
        backends.push_back(&d->backend);
    }
    backends.push_back(cpu.get());

    const ggml_backend_sched_ptr sched(ggml_backend_sched_new(backends.data(), nullptr, backends.size(), 256, pipeline, false));
    device & last = *devices.back();

    std::vector<std::vector<int32_t>> results(evaluations);
    for (int e = 0; e < evaluations; ++e) {
        const ggml_context_ptr ctx(ggml_init({1 << 20, nullptr, /*no_alloc =*/ true}));
        ggml_backend_sched_reset(sched.get());

        // Each input goes in front, so that it is the first thing that its split copies.
        std::vector<ggml_tensor *> inputs;
        ggml_tensor *              out = nullptr;
        for (const int size : sizes) {
            ggml_tensor * input = ggml_new_tensor_1d(ctx.get(), GGML_TYPE_I32, size);
            ggml_set_input(input);
            inputs.insert(inputs.begin(), input);

            out = out ? ggml_concat(ctx.get(), input, out, 0) : input;
            if (out != input) {
                ggml_backend_sched_set_tensor_backend(sched.get(), out, inputs.size() == sizes.size() ? &last.backend : backends[0]);
            }
        }
        ggml_cgraph * graph = ggml_new_graph(ctx.get());
        ggml_build_forward_expand(graph, out);
        GGML_ASSERT(ggml_backend_sched_alloc_graph(sched.get(), graph));

        int32_t value = e << 20;
        for (const ggml_tensor * input : inputs) {
            std::generate_n((int32_t *) input->data, input->ne[0], [&] { return value++; });
        }
        last.waits = 0;
        GGML_ASSERT(ggml_backend_sched_graph_compute_async(sched.get(), graph) == GGML_STATUS_SUCCESS);

        results[e].resize(out->ne[0]);
        ggml_backend_tensor_get_async(&last.backend, out, results[e].data(), 0, ggml_nbytes(out));
    }
    const int waits = last.waits;
    ggml_backend_sched_synchronize(sched.get());

    int wrong = 0;
    for (int e = 0; e < evaluations; ++e) {
        std::vector<int32_t> expected(results[e].size());
        std::iota(expected.begin(), expected.end(), e << 20);
        wrong += results[e] != expected;
    }
    printf("{\"wrong\": %d, \"waits\": %d, \"launches\": %d}\n", wrong, waits, emulated_launches/evaluations);
}

extern "C" void upload(const int n_devices, const int pipeline, const int n_sizes, const int * sizes) {
    device first(false), last(true);
    evaluate(n_devices == 1 ? std::vector{&last} : std::vector{&first, &last}, pipeline, {sizes, sizes + n_sizes});
}
