# Read in ggml's own folder by a quick build, whose other code is compiled with -Og.
set(CMAKE_CXX_FLAGS_RELEASE "-O3 -DNDEBUG")
