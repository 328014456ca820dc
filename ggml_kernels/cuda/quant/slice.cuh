#pragma once

// A weight format says how one thread turns a slice, 128 consecutive weights of a row as the file has them, into bytes for tensor cores:
//
//     weight = scale(g)*(code - zero) + minimum(g), in group g of the slice
//
//     load<align>(blocks, half)  takes the slice into registers. blocks is its first block, at a multiple of align bytes.
//                                half is the slice's place in a block of 256.
//     codes(j, w)                word w of the eight of sub-block j, which is 32 weights

#include "ggml-cuda/common.cuh"
#include "ggml-cuda/device/pin.cuh"

static constexpr int QUANT_SLICE    = 128;
static constexpr int QUANT_OVERREAD = 14; // the bytes past its end that a load may read, with an alignment under 4

// The largest power of two, up to 16, that divides n.
static constexpr __host__ __device__ int quant_alignment(const int64_t n) {
    return (int) ((n | 16) & -(n | 16));
}

// Four lanes take a row's slices, a chunk at a time.
static constexpr int QUANT_CHUNK = 4*QUANT_SLICE;

static_assert(QUANT_CHUNK == MATRIX_ROW_PADDING, "activations are padded to whole chunks");

// How shared memory holds a chunk of each of several rows.
struct quant_staged_row {
    int chunk_bytes;
    int align; // of the slices

    // A row that may start anywhere is copied from the start of its sector, so that no sector is asked for twice. Its skew is what comes before it.
    constexpr __host__ __device__ int max_skew() const { return align == 16 ? 0 : 32 - align; }

    // There is room for what a load reads too much. The rest keeps eight rows on distinct banks.
    constexpr __host__ __device__ int stride() const {
        const int unit = align >= 8 ? 32 : 16;
        return GGML_PAD(max_skew() + chunk_bytes + (align < 4 ? QUANT_OVERREAD : 0), unit) | unit;
    }
};

// What a format has unless it says otherwise.
template <ggml_type type_, typename block, int block_weights_>
struct quant_format {
    static constexpr ggml_type type = type_;

    static constexpr int block_weights = block_weights_;
    static constexpr int block_bytes   = sizeof(block);
    static constexpr int load_bytes    = block_weights < QUANT_SLICE ? QUANT_SLICE/block_weights*block_bytes : block_bytes; // the blocks of a slice

    static constexpr int  group       = 32; // or 16
    static constexpr int  zero        = 0;
    static constexpr bool is_signed   = false;
    static constexpr bool has_minimum = false;

    // With a minimum, a code of group g near the middle of their range.
    static constexpr __host__ __device__ int middle(const int /*g*/) { return 0; }

    // Which weight of a sub-block is byte b of word w. A product orders its activations to match, so a format takes what is cheapest.
    static constexpr __host__ __device__ int order(const int w, const int b) { return 4*w + b; }
};

// Bytes in registers. Every offset must be known at compile time.
template <int nbytes>
struct quant_bytes {
    static constexpr int n_words = (nbytes + 3)/4;

    uint32_t words[n_words];

    template <int align>
    __device__ __forceinline__ void load(const char * p) {
        if constexpr (align >= 4) {
            constexpr int width = quant_alignment(align | 4*n_words);
#pragma unroll
            for (int i = 0; i < nbytes; i += width) {
                ggml_cuda_memcpy_1<width>(words + i/4, p + i);
            }
        } else if constexpr (nbytes % 32 == 0) {
            // The lanes of a warp are multiples of 16 bytes apart, give or take the skew, so single words would crowd a quarter of the banks.
            const int skew = (uintptr_t) p % 8;

            uint32_t aligned[n_words + 2];
#pragma unroll
            for (int i = 0; i < n_words + 2; i += 2) {
                ggml_cuda_memcpy_1<8>(aligned + i, p - skew + 4*i);
            }
#pragma unroll
            for (int i = 0; i < n_words; ++i) {
                words[i] = __funnelshift_r(skew < 4 ? aligned[i] : aligned[i + 1], skew < 4 ? aligned[i + 1] : aligned[i + 2], 8*skew);
            }
        } else {
            const int        skew    = (uintptr_t) p % 4;
            const uint32_t * aligned = (const uint32_t *) (p - skew);
#pragma unroll
            for (int i = 0; i < n_words; ++i) {
                words[i] = __funnelshift_r(aligned[i], aligned[i + 1], 8*skew);
            }
        }
    }

    // Once. The compiler would rather do it again for each code.
    __device__ __forceinline__ void flip(const uint32_t bits) {
#pragma unroll
        for (int i = 0; i < n_words; ++i) {
            words[i] ^= bits;
            ggml_cuda_pin(words[i]);
        }
    }

    __device__ __forceinline__ uint32_t word(const int offset) const {
        return offset % 4 ? __funnelshift_r(words[offset/4], words[offset/4 + 1], 8*(offset % 4)) : words[offset/4];
    }

    __device__ __forceinline__ uint8_t byte(const int offset) const {
        return words[offset/4] >> 8*(offset % 4);
    }

    // The byte as the low bits of 2^23 needs no conversion. This is exact for a factor that came from F16.
    __device__ __forceinline__ float byte_times(const int offset, const float factor) const {
        return fmaf(__int_as_float(__byte_perm(words[offset/4], 0x4B000000, 0x7440 + offset % 4)), factor, -8388608.0f*factor);
    }

    __device__ __forceinline__ float f16(const int offset) const {
        return __half2float(__ushort_as_half(words[offset/4] >> 8*(offset % 4)));
    }
};

// A format whose slice is whole blocks, which it holds as they are.
template <ggml_type type, typename block, int block_weights>
struct quant_small_blocks : quant_format<type, block, block_weights> {
    quant_bytes<quant_format<type, block, block_weights>::load_bytes> bytes;

    template <int align>
    __device__ __forceinline__ void load(const char * blocks, const int /*half*/) {
        bytes.template load<align>(blocks);
    }

    // Where the block of sub-block j starts.
    static constexpr __device__ int at(const int j) { return 32*j/block_weights*sizeof(block); }

    // Word w of the sub-block whose 16 bytes start here: the low nibbles are the first 16 weights.
    __device__ __forceinline__ uint32_t nibbles(const int offset, const int w) const {
        return (bytes.word(offset + 4*(w % 4)) >> 4*(w/4)) & 0x0F0F0F0F;
    }

    // Bit 4 of each code of word w, from the 32 bits that start here.
    __device__ __forceinline__ uint32_t fifth_bits(const int offset, const int w) const {
        return (((bytes.word(offset) >> 4*w) & 0xF) * 0x02040810) & 0x10101010;
    }
};

// Moves bit `from` of each byte to bit `to`. The caller masks the others out.
static __device__ __forceinline__ uint32_t quant_move_bits(const uint32_t word, const int from, const int to) {
    return __funnelshift_r(word, word, from - to);
}
