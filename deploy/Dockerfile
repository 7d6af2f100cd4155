# From the repository's root, with the target cpu, gpu or tpu:
#   docker build -f deploy/Dockerfile --target cpu -t jaxinfer:cpu .

FROM python:3.12-slim-trixie AS base
# As process 1, Python would ignore a signal that has no handler yet, and would reap no orphans.
RUN apt-get update \
    && apt-get install -y --no-install-recommends tini \
    && rm -rf /var/lib/apt/lists/* \
    && install -d -m 1777 /cache
COPY . /src
RUN ln -s /src/deploy/vllm /usr/local/bin/vllm
# The UID may be any, so nothing may depend on its having an entry in /etc/passwd.
ENV HOME=/cache \
    USER=jaxinfer \
    HF_HOME=/cache/huggingface \
    JAXINFER_CACHE=/cache/jaxinfer
VOLUME /cache
EXPOSE 8000
ENTRYPOINT ["tini", "--", "jaxinfer", "serve", "--host", "0.0.0.0"]

FROM base AS gpu
# CUDA comes as wheels. Choose cuda12 for a driver older than 580.
ARG CUDA=cuda
RUN pip install --no-cache-dir "/src[${CUDA},otel]"
# NVIDIA's container runtime adds the driver's libraries. GKE mounts them in /usr/local/nvidia.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 10001:10001

FROM base AS tpu
RUN pip install --no-cache-dir "/src[tpu,otel]"
USER 10001:10001

FROM base AS cpu
# The kernels are compiled at the first start, for the CPU that runs them.
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*
RUN pip install --no-cache-dir "/src[otel]"
# A container sees its host's TPUs in /sys even when it may not use them.
ENV JAX_PLATFORMS=cpu
USER 10001:10001
