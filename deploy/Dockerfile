# From the repository's root: docker build -f deploy/Dockerfile -t bulkhead .

FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/src/target \
    cargo build --locked --release && cp target/release/bulkhead /usr/local/bin/

FROM debian:bookworm-slim
# The certificates are for the Hub.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/* \
    && install --directory --owner=10001 --group=10001 /data /cache
COPY --from=build /usr/local/bin/bulkhead /usr/local/bin/
USER 10001:10001
# With the NVIDIA container runtime, these bring in the driver, which is all that a GPU needs.
# The driver compiles the kernels for the GPU once, and keeps them in CUDA_CACHE_PATH.
ENV NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    CUDA_CACHE_PATH=/cache/cuda
# Replicas may share /data. Each needs a /cache of its own, since what is in it runs as native code.
ENV BULKHEAD_HOST=0.0.0.0 \
    BULKHEAD_DATA_DIR=/data/bulkhead \
    BULKHEAD_CACHE_DIR=/cache \
    HF_HOME=/data/huggingface
EXPOSE 8080
ENTRYPOINT ["bulkhead"]
CMD ["serve"]
