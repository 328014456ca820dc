#pragma once

#include "ggml-backend.h"

// Copies a small host tensor to the device in stream order. The host's bytes are taken before it returns, so there is nothing to wait for.
// Returns false, with nothing done, for any other copy.
bool ggml_backend_cuda_upload_input(ggml_backend_t backend, const ggml_tensor * src, ggml_tensor * dst);
