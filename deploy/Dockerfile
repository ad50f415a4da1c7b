# From the repository root:
#   docker build -f deploy/Dockerfile -t findling .
#   docker build -f deploy/Dockerfile -t findling:gpu --build-arg EXTRAS=gpu .
FROM python:3.11-slim AS build
# More extras, with commas between them. PyTorch's wheels bring CUDA, and the node its driver.
ARG EXTRAS=""
COPY . /source
RUN python -m venv /opt/findling/venv \
 && /opt/findling/venv/bin/pip install --no-cache-dir \
      "/source[dashboard,kubernetes${EXTRAS:+,$EXTRAS}]"

FROM python:3.11-slim
COPY --from=build /opt/findling/venv /opt/findling/venv
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /tmp findling \
 && install -d -o findling -g findling /opt/findling/hub /opt/findling/cache \
 && install -d -o findling -g findling -m 700 /opt/findling/tls

# Pods have a read-only root and an empty /tmp. numba needs a cache that it can write, even to
# read it, and keys it by CPU model, so each pod compiles the kernels once for its own node.
ENV PATH=/opt/findling/venv/bin:$PATH \
    PYTHONUNBUFFERED=1 \
    HOME=/tmp \
    NUMBA_CACHE_DIR=/tmp/numba \
    HF_HOME=/opt/findling/hub \
    FINDLING_CACHE=/opt/findling/cache \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
# A number, because Kubernetes cannot tell from a name that the user is not root.
USER 10001:10001
WORKDIR /tmp

# Reading one picture with each method that has a network fetches and converts its weights. They
# must be readable by whichever user a cluster assigns.
RUN mkdir picture \
 && python -c "from skimage import data, io; io.imsave('picture/cat.png', data.chelsea())" \
 && findling discover picture lod.zarr --method lod --until features --workers 0 \
 && findling discover picture paper.zarr --method lod-paper --until features --workers 0 \
 && chmod -R a+rX /opt/findling/hub /opt/findling/cache \
 && find /tmp -mindepth 1 -delete
ENV HF_HUB_OFFLINE=1

CMD ["findling", "--help"]
