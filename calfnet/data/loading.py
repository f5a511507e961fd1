"""A dataset straight from the user's files, which keeps its split from one use to the next."""

import hashlib
import json
import os
from pathlib import Path

from calfnet.data.checks.checking import Choices, check_dataset
from calfnet.data.dataset import Dataset, Split
from calfnet.data.splitting.splits import split_record
from calfnet.environment import home
from calfnet.errors import CalfnetError
from calfnet.files import replacing

DEMO_DATA = "synthetic:pen"
"""What --data calls the stills of the synthetic pen."""


def load_dataset(source: Path, whole: bool = False) -> Dataset:
    """A folder, zip or data.yaml as a dataset that can be trusted. Says what it mended."""
    if whole:
        return check_dataset([source], Choices(whole=True), {}).trusted()
    record = remembered_split(source)
    dataset = check_dataset([source], Choices(), record).trusted()
    require_held_out(dataset)
    if (grown := record | split_record(dataset)) != record:
        with replacing(_record_file(source)) as draft:
            draft.write_text(json.dumps(grown))
    return dataset


def require_held_out(dataset: Dataset) -> None:
    """Model-labelled images alone can be trained on, although nothing then gives a score."""
    if not any(sample.split != "train" or sample.model_labelled for sample in dataset.samples):
        raise CalfnetError(
            f"The dataset's {len(dataset.samples)} images are too few, or too much alike, to hold "
            "any out for validation without a leak. Add frames from other times or recordings."
        )


def remembered_split(source: Path) -> dict[str, Split]:
    """The `split_record` of all that this machine has loaded from `source`."""
    file = _record_file(source)
    return json.loads(file.read_text()) if file.exists() else {}


def _record_file(source: Path) -> Path:
    place = source.resolve()
    place = place.parent if place.suffix.lower() in (".yaml", ".yml") else place
    return home() / "splits" / f"{hashlib.sha256(os.fsencode(place)).hexdigest()[:16]}.json"
