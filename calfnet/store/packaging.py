"""A checked ONNX export and its weights file as an MLflow model."""

import hashlib
import inspect
import re
import warnings
from importlib.metadata import version
from pathlib import Path

import mlflow.pyfunc
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema

from calfnet.data import letterbox
from calfnet.deploy import served
from calfnet.evaluation import suppression
from calfnet.evaluation.suppression import NMS_IOU

REQUIREMENTS = ["mlflow", "numpy", "onnxruntime", "opencv-python-headless", "pandas"]
TYPES = {"int64": "long", "str": "string", "float64": "double"}


def package_model(files: Path, out: Path, metadata: dict[str, str]) -> None:
    """Write the model at `out`. The folder `files` holds model.onnx, and is copied under data/."""
    source = "\n\n".join(map(inspect.getsource, (letterbox, suppression, served)))
    source = re.sub(r"from calfnet\S* import .*\n", "", source)
    # Models of two releases can then be loaded into one process.
    module = files.with_name(f"detector_{hashlib.sha256(source.encode()).hexdigest()[:12]}.py")
    module.write_text(source, encoding="utf-8")
    signature = ModelSignature(
        Schema([ColSpec("string", "image")]),
        Schema([ColSpec(TYPES[kind], name) for name, kind in served.COLUMNS.items()]),
        ParamSchema([ParamSpec("confidence", "double", 0.25), ParamSpec("iou", "double", NMS_IOU)]),
    )
    with warnings.catch_warnings(action="ignore"):  # It asks for an example, to infer the above.
        mlflow.pyfunc.save_model(
            str(out),
            loader_module=module.stem,
            code_paths=[str(module)],
            data_path=str(files),
            signature=signature,
            pip_requirements=[f"{name}=={version(name)}" for name in REQUIREMENTS],
            metadata=metadata,
        )
