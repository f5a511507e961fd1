"""DINO embeddings of whole frames."""

from collections.abc import Sequence

import numpy as np
import torch

from calfnet.errors import CalfnetError
from calfnet.hardware import best_device, fastest_dtype
from calfnet.labelling.hub import pretrained

# DINO was trained on ImageNet's statistics.
MEAN, DEVIATION = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
PATCHES = 256  # As many as in the 224 x 224 crops that DINOv2 is evaluated on.


class Dino:
    """A DINO or DINOv2 model, from a local folder or the Hugging Face Hub."""

    def __init__(self, name: str) -> None:
        self._device = best_device()
        self._model = pretrained("AutoModel", name).to(self._device).eval()
        if not hasattr(config := self._model.config, "patch_size"):
            raise CalfnetError(f"{name} is a {config.model_type} model, not a vision transformer.")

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
