"""A registered model's own code: image files in, named boxes out.

It is copied into each model, after `letterbox` and `suppression`, and runs where calfnet is not
installed. So it may import nothing else of calfnet's, and no PyTorch.
"""

import ast
import base64
import os
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pandas as pd

from calfnet.data.letterbox import letterbox, placement
from calfnet.evaluation.suppression import candidates_in, detections

COLUMNS = {
    "image": "int64",
    "name": "str",
    **dict.fromkeys(["confidence", "left", "top", "right", "bottom"], "float64"),
}


class ServedDetector:
    def __init__(self, path: Path) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # It is read at the import.
        import onnxruntime

        self._session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        description = self._session.get_modelmeta().custom_metadata_map
        self._names = ast.literal_eval(description["names"])
        self._shape = tuple(ast.literal_eval(description["imgsz"]))

    def predict(self, model_input: pd.DataFrame, params: dict[str, Any]) -> pd.DataFrame:
        """One row a box, in its image's pixels. `image` is the image's place in the input."""
        rows = [
            (index, *box)
            for index, file in enumerate(model_input["image"])
            for box in self._detect(file, params["confidence"], params["iou"])
        ]
        return pd.DataFrame(rows, columns=list(COLUMNS)).astype(COLUMNS)

    def _detect(self, file: bytes | str, confidence: float, iou: float) -> list[tuple[Any, ...]]:
        file = base64.b64decode(file) if isinstance(file, str) else file  # JSON has no bytes.
        image = cv2.imdecode(np.frombuffer(file, np.uint8), cv2.IMREAD_COLOR_RGB)
        if image is None:
            raise ValueError("`image` must hold an image file, as bytes or as base64.")
        frame = letterbox(image, self._shape, max(self._shape))
        (output,) = self._session.run(None, {"images": cv2.dnn.blobFromImage(frame, 1 / 255)})
        rows = detections(candidates_in(output[0], confidence), confidence, iou)
        boxes = placement(image.shape[:2], self._shape, max(self._shape)).to_image(rows[:, :4])
        return [
            (self._names[int(label)], score, *box)
            for box, (score, label) in zip(boxes, rows[:, 4:], strict=True)
        ]


def _load_pyfunc(folder: str) -> ServedDetector:
    """MLflow's entry point."""
    return ServedDetector(Path(folder, "model.onnx"))
