# The light install, for an init container that runs `trtcache pull`. From the repository's root:
#   docker build -f docker/pull.Dockerfile -t trtcache-pull .
FROM python:3.12.11-slim-bookworm

WORKDIR /src
COPY constraints.txt .
COPY cache cache
RUN pip install --no-cache-dir --constraint constraints.txt ./cache \
    && useradd --create-home --uid 10001 trtcache

USER 10001
WORKDIR /home/trtcache
# NVIDIA's container runtime mounts libcuda, through which `pull` finds the GPU, only with the capability `compute`.
# A container that pulls once has no use for a second copy of the engine.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility TRTCACHE_MAX_COPIES=0
ENTRYPOINT ["trtcache"]
