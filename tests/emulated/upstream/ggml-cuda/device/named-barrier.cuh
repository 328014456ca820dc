#pragma once

// PTX's named barriers.

#include "ggml-cuda/device/sm90.cuh"

struct emulated_barrier {
    int      arrived = 0;
    int      votes   = 0;
    bool     any     = false; // of the last phase
    unsigned phase   = 0;
};

inline emulated_barrier emulated_barriers[16];

template <int threads>
struct ggml_cuda_named_barrier {
    int id;

    void arrive(const bool predicate = false) const {
        GGML_ASSERT(0 < id && id < 16);

        emulated_barrier & barrier = emulated_barriers[id];

        barrier.votes += predicate;
        if (++barrier.arrived == threads) {
            barrier = {0, 0, barrier.votes > 0, barrier.phase + 1};
        }
    }

    void sync() const { any(false); }

    bool any(const bool predicate) const {
        const unsigned phase = emulated_barriers[id].phase;

        arrive(predicate);
        ggml_cuda_syncwarp();
        while (ggml_cuda_any(emulated_barriers[id].phase == phase)) {
            emulated_pause();
        }
        return emulated_barriers[id].any;
    }
};
