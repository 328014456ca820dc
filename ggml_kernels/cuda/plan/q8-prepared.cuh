#pragma once

struct ggml_tensor;

// The blocks of q8_1 that the plan running on this thread has already made of src1, or nullptr.
const char * ggml_cuda_prepared_q8_1(const ggml_tensor * src1);
