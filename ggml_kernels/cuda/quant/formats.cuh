#pragma once

// The weight formats that the products take. To add one, write its file as slice.cuh describes, and list it here.

#include "formats/iq4_nl.cuh"
#include "formats/iq4_xs.cuh"
#include "formats/mxfp4.cuh"
#include "formats/q1_0.cuh"
#include "formats/q2_0.cuh"
#include "formats/q2_K.cuh"
#include "formats/q3_K.cuh"
#include "formats/q4_0.cuh"
#include "formats/q4_1.cuh"
#include "formats/q4_K.cuh"
#include "formats/q5_0.cuh"
#include "formats/q5_1.cuh"
#include "formats/q5_K.cuh"
#include "formats/q6_K.cuh"
#include "formats/q8_0.cuh"

#include <algorithm>

#define QUANT_FORMATS(X) \
    X(q1_0) X(q2_0) X(q4_0) X(q4_1) X(q5_0) X(q5_1) X(q8_0) X(q2_K) X(q3_K) X(q4_K) X(q5_K) X(q6_K) X(iq4_nl) X(iq4_xs) X(mxfp4)

// Calls f with a null pointer to the format of this type, if there is one.
template <typename F>
static __device__ __forceinline__ void quant_with_format(const ggml_type type, const F & f) {
    switch (type) {
#define QUANT_CASE(name) case quant_##name::type: f((quant_##name *) nullptr); break;
        QUANT_FORMATS(QUANT_CASE)
#undef QUANT_CASE
        default:
            break;
    }
}

// What the host needs of a format. All are zero if there is none.
struct quant_layout {
    int block_weights;
    int block_bytes;
    int load_bytes;

    int row_bytes(const int ne0) const { return ne0/block_weights*block_bytes; }

    // Whether rows at these addresses and strides, all in one OR, have their slices as well aligned as the format allows.
    bool is_aligned(const uintptr_t bits) const { return quant_alignment(bits) >= quant_alignment(load_bytes); }

    quant_staged_row staged_row(const bool aligned) const { return {row_bytes(QUANT_CHUNK), quant_alignment(aligned ? load_bytes : block_bytes)}; }
};

static constexpr quant_layout quant_layout_of(const ggml_type type) {
    switch (type) {
#define QUANT_CASE(name) case quant_##name::type: return {quant_##name::block_weights, quant_##name::block_bytes, quant_##name::load_bytes};
        QUANT_FORMATS(QUANT_CASE)
#undef QUANT_CASE
        default:
            return {};
    }
}

#define QUANT_CHUNK_BYTES(name) QUANT_CHUNK/quant_##name::block_weights*quant_##name::block_bytes,
static constexpr int QUANT_MAX_CHUNK_BYTES = std::max({QUANT_FORMATS(QUANT_CHUNK_BYTES)});
#undef QUANT_CHUNK_BYTES
