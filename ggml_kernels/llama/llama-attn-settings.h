#pragma once

#include <cstdint>

// what the user asked of transformed attention, see llama-ext.h
struct llama_attn_settings {
    // the budget: at most one of the two is set
    double   share = 0.0;
    uint32_t rows  = 0;

    uint32_t min_length = 8192;

    bool prompt = false;

    // for decode steps
    bool enabled() const { return share > 0.0 || rows > 0; }

    // throws if an environment variable that no setter has overridden is malformed
    static llama_attn_settings current();
};
