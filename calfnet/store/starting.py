"""The models that a run starts from and learns from, given the names on its command line."""

from collections.abc import Sequence
from dataclasses import replace

from calfnet.errors import CalfnetError
from calfnet.labelling.hub import is_hub_model
from calfnet.labelling.teacher import Teacher, open_teacher
from calfnet.models.architectures import is_architecture
from calfnet.models.detector import Detector, new_detector
from calfnet.models.pretrained import in_class_order, transfer
from calfnet.models.weights import load_detector
from calfnet.progress import say
from calfnet.store.registry import resolve_model


def starting_model(
    model: str, weights: str | None, classes: Sequence[str], imgsz: int | None, seed: int
) -> Detector:
    """A trained model, or an architecture with random weights under what fits of `weights`."""
    if is_architecture(model):
        detector = new_detector(model, classes, seed=seed)
    elif weights:
        raise CalfnetError(f"--weights goes with an architecture's name, but {model} is a model.")
    else:
        detector = in_class_order(load_detector(resolve_model(model)), classes)
    if weights:
        detector, share = transfer(load_detector(resolve_model(weights)), detector)
        if share < 0.01:
            raise CalfnetError(f"nothing in {weights} fits {model}. Name its own architecture.")
        say(f"Transferred {share:.1%} of {model}'s parameters from {weights}.")
    return detector if imgsz is None else replace(detector, imgsz=imgsz)


def named_teacher(name: str | None, choice: Sequence[str], wanted: Sequence[str]) -> Teacher | None:
    if not name:
        if choice:
            raise CalfnetError("--class chooses among a detector's classes, but none is named.")
        return None
    return open_teacher(name if is_hub_model(name) else resolve_model(name), choice, wanted)
