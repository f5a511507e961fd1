"""Where calfnet keeps its files, and the settings that libraries read when they are imported."""

import os
import sys
from pathlib import Path

OFFLINE = {
    "AWS_EC2_METADATA_DISABLED": "true",  # boto3 and pyarrow; "false" allows instance roles
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "ORT_DISABLE_TELEMETRY": "1",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # or each worker installs the project anew
    "RAY_USAGE_STATS_ENABLED": "0",
    "YOLO_AUTOINSTALL": "false",
    "YOLO_OFFLINE": "true",
    "YOLO_VERBOSE": "false",
}


def home() -> Path:
    """The folder for the embedded store, MLflow's database and this node's caches."""
    return Path(os.environ.get("CALFNET_HOME") or "~/.calfnet").expanduser().resolve()


def keep_libraries_offline() -> None:
    """Turn off telemetry, auto-installs and cloud metadata requests, unless the user set them.

    Requests to calfnet's own servers go through no proxy. Child processes inherit the settings.
    """
    for name, value in OFFLINE.items():
        os.environ.setdefault(name, value)
    os.environ.setdefault("YOLO_CONFIG_DIR", str(home() / "cache"))
    unproxied = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or "localhost"
    if unproxied != "*" and "127.0.0.1" not in unproxied.split(","):
        os.environ["no_proxy"] = f"{unproxied},127.0.0.1"
    # OpenVINO reports its own import and has no switch for that, but does without this module.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
