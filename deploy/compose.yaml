# A small cluster on one machine, with the store on MinIO. From the repository root:
#
#   export IMAGES=/path/to/photos MINIO_PASSWORD=...
#   docker compose -f deploy/compose.yaml run --build --rm runner
#   docker compose -f deploy/compose.yaml down
name: findling

x-findling: &findling
  build:
    context: ..
    dockerfile: deploy/Dockerfile
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-images: &images
  type: bind
  source: ${IMAGES:?set IMAGES to the absolute path of a folder of images}
  target: /images
  read_only: true
  bind:
    create_host_path: false

# On Linux every user of the machine can reach a container's ports, published or not, and
# whoever joins a Dask cluster can run code on it. So the containers share a key.
x-key: &key tls:/opt/findling/tls:ro

x-tls: &tls
  DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION: "True"
  DASK_DISTRIBUTED__COMM__TLS__CA_FILE: &pem /opt/findling/tls/credentials.pem
  DASK_DISTRIBUTED__COMM__TLS__SCHEDULER__CERT: *pem
  DASK_DISTRIBUTED__COMM__TLS__SCHEDULER__KEY: *pem
  DASK_DISTRIBUTED__COMM__TLS__WORKER__CERT: *pem
  DASK_DISTRIBUTED__COMM__TLS__WORKER__KEY: *pem
  DASK_DISTRIBUTED__COMM__TLS__CLIENT__CERT: *pem
  DASK_DISTRIBUTED__COMM__TLS__CLIENT__KEY: *pem

x-environment: &environment
  <<: *tls
  DASK_SCHEDULER_ADDRESS: tls://scheduler:8786
  AWS_ENDPOINT_URL: http://minio:9000
  AWS_ACCESS_KEY_ID: findling
  AWS_SECRET_ACCESS_KEY: &password ${MINIO_PASSWORD:?set MINIO_PASSWORD to 8 or more characters}
  AWS_DEFAULT_REGION: us-east-1
  AWS_EC2_METADATA_DISABLED: "true"
  OMP_NUM_THREADS: "1"
  OPENBLAS_NUM_THREADS: "1"
  MKL_NUM_THREADS: "1"
  NUMBA_NUM_THREADS: "1"

services:
  minio:
    # MinIO is published only as source, which builds on x86 and Arm alike, in a few minutes.
    # A folder in the data folder is a bucket.
    build:
      dockerfile_inline: |
        FROM golang:1.24 AS build
        RUN CGO_ENABLED=0 go install github.com/minio/minio@RELEASE.2025-10-15T17-29-55Z
        FROM busybox:1
        COPY --from=build /go/bin/minio /bin/minio
        RUN mkdir -p /data/findling && chown -R 57439 /data
        ENV HOME=/tmp
        # The owner of the volumes that release 0.1.0 made.
        USER 57439
    command: [minio, server, /data]
    environment:
      MINIO_ROOT_USER: findling
      MINIO_ROOT_PASSWORD: *password
      MINIO_BROWSER: "off"
      MINIO_UPDATE: "off"
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:9000/minio/health/cluster"]
      interval: 5s
      retries: 12
    ports: ["127.0.0.1:9000:9000"]
    volumes: ["store:/data"]
    restart: unless-stopped

  credentials:
    <<: *findling
    command: [python, -m, findling.cluster.credentials, *pem]
    # A new volume takes the owner and the mode, 700, of this folder in the image.
    volumes: ["tls:/opt/findling/tls"]
    network_mode: none

  scheduler:
    <<: *findling
    # The dashboard asks for no key, so it stays inside the container unless DASHBOARD_HOST=0.0.0.0.
    command:
      [dask, scheduler, --protocol=tls, "--dashboard-address=${DASHBOARD_HOST:-127.0.0.1}:8787"]
    environment:
      <<: *tls
      DASK_DISTRIBUTED__SCHEDULER__WORKER_TTL: 60s
    ports: ["127.0.0.1:8787:8787"]
    volumes: [*key]
    depends_on:
      credentials: {condition: service_completed_successfully}
    restart: unless-stopped

  worker:
    <<: *findling
    command:
      [dask, worker, --nworkers=1, --memory-limit=1947483648, --nthreads=1, --no-dashboard,
       --worker-class=findling.cluster.servers.WorkerWithoutHttp]
    environment:
      <<: *environment
      DASK_DISTRIBUTED__WORKER__MEMORY__TARGET: "False"
      DASK_DISTRIBUTED__WORKER__MEMORY__SPILL: "False"
      DASK_DISTRIBUTED__WORKER__MEMORY__PAUSE: "False"
      DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED: "False"
      MALLOC_TRIM_THRESHOLD_: "67108864"
      MALLOC_MMAP_THRESHOLD_: "16777216"
    volumes: [*images, *key]
    deploy:
      replicas: ${WORKERS:-2}
      resources:
        limits:
          memory: 2G
    depends_on: [scheduler]
    restart: unless-stopped

  runner:
    <<: *findling
    command:
      [python, -m, findling.cluster.supervisor, "5",
       findling, discover, "--", /images, "s3://findling/store.zarr"]
    environment: *environment
    volumes: [*images, *key]
    depends_on:
      minio: {condition: service_healthy}
      worker: {condition: service_started}

volumes:
  store:
  tls:
