#pragma once

// Each sequence has a cache of its own, and a ubatch reads them as one tensor, so its sequences have had to be neighbors.
// With gaps between them it reads the caches as one list of rows instead, as a unified cache is read, and each sequence names its own.

#include "ggml-backend.h"

#include <cstdint>

class llama_kv_cache;
struct llama_memory_i;
struct llama_ubatch;

// The name of a mask that would be built with a list of rows if the cache asked for one.
constexpr const char * LLAMA_LISTABLE_MASK = "attn_inp_kq_mask_listable";

// Whether ubatches may have gaps, judged by a scheduled graph without any: all that reads the caches must be able to take lists.
bool llama_slot_gaps_allowed(const llama_memory_i * memory, ggml_cgraph * graph);

// The length of each list, or 0 if the ubatch has no gap.
uint32_t llama_slot_gaps_n_rows(const llama_kv_cache & cache, const llama_ubatch & ubatch);

void llama_slot_gaps_set_rows(ggml_tensor * rows, const llama_kv_cache & cache, const llama_ubatch & ubatch);
