"""One command's training runs on this machine, which outlive an interruption or a full disk."""

import hashlib
from pathlib import Path

from calfnet.data.dataset import Dataset
from calfnet.environment import home
from calfnet.errors import CalfnetError
from calfnet.models.detector import Detector
from calfnet.models.weights import save_detector, weights_digest
from calfnet.progress import say
from calfnet.store.checkpoints import drop_checkpoint, stored_checkpoints
from calfnet.store.objects import FolderStore
from calfnet.training import loop
from calfnet.training.fine_tuning import fine_tune
from calfnet.training.progress import epoch_line
from calfnet.training.settings import Training
from calfnet.training.sparsity import Sparsity


class LocalRuns:
    """Keeps every run's checkpoint until the result has been written."""

    def __init__(self) -> None:
        self.store = FolderStore(home() / "cache" / "unfinished")
        self.keys: list[str] = []

    def named(self, name: str, start: Detector, dataset: Dataset, settings: Training) -> Detector:
        say(f"{name.capitalize()}, on {len(dataset.split('train'))} images:")
        return self.train(start, dataset, settings)

    def train(
        self,
        start: Detector,
        dataset: Dataset,
        settings: Training,
        sr: float = 0,
        is_cut: bool = False,
    ) -> Detector:
        run = dataset.version, weights_digest(start), settings, sr
        self.keys.append(hashlib.sha256(repr(run).encode()).hexdigest())
        return (fine_tune if is_cut else loop.train)(
            start,
            dataset,
            settings,
            sparsity=Sparsity(sr) if sr else None,
            checkpoints=stored_checkpoints(self.store, self.keys[-1]),
            report=lambda metrics: say(epoch_line(metrics, settings.epochs)),
        )

    def finish(self, detector: Detector, out: Path) -> None:
        """Write the result. If that fails, it goes to calfnet's home, and the error says where."""
        try:
            save_detector(detector, out)
        except OSError as error:
            message = f"{out} cannot be written: {error.strerror}. {_rescued(detector)}"
            raise CalfnetError(message) from error
        for key in self.keys:
            drop_checkpoint(self.store, key)


def _rescued(detector: Detector) -> str:
    path = home() / "rescued" / f"{weights_digest(detector)[:12]}.safetensors"
    try:
        save_detector(detector, path)
    except OSError:
        return "Make room, and the same command goes on from its last checkpoint."
    return f"The weights are safe in {path}: move that file."
