#pragma once

// Without CP_ASYNC_AVAILABLE the kernels copy at once, which leaves nothing to wait for.

inline void cp_async_commit_group() {}
inline void cp_async_wait_all() {}

template <int pending>
void cp_async_wait_group() {}
