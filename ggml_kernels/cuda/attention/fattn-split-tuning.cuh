#pragma once

// Every choice of a launch's shape. They were measured on an H100.

// The kernel for short caches. Each lane has this many rows in flight, and sums this many pairs of channels of V.
// A block reads all rows of K, so with more rows than threads, or more blocks than SMs, a merge costs less.
static constexpr int FATTN_SHORT_THREADS   = 256;
static constexpr int FATTN_SHORT_LANE_ROWS = 8;
static constexpr int FATTN_SHORT_PAIRS     = 2;

// The kernel for long caches leaves half of an SM to the next launch, until a block has so many values of K that more warps gain more.
// They gain nothing with F16 heads of 256.
static constexpr int FATTN_LONG_MIN_WARPS        = 4;
static constexpr int FATTN_LONG_HALF_SM_WARPS    = 6;
static constexpr int FATTN_LONG_MAX_WARPS        = 12;
static constexpr int FATTN_LONG_WHOLE_SM_F16     = 48*1024;
static constexpr int FATTN_LONG_WHOLE_SM_Q8_0    = 24*1024;
static constexpr int FATTN_LONG_MAX_UNSPLIT_ROWS = 256;

// The distance of the L2 prefetches along a row, in bytes.
static constexpr int FATTN_PREFETCH_STEP = 128;

// Each query reads the cache for itself, where upstream's MMA kernel reads it once for all. That is free while the reads are this small in all.
static constexpr int FATTN_MAX_REREAD_BYTES = 32*1024*1024;

// That kernel first converts q8_0 to F16, which moves as many bytes as 4.8 reads of it.
static constexpr int FATTN_MAX_Q8_0_READS = 4;

// A larger batch is left to upstream, unless it has few queries a sequence and this many rows.
static constexpr int FATTN_MAX_BATCH           = 64;
static constexpr int FATTN_WIDE_BATCH_MIN_ROWS = 4096;
