# Build it from the repository's root:
#   docker build -f deploy/kubernetes/Dockerfile -t REGISTRY/graphshard .
# torch brings its own CUDA libraries, so the nodes need only NVIDIA's driver and device plugin.
FROM python:3.12-slim

# GKE mounts the driver's libraries here, and does not tell the loader.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64

# torch would hand some CUDA operations to Triton, which needs a C compiler, and this image has none.
ENV TORCH_DISABLE_NATIVE_JIT=1

# constraints.txt pins torch, and all else, to the versions that the tests ran on.
# For another CUDA build of that torch, give --build-arg TORCH_INDEX=URL.
ARG TORCH_INDEX=
COPY . /src
RUN pip install --no-cache-dir --constraint /src/constraints.txt ${TORCH_INDEX:+--extra-index-url "$TORCH_INDEX"} \
        "/src[endpoint,s3]" \
    && rm -rf /src

# The demo checks the image, and leaves compiled kernels in it, so that pods start sooner.
RUN graphshard demo

WORKDIR /data
CMD ["graphshard", "--help"]
