# From the repository's root:
#
#   docker build --file docker/Dockerfile --target cpu --tag bitsift:cpu .
#   docker build --file docker/Dockerfile --target cuda --tag bitsift:cuda .

# Compiles the program and runs it: Debian 12 or Ubuntu 24.04.
ARG BASE_IMAGE=docker.io/library/debian:12-slim
# Lends its toolkit, in CUDA_FOLDER, and nothing else.
ARG CUDA_IMAGE=docker.io/nvidia/cuda:13.0.1-devel-ubuntu24.04

FROM ${BASE_IMAGE} AS sources
WORKDIR /src
ENV CCACHE_DIR=/var/cache/ccache
# The packages come first, so that a change to the code does not install them again. There is
# nothing to configure yet, so CMake is asked only for its version.
COPY scripts/setup scripts/setup
RUN scripts/setup run --version && apt-get install --yes --no-install-recommends dpkg-dev file
COPY . .

FROM sources AS build-cpu
ARG CMAKE_BUILD_PARALLEL_LEVEL
RUN --mount=type=cache,target=/var/cache/ccache \
    cmake --preset release -DBITSIFT_TESTS=OFF -DBITSIFT_CUDA=OFF \
    && cmake --build build --target package

FROM ${CUDA_IMAGE} AS toolkit

FROM sources AS build-cuda
ARG CMAKE_BUILD_PARALLEL_LEVEL
ARG CUDA_FOLDER=/usr/local/cuda-13.0
ARG CUDA_ARCHITECTURES="80;89;90a;100;120"
ARG CUDA_CMAKE_OPTIONS=""
RUN --mount=type=cache,target=/var/cache/ccache \
    --mount=type=bind,from=toolkit,source=${CUDA_FOLDER},target=/usr/local/cuda \
    cmake --preset release -DBITSIFT_TESTS=OFF -DCMAKE_CUDA_COMPILER=/usr/local/cuda/bin/nvcc \
      "-DCMAKE_CUDA_ARCHITECTURES=${CUDA_ARCHITECTURES}" ${CUDA_CMAKE_OPTIONS} \
    && cp /usr/local/cuda/lib64/libcublasLt.so.13 build/ \
    && cmake --build build --target package

FROM ${BASE_IMAGE} AS runtime
RUN useradd --uid 10001 --user-group --home-dir /var/cache/bitsift --shell /usr/sbin/nologin bitsift \
    && install --directory --owner=bitsift --group=bitsift /var/cache/bitsift
ENV BITSIFT_GRPC=0.0.0.0:50051 \
    BITSIFT_HTTP=0.0.0.0:8000 \
    HF_HOME=/var/cache/bitsift
VOLUME /var/cache/bitsift
EXPOSE 50051 8000
# The first start may have to download a large model.
HEALTHCHECK --interval=10s --timeout=10s --start-period=30m CMD ["bitsift", "health"]
# Process 1 ignores the signals that it does not handle, so without tini some commands could not be
# interrupted.
ENTRYPOINT ["tini", "--", "bitsift"]
CMD ["serve"]

FROM runtime AS cuda
COPY --from=build-cuda /src/build/libcublasLt.so.13 /usr/lib/bitsift/
RUN --mount=type=bind,from=build-cuda,source=/src/build/packages,target=/packages \
    apt-get update \
    && DEBIAN_FRONTEND=noninteractive \
      apt-get install --yes --no-install-recommends tini /packages/bitsift-cuda_*.deb \
    && apt-get clean && rm -rf /var/lib/apt/lists/*
# A container that was given no GPU fails, and does not fall back to the CPU. The driver comes from
# NVIDIA's container toolkit, or on some clusters is mounted at /usr/local/nvidia.
ENV BITSIFT_DEVICE=cuda \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64
# By number, so that Kubernetes can see that it is not root.
USER 10001:10001

# Last, and so the default.
FROM runtime AS cpu
RUN --mount=type=bind,from=build-cpu,source=/src/build/packages,target=/packages \
    apt-get update \
    && DEBIAN_FRONTEND=noninteractive \
      apt-get install --yes --no-install-recommends tini /packages/bitsift_*.deb \
    && apt-get clean && rm -rf /var/lib/apt/lists/*
USER 10001:10001
