# From the repository root:  docker build -f deploy/Dockerfile -t findling .
FROM python:3.11-slim AS build
COPY . /source
RUN python -m venv /opt/findling/venv \
 && /opt/findling/venv/bin/pip install --no-cache-dir "/source[dashboard]"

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
    FINDLING_CACHE=/opt/findling/cache
# A number, because Kubernetes cannot tell from a name that the user is not root.
USER 10001:10001
WORKDIR /tmp

# Builds the weights in, readable by whichever user a cluster assigns.
RUN findling prepare && chmod -R a+rX /opt/findling/hub /opt/findling/cache
ENV HF_HUB_OFFLINE=1

CMD ["findling", "--help"]
