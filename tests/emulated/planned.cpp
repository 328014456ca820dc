// Makes the CPU backend evaluate graphs as the CUDA backend does, by a plan, when this library is preloaded.
// If EMULATED_LAUNCHES names a file, each evaluation adds a line to it: its ops, with PLANNED for each launch of the plan.

#include "ggml-backend-impl.h"
#include "ggml-cpu.h"
#include "plan.cuh"

#include <dlfcn.h>
#include <fstream>
#include <string>

#define REAL(function) ((decltype(&function)) dlsym(RTLD_NEXT, #function))

ggml_backend_t ggml_backend_cpu_init() {
    ggml_backend_t backend = REAL(ggml_backend_cpu_init)();

    backend->iface.graph_optimize = [](ggml_backend_t, ggml_cgraph * cgraph, ggml_backend_graph_optimize_params * params) {
        ggml_cuda_arrange_graph(0, cgraph, params);
    };
    return backend;
}

ggml_status ggml_graph_compute(ggml_cgraph * cgraph, ggml_cplan * cplan) {
    static const auto compute = REAL(ggml_graph_compute);
    if (cplan->use_ref) {
        return compute(cgraph, cplan);
    }

    ggml_backend_cuda_context ctx;
    ggml_cuda_plan plan(ctx, cgraph, /*may_fuse =*/ true, /*one_stream =*/ true);

    std::string launches;
    for (int i = 0; i < cgraph->n_nodes; ++i) {
        if (!ggml_cuda_does_work(cgraph->nodes[i])) {
            continue;
        }
        if (const int before = emulated_launches; plan.run(i)) {
            for (int launch = before; launch < emulated_launches; ++launch) {
                launches += " PLANNED";
            }
        } else {
            ggml_cgraph node = *cgraph;
            node.nodes  += i;
            node.n_nodes = 1;
            GGML_ASSERT(compute(&node, cplan) == GGML_STATUS_SUCCESS);
            launches += std::string(" ") + ggml_op_desc(cgraph->nodes[i]);
        }
    }
    if (const char * path = getenv("EMULATED_LAUNCHES")) {
        std::ofstream(path, std::ios::app) << launches << '\n';
    }
    return GGML_STATUS_SUCCESS;
}
