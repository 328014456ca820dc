#pragma once

#include <algorithm>
#include <cstddef>

// The most matrices of one input that a launch takes.
static constexpr int GGML_CUDA_MAX_SIBLINGS = 4;

// A range of memory that holds weights.
struct ggml_cuda_weights {
    const char * x;
    size_t       nbytes;

    // The range that holds both, if it has at most so many bytes. Else as much as that of the larger one.
    ggml_cuda_weights joined(const ggml_cuda_weights & other, const size_t max_bytes) const {
        const char * begin = std::min(x, other.x);
        const char * end   = std::max(x + nbytes, other.x + other.nbytes);
        if (nbytes > 0 && (size_t) (end - begin) <= max_bytes) {
            return {begin, (size_t) (end - begin)};
        }
        return other.nbytes > nbytes ? ggml_cuda_weights{other.x, std::min(other.nbytes, max_bytes)} : *this;
    }
};
