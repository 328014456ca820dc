// Makes the CPU backend evaluate graphs as the CUDA backend does, by a plan, when this library is preloaded.
// If EMULATED_LAUNCHES names a file, each evaluation adds a line to it: its ops, with PLANNED for each launch of the plan,
// Q8 in front of a product whose input a launch has quantized, and FENCE for a fence.

#include "ggml-backend-impl.h"
#include "ggml-cpu.h"
#include "ggml-cuda/plan/plan.cuh"
#include "ggml-cuda/plan/q8-prepared.cuh"

#define GGML_CUDA_USE_PDL // or the fence is left out
#include "ggml-cuda/device/launch.cu"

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

// The CPU's product reads the floats where a GPU's reads these blocks, so the two have to agree. The padding is zero.
static void check_q8(const block_q8_1 * block, const ggml_tensor * floats) {
    const int64_t ne0 = floats->ne[0];

    for (int64_t col = 0; col < ggml_nrows(floats); ++col) {
        for (int64_t first = 0; first < GGML_PAD(ne0, MATRIX_ROW_PADDING); first += QK8_1, ++block) {
            const float d = GGML_FP16_TO_FP32(block->d);

            int sum = 0, largest = 0;
            for (int i = 0; i < QK8_1; ++i) {
                const float x = first < ne0 ? ((const float *) floats->data)[col*ne0 + first + i] : 0.0f;
                GGML_ASSERT(fabsf(d*block->qs[i] - x) <= 0.6f*d + 1e-5f); // half a step, and the rounding of d to F16
                sum    += block->qs[i];
                largest = max(largest, abs(block->qs[i]));
            }
            GGML_ASSERT(largest == 127 || d == 0.0f);
            GGML_ASSERT(fabsf(GGML_FP16_TO_FP32(block->s) - d*sum) <= (1e-3f*d + 1e-7f)*abs(sum));
        }
    }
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
            ggml_cuda_fence(ctx, cgraph->nodes[i]);
            if (emulated_launches > before) {
                launches += " FENCE";
            }
            if (const char * q8 = ggml_cuda_prepared_q8_1(cgraph->nodes[i]->src[1]); q8 && cgraph->nodes[i]->op == GGML_OP_MUL_MAT) {
                check_q8((const block_q8_1 *) q8, cgraph->nodes[i]->src[1]);
                launches += " Q8";
            }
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
