# llama-server and the other tools, with the patches. docs/using.md says how to build and run it.

# Debian 12 with a compiler, git, Python, OpenSSL's headers and Node.js. Its old C library suits most machines.
FROM node:24-bookworm AS build
RUN apt-get update && apt-get install -y --no-install-recommends ccache python3-venv
COPY . /source
WORKDIR /source
# SM numbers, with spaces between. Each costs about two CPU-hours.
ARG ARCHS=89
RUN --mount=type=cache,target=/root/.cache/ggml-kernels scripts/run.sh package $(printf -- '--arch %s ' $ARCHS)
RUN tar -xf dist/*.tar.gz -C /opt

FROM scratch AS archive
COPY --from=build /source/dist/ /

FROM debian:12-slim
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates libssl3 && rm -rf /var/lib/apt/lists/*
COPY --from=build /opt/ggml-kernels-tools /opt/ggml-kernels-tools
ENV PATH=/opt/ggml-kernels-tools/bin:$PATH LLAMA_ARG_HOST=0.0.0.0 NVIDIA_DRIVER_CAPABILITIES=compute,utility
EXPOSE 8080
ENTRYPOINT ["llama-server"]
