# One image for Ray's head, its workers and the MLflow server. From the repository's root:
#   docker build -f infra/Dockerfile -t calfnet .
# PyTorch's wheels bring CUDA with them. The host needs NVIDIA's container toolkit, and its
# driver 580 or later.
FROM python:3.14-slim

# Ray's launcher needs rsync and ssh, KubeRay's probes wget, and Numba's fast threads libgomp1.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends libgomp1 openssh-client procps rsync wget \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/calfnet
COPY constraints.txt pyproject.toml README.md LICENSE ./
COPY calfnet calfnet
COPY jobs jobs
COPY infra/create_bucket.py infra/
# hadolint ignore=DL3013
RUN pip install --no-cache-dir --constraint constraints.txt ".[server]" \
    && rm -r build calfnet calfnet.egg-info \
    && useradd --create-home --uid 1000 calfnet \
    && install -d -o calfnet /data

USER 1000
# With its statistics off, a Ray head still reports that fact, unless it has no address to
# report to, and asks the cloud's metadata service, unless it finds this file.
RUN touch ~/ray_bootstrap_config.yaml
ENV RAY_USAGE_STATS_ENABLED=0
ENV RAY_USAGE_STATS_REPORT_URL=""
ENV RAY_AUTH_MODE=token
ENV MLFLOW_DISABLE_TELEMETRY=true
# NVIDIA_VISIBLE_DEVICES stays unset: on Kubernetes, "all" would show a pod other pods' GPUs.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
