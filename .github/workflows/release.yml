# Builds each architecture's archive and container image. Its token can only read: a maintainer publishes them.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  package:
    runs-on: ubuntu-24.04
    timeout-minutes: 300
    strategy:
      fail-fast: false
      matrix:
        arch: [80, 86, 89, 90, 120]
    env:
      ARCH: ${{ matrix.arch }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - run: docker build --build-arg "ARCHS=$ARCH" --tag "ggml-kernels:sm$ARCH" .
      - run: docker build --build-arg "ARCHS=$ARCH" --target archive --output dist .
      - run: docker run --rm "ggml-kernels:sm$ARCH" --version 2>&1 | grep 'series. ggml-kernels'
      - run: docker save --output "dist/ggml-kernels-image-sm$ARCH.tar" "ggml-kernels:sm$ARCH"
      - uses: actions/upload-artifact@v7
        with:
          name: sm${{ matrix.arch }}
          path: dist/
          if-no-files-found: error
