#pragma once

template <int n>
void ggml_cuda_shrink_registers() {}

template <int n>
void ggml_cuda_grow_registers() {}
