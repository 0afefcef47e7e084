# From the checkout's root:
#
#   docker build -f docker/Dockerfile -t muonshard:cpu .
#   docker build -f docker/Dockerfile -t muonshard:cuda \
#     --build-arg BASE=nvidia/cuda:13.0.1-devel-ubuntu24.04 .
#
# The build uses CUDA and NCCL if the base image has them.
ARG BASE=debian:12-slim
FROM ${BASE}
WORKDIR /opt/muonshard

# Packages come first, so that a change to the source does not install them again.
COPY launch/install launch/common.sh launch/
RUN launch/install && rm -rf /var/lib/apt/lists/*

COPY . .
RUN cmake --preset default && cmake --build build && cmake --install build && ldconfig
CMD ["launch/quickstart"]
