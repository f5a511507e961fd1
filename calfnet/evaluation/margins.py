"""The one rule for "accurate enough", which a sweep and a promotion both apply."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from calfnet.errors import check_ranges

if TYPE_CHECKING:
    from calfnet.data.dataset import Dataset, Split
    from calfnet.evaluation.predictor import Predictor


@dataclass(frozen=True, kw_only=True)
class Margins:
    """How far a model's validation scores may fall below those of its baseline."""

    max_drop: float = 0.01
    """Of mAP50. mAP50-95 may fall twice as far."""
    max_class_drop: float = 0.10
    max_slice_drop: float = 0.03
    min_slice_images: int = 50
    """Smaller slices are too noisy to judge."""

    def __post_init__(self) -> None:
        check_ranges(self, 0, 1, "max_drop", "max_class_drop", "max_slice_drop")

    def floors(self, baseline: Mapping[str, float]) -> dict[str, float]:
        """The least that a model may score, for each of the baseline's scores that is judged."""
        allowed = {"val_map50": self.max_drop, "val_map50_95": 2 * self.max_drop}
        for name, value in baseline.items():
            kind, _, part = name.partition("/")
            if kind == "val_map50" and part.startswith("class/"):
                allowed[name] = self.max_class_drop
            elif kind == "val_images" and value >= self.min_slice_images:
                allowed[f"val_map50/{part}"] = self.max_slice_drop
        return {name: baseline[name] - margin for name, margin in allowed.items()}

    def shortfalls(
        self, model: Mapping[str, float], baseline: Mapping[str, float]
    ) -> dict[str, float]:
        """By how much each of the model's scores misses its margin, the worst first."""
        floors = self.floors(baseline)
        misses = {name: floors[name] - model[name] for name in floors if name in model}
        return {n: misses[n] for n in sorted(misses, key=lambda n: -misses[n]) if misses[n] > 0}


def flat_scores(predictor: "Predictor", dataset: "Dataset", split: "Split") -> dict[str, float]:
    """Scores named like `val_map50`, `val_map50/class/lying` and `val_map50/lighting/night`."""
    from calfnet.evaluation.accuracy import match, score, slices

    matches = match(predictor, dataset.split(split), dataset.classes)
    scores, keys = score(matches, dataset.classes), class_keys(dataset.classes)
    names = ("map50", "map50_95", "precision", "recall", "threshold")
    flat = {name: getattr(scores, name) for name in names}
    flat |= {f"map50/class/{keys[name]}": each.map50 for name, each in scores.classes.items()}
    parts = slices(matches)
    safe = class_keys([name.partition("/")[2] for name in parts if name.startswith("camera/")])
    for name, part in parts.items():
        kind, _, own = name.partition("/")
        name = f"camera/{safe[own]}" if kind == "camera" else name
        flat |= {f"map50/{name}": score(part, dataset.classes).map50, f"images/{name}": len(part)}
    return {f"{split}_{name}": value for name, value in flat.items()}


def class_keys(classes: Sequence[str]) -> dict[str, str]:
    """Each class's name in the few characters that MLflow allows a metric, and still distinct."""
    keys = [re.sub(r"[^\w -]", "_", name)[:100] for name in classes]
    return {
        name: f"{key}.{label}" if keys.count(key) > 1 or not key else key
        for label, (name, key) in enumerate(zip(classes, keys, strict=True))
    }


def in_words(name: str, model: Mapping[str, float], baseline: Mapping[str, float]) -> str:
    """One of `flat_scores`, beside the baseline's."""
    _, kind, part = [*name.split("/", 2), "", ""][:3]
    what = "mAP50-95" if name == "val_map50_95" else "mAP50"
    where = {"": "", "class": f" for {part}", "camera": f" on camera {part}"}.get(
        kind, f" with {part} {kind}"
    )
    return f"{what}{where} {model[name]:.3f} against {baseline[name]:.3f}"
