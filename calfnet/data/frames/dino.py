"""DINO embeddings of whole frames."""

import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from calfnet.errors import CalfnetError
from calfnet.hardware import best_device, fastest_dtype

# DINO was trained on ImageNet's statistics.
MEAN, DEVIATION = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
PATCHES = 256  # As many as in the 224 x 224 crops that DINOv2 is evaluated on.


class Dino:
    """A DINO or DINOv2 model, from a local folder or the Hugging Face Hub."""

    def __init__(self, name: str) -> None:
        self._device = best_device()
        self._model = _load(name).to(self._device).eval()

    def input_size(self, width: int, height: int) -> tuple[int, int]:
        """Whole patches in the frame's own shape. A centre crop would hide the troughs."""
        patch, scale = self._model.config.patch_size, (PATCHES / (width * height)) ** 0.5
        return max(1, round(width * scale)) * patch, max(1, round(height * scale)) * patch

    @torch.inference_mode()
    def embed(self, images: Sequence[np.ndarray]) -> np.ndarray:
        """A unit vector for each RGB image of `input_size`: the class token."""
        batch = (torch.from_numpy(np.stack(images)) / 255 - MEAN) / DEVIATION
        options = (
            {"interpolate_pos_encoding": True} if self._model.config.model_type == "vit" else {}
        )
        batch, dtype = batch.permute(0, 3, 1, 2).to(self._device), fastest_dtype(self._device)
        with torch.autocast(self._device.type, dtype, enabled=dtype != torch.float32):
            tokens = self._model(batch, **options).last_hidden_state
        return torch.nn.functional.normalize(tokens[:, 0].float()).half().cpu().numpy()


@functools.lru_cache(1)
def _load(name: str) -> Any:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    import transformers

    transformers.logging.disable_progress_bar()
    load = functools.partial(
        transformers.AutoModel.from_pretrained, name, trust_remote_code=False, dtype=torch.float32
    )
    try:
        try:
            model = load(local_files_only=True)
        except OSError:
            if Path(name).exists():
                raise
            model = load()
    except (OSError, ValueError) as error:
        raise CalfnetError(
            f"Cannot load the embedding model {name}: {str(error).splitlines()[0]} "
            "Without a network, give --embedder a folder that holds the model."
        ) from error
    if not hasattr(model.config, "patch_size"):
        raise CalfnetError(
            f"{name} is a {model.config.model_type} model, not a vision transformer."
        )
    return model
