"""The weights file: safetensors, with a description of the network in its metadata."""

import hashlib
import json
from pathlib import Path

import safetensors
import safetensors.torch
from torch import nn

from calfnet.errors import CalfnetError
from calfnet.files import replacing
from calfnet.models.architectures import build_network
from calfnet.models.blocks import load_resized
from calfnet.models.checkpoint import read_ultralytics
from calfnet.models.detector import Detector
from calfnet.models.record import TrainingRecord

FORMAT_VERSION = 2


def save_detector(detector: Detector, path: str | Path) -> None:
    """Write the weights file. A reader never sees half of one."""
    with replacing(Path(path)) as draft:
        draft.write_bytes(weights_file(detector))


def weights_file(detector: Detector) -> bytes:
    """The file's content, which is the same for the same detector."""
    network = detector.network
    description = {
        "format_version": FORMAT_VERSION,
        "architecture": detector.architecture,
        "blueprint": network.yaml,
        "widths": widths_of(network),
        "classes": detector.classes,
        "imgsz": detector.imgsz,
        "synthetic": detector.synthetic,
        "trained_on": detector.record.as_json(),
    }
    tensors = {key: value.contiguous() for key, value in network.state_dict().items()}
    metadata = {"calfnet": json.dumps(description, sort_keys=True)}
    return safetensors.torch.save(tensors, metadata)


def weights_digest(detector: Detector) -> str:
    """The SHA-256 of its weights file."""
    return hashlib.sha256(weights_file(detector)).hexdigest()


def load_detector(path: str | Path) -> Detector:
    """Open a calfnet weights file or an Ultralytics `.pt`, whatever the file is called."""
    if not (path := Path(path)).is_file():
        raise CalfnetError(
            f"{path}: no such file. calfnet downloads no weights: give a file's path."
        )
    with path.open("rb") as file:
        if file.read(4) == b"PK\x03\x04":
            return read_ultralytics(path)
    try:
        with safetensors.safe_open(path, "pt") as file:
            description = json.loads((file.metadata() or {})["calfnet"])
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, KeyError) as error:
        raise CalfnetError(
            f"{path} is not a whole calfnet weights file or Ultralytics .pt ({error})."
        ) from error
    if description["format_version"] > FORMAT_VERSION:
        raise CalfnetError(
            f"{path} has format version {description['format_version']}, and this calfnet reads"
            f" up to {FORMAT_VERSION}. Upgrade calfnet."
        )
    network = build_network(description["blueprint"], len(description["classes"]))
    load_resized(network, tensors)
    return Detector(
        network=network,
        architecture=description["architecture"],
        classes=tuple(description["classes"]),
        imgsz=description["imgsz"],
        synthetic=description["synthetic"],
        record=TrainingRecord.from_json(description.get("trained_on")),
    )


def widths_of(network: nn.Module) -> dict[str, int]:
    """The output channels of each convolution, by name."""
    return {
        name: layer.out_channels
        for name, layer in network.named_modules()
        if isinstance(layer, nn.Conv2d)
    }
