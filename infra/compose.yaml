# MLflow on PostgreSQL, SeaweedFS, and a Ray head and workers, all with authentication.
#   python infra/make_secrets.py
#   docker compose -f infra/compose.yaml --profile gpu up --build -d    # or --profile cpu
name: calfnet

x-image: &image
  image: calfnet
  pull_policy: never # The service `bucket` builds it. Builds of one tag at once can fail.
  init: true
  restart: unless-stopped

x-keys: &keys
  AWS_ACCESS_KEY_ID: calfnet
  AWS_SECRET_ACCESS_KEY: ${CALFNET_S3_SECRET:?run infra/make_secrets.py}

x-s3: &s3
  <<: *keys
  AWS_ENDPOINT_URL: http://s3:8333
  AWS_REQUEST_CHECKSUM_CALCULATION: when_required
  AWS_RESPONSE_CHECKSUM_VALIDATION: when_required
  AWS_EC2_METADATA_DISABLED: "true"

x-node: &node
  <<: *image
  shm_size: 8gb
  environment:
    <<: *s3
    CALFNET_STORE: s3://calfnet/store
    MLFLOW_TRACKING_URI: http://mlflow:5000
    MLFLOW_TRACKING_USERNAME: admin
    MLFLOW_TRACKING_PASSWORD: ${CALFNET_MLFLOW_PASSWORD:?}
    RAY_AUTH_TOKEN: ${CALFNET_RAY_TOKEN:?}

x-worker: &worker
  <<: *node
  command: [ray, start, --block, "--address=head:6379"]
  depends_on:
    head: {condition: service_healthy}

services:
  postgres:
    image: postgres:15
    restart: unless-stopped
    environment:
      POSTGRES_USER: mlflow
      POSTGRES_PASSWORD: ${CALFNET_POSTGRES_PASSWORD:?}
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1]
      interval: 5s
      start_period: 2m

  s3:
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    entrypoint: [weed, server]
    # The filer and the volumes take no keys, so they listen inside the container alone.
    command:
      - -dir=/data
      - -ip=127.0.0.1
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.port.iceberg=0
      - -master.telemetry=false
      - -master.volumeSizeLimitMB=1024
      - -volume.max=0
    environment:
      <<: *keys
      WEED_MASTER_VOLUME_GROWTH_COPY_1: "1"
    volumes: ["s3:/data"]
    ports: ["${CALFNET_BIND:-127.0.0.1}:8333:8333"]
    stop_grace_period: 1m

  bucket:
    <<: *image
    build: {context: .., dockerfile: infra/Dockerfile}
    pull_policy: build
    restart: "no"
    command: [python, infra/create_bucket.py, calfnet]
    environment: *s3
    depends_on: [s3]

  mlflow:
    <<: *image
    working_dir: /data # for its table of users
    command:
      - mlflow
      - server
      - --app-name=basic-auth
      - --host=0.0.0.0
      - --workers=2
      - --artifacts-destination=s3://calfnet/artifacts
      - --allowed-hosts=mlflow:5000,localhost:*,127.0.0.1:*,${CALFNET_HOST:-localhost}:*
      - --cors-allowed-origins=http://${CALFNET_HOST:-localhost}:5000
    environment:
      <<: *s3
      MLFLOW_BACKEND_STORE_URI: postgresql+psycopg2://mlflow@postgres/mlflow
      PGPASSWORD: ${CALFNET_POSTGRES_PASSWORD:?}
      MLFLOW_AUTH_ADMIN_PASSWORD: ${CALFNET_MLFLOW_PASSWORD:?}
      MLFLOW_FLASK_SERVER_SECRET_KEY: ${CALFNET_MLFLOW_KEY:?}
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"
      MLFLOW_MODEL_CATALOG_URI: ""
    volumes: ["mlflow:/data"]
    ports: ["${CALFNET_BIND:-127.0.0.1}:5000:5000"]
    healthcheck:
      test: [CMD, wget, -qO-, "http://127.0.0.1:5000/health"]
      interval: 5s
      start_period: 2m
    depends_on:
      postgres: {condition: service_healthy}
      bucket: {condition: service_completed_successfully}

  head:
    <<: *node
    # It runs drivers, and no trials.
    command: [ray, start, --block, --head, --num-cpus=0, --num-gpus=0, --dashboard-host=0.0.0.0]
    # Records that MLflow could not take wait here.
    volumes: ["head:/home/calfnet"]
    ports: ["${CALFNET_BIND:-127.0.0.1}:8265:8265"]
    healthcheck:
      test: [CMD, wget, -qO-, "http://127.0.0.1:8265/api/gcs_healthz"]
      interval: 5s
      start_period: 2m
    depends_on:
      mlflow: {condition: service_healthy}

  cpu-worker:
    <<: *worker
    profiles: [cpu]

  gpu-worker:
    <<: *worker
    profiles: [gpu]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

volumes: {head: {}, mlflow: {}, postgres: {}, s3: {}}
