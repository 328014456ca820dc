// What the drivers of decode steps share.

#pragma once

#include "ggml.h"

#include <stdexcept>
#include <string>

inline void require(bool condition, const std::string & message) {
    if (!condition) {
        throw std::runtime_error(message);
    }
}

inline ggml_type cache_type(const std::string & name) {
    for (int type = 0; type < GGML_TYPE_COUNT; type++) {
        if (const char * known = ggml_type_name((ggml_type) type); known && name == known) {
            return (ggml_type) type;
        }
    }
    throw std::runtime_error("the KV cache needs a type such as f16 or q8_0, not '" + name + "'");
}
