#pragma once

// PTX's mbarrier. Copies land at once.

#include "ggml-cuda/device/sm90.cuh"

struct ggml_cuda_mbarrier {
    int64_t arrivals : 12;
    int64_t pending  : 12;
    int64_t nbytes   : 32;
    int64_t phase    : 2;

    void init(const int count) { *this = {count, count, 0, 0}; }

    void arrive() { update(1, 0); }

    void arrive_as_warp() {
        ggml_cuda_syncwarp();
        update(emulated_lane() == 0, 0);
    }

    void arrive_expecting(const int expected) { update(1, expected); }
    void arrive_after_copies()                { update(1, 0); }

    void wait(const uint32_t parity) {
        ggml_cuda_syncwarp();
        while (ggml_cuda_any(phase == (int) parity)) {
            emulated_pause();
        }
    }

    void copy(char * dst, const char * src, const int size) {
        GGML_ASSERT(((uintptr_t) dst | (uintptr_t) src | size) % 16 == 0);
        memcpy(dst, src, size);
        update(0, -size);
    }

    void copy_once(char * dst, const char * src, const int size) { copy(dst, src, size); }

private:
    void update(const int arrived, const int expected) {
        GGML_ASSERT(pending >= arrived && "more arrivals than a phase has");
        pending -= arrived;
        nbytes  += expected;
        if (pending == 0 && nbytes == 0) {
            pending = arrivals;
            phase  ^= 1;
        }
    }
};

inline void ggml_cuda_wait_both(ggml_cuda_mbarrier & a, const uint32_t a_parity, ggml_cuda_mbarrier & b, const uint32_t b_parity) {
    a.wait(a_parity);
    b.wait(b_parity);
}

inline void ggml_cuda_fence_async_proxy() {}
