#pragma once

// The CPU's buffers leave no room behind a result.
inline size_t ggml_cuda_flash_attn_ext_get_alloc_size(int, const ggml_tensor * dst) { return ggml_nbytes(dst); }
