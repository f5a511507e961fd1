"""Models of the transformers library, from a folder or the Hugging Face Hub."""

import functools
import os
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch

from calfnet.errors import CalfnetError
from calfnet.hardware import best_device

# For detectors that take any size. It is the least that DETR trained at, and twice as fast as 800.
SHORTER_SIDE = 480
DETECTOR = "AutoModelForObjectDetection"


def is_hub_model(name: str) -> bool:
    path = Path(name).expanduser()
    if path.exists():
        return (path / "config.json").exists()
    is_file = name.endswith((".safetensors", ".pt", ".onnx", ".engine", "_model"))
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)) and not is_file


def hub_identity(name: str) -> tuple[str, str]:
    """The name as any node opens it, and a text that changes with a folder's files."""
    if not (folder := Path(name).expanduser().resolve()).is_dir():
        return name, f"{name} []"
    files = [(f.name, f.stat().st_size, f.stat().st_mtime) for f in sorted(folder.glob("*"))]
    return str(folder), f"{folder} {files}"


@functools.lru_cache(4)
def pretrained(kind: str, name: str) -> Any:
    """`transformers.KIND.from_pretrained`, which goes online only for what it has not cached."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    import transformers

    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    options: dict[str, Any] = {"dtype": torch.float32} if "Model" in kind else {}
    options |= {"output_loading_info": True} if kind == DETECTOR else {}
    load = functools.partial(
        getattr(transformers, kind).from_pretrained, name, trust_remote_code=False, **options
    )
    try:
        try:
            return load(local_files_only=True)
        except OSError:
            if Path(name).exists():
                raise
            return load()
    except (OSError, ValueError) as error:
        raise CalfnetError(
            f"Cannot load the model {name}: {str(error).splitlines()[0]} "
            "Without a network, name a folder that holds the model."
        ) from error


def hub_classes(name: str) -> list[str]:
    labels = pretrained("AutoConfig", name).id2label
    return [labels[index] for index in range(len(labels))]


@torch.inference_mode()
def hub_candidates(name: str, image: np.ndarray) -> np.ndarray:
    """For each of a detector's queries, left, top, right and bottom, then each class's score."""
    model, loaded = pretrained(DETECTOR, name)
    if missing := sorted(loaded["missing_keys"]):  # They would be random, and so would its boxes.
        raise CalfnetError(f"{name} is no trained detector: it lacks the weights {missing[0]}.")
    model = model.to(best_device(), memory_format=torch.channels_last).eval()
    processor = pretrained("AutoImageProcessor", name)
    size = {"shortest_edge": SHORTER_SIDE, "longest_edge": processor.size.get("longest_edge")}
    options = {"size": size} if size["longest_edge"] else {}
    outputs = model(**processor(images=[image], return_tensors="pt", **options).to(model.device))
    logits, count = outputs.logits[0], model.config.num_labels
    # DETR and YOLOS have one more class, for no object. Later detectors score each class alone.
    scores = logits.softmax(1)[:, :count] if logits.shape[1] > count else logits.sigmoid()
    centres, sizes = outputs.pred_boxes[0].split(2, 1)
    corners = torch.cat([centres - sizes / 2, centres + sizes / 2], 1).clamp(0, 1).cpu().numpy()
    return np.hstack([corners * (image.shape[1::-1] * 2), scores.cpu().numpy()])
