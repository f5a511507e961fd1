"""Where calfnet keeps its files, and the settings that libraries read when they are imported."""

import os
from pathlib import Path


def home() -> Path:
    """The folder for the embedded store, MLflow's database and this node's caches."""
    return Path(os.environ.get("CALFNET_HOME") or "~/.calfnet").expanduser().resolve()


def keep_libraries_offline() -> None:
    """Turn off telemetry and auto-installs. Child processes inherit the settings."""
    os.environ.setdefault("YOLO_OFFLINE", "true")
    os.environ.setdefault("YOLO_AUTOINSTALL", "false")
    os.environ.setdefault("YOLO_VERBOSE", "false")
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
