"""Detectors as MLflow's logged models, which its registry makes versions of."""

import hashlib
import tempfile
from pathlib import Path
from typing import Any

WEIGHTS_FILE, ONNX_FILE = "weights.safetensors", "model.onnx"
# Where a logged model keeps those two.
FILES = "data/model"
MODEL_TAG = "calfnet.model"
"""On a run: the id of the logged model that it was judged as."""


def digest_of(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def log_model(client: Any, experiment_id: str, run_id: str, name: str, files: Path) -> Any:
    """Log the folder `model`, which holds both files. A run gets each export once."""
    from mlflow.entities import LoggedModelOutput

    from calfnet.store.packaging import package_model

    tags = {"calfnet.onnx": digest_of(files / ONNX_FILE)}
    same = client.search_logged_models(
        [experiment_id], f"tags.`calfnet.onnx` = '{tags['calfnet.onnx']}'"
    )
    model = next((each for each in same if each.source_run_id == run_id), None)
    if model is None:
        # MLflow refuses these characters in a model's name.
        label = name.translate(str.maketrans("./:%\"'", "______"))
        model = client.create_logged_model(experiment_id, label, run_id, tags)
    if model.status != "READY":
        with tempfile.TemporaryDirectory() as scratch:
            package_model(files, Path(scratch, "packaged"), tags)
            client.log_model_artifacts(model.model_id, str(Path(scratch, "packaged")))
        client.log_outputs(run_id, [LoggedModelOutput(model.model_id, 0)])
        client.finalize_logged_model(model.model_id, "READY")
    client.set_tag(run_id, MODEL_TAG, model.model_id)
    return model
