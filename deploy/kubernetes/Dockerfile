# Build it from the repository's root:
#   docker build -f deploy/kubernetes/Dockerfile -t REGISTRY/graphshard .
# PyPI's torch brings its own CUDA libraries, so the nodes need only NVIDIA's driver and device plugin.
FROM python:3.12-slim

COPY . /src
RUN pip install --no-cache-dir "/src[s3]" && rm -rf /src

# The demo checks the image, and leaves compiled kernels in it, so that pods start sooner.
RUN graphshard demo

WORKDIR /data
CMD ["graphshard", "--help"]
