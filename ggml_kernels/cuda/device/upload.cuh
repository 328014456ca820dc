#pragma once

#include "ggml-backend.h"

// Takes the bytes of a small host tensor at once, for a copy to the device in stream order, so there is nothing to wait for.
// Returns false, with nothing done, for any other copy.
bool ggml_backend_cuda_upload_add(ggml_backend_t backend, const ggml_tensor * src, ggml_tensor * dst);

// Launches the copies that this thread has added. It must come before the thread adds any for another backend.
void ggml_backend_cuda_upload_flush(ggml_backend_t backend);
