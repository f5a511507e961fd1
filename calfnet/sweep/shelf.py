"""Where in the store a sweep keeps weights, stage outputs, checkpoints and its own state."""

import hashlib
import json
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from calfnet.environment import home
from calfnet.errors import CalfnetError
from calfnet.files import replacing
from calfnet.models.detector import Detector
from calfnet.models.weights import load_detector, weights_file
from calfnet.progress import say
from calfnet.store.checkpoints import stored_checkpoints
from calfnet.store.objects import DamagedObjectError, MissingObjectError, Store
from calfnet.sweep.recipe import Resources
from calfnet.training.loop import Checkpoints, Metrics

FORMAT_VERSION = 1
DIGEST_BYTES = 32
# A checkpoint that nothing has written for this long belongs to an abandoned sweep.
CHECKPOINT_DAYS = 30
# Training waits this long for a checkpoint to be stored, and then goes on beside it.
UPLOAD_SECONDS = 10


@dataclass(frozen=True, kw_only=True)
class Output:
    """What a finished stage leaves."""

    weights: str
    """The SHA-256 of its weights file."""
    metrics: Metrics
    history: list[Metrics]
    scales: list[int]
    """A histogram of its BatchNorm scales, in hundredths."""


@dataclass(frozen=True)
class Shelf:
    """Weights go under their own digest, so two sweeps that compute one stage cannot mix them."""

    store: Store

    def add(self, detector: Detector) -> str:
        """Store a detector's weights file, and give its digest."""
        content = weights_file(detector)
        digest = hashlib.sha256(content).hexdigest()
        self.store.write(f"weights/{digest}.safetensors", content)
        return digest

    def path(self, digest: str) -> Path:
        """A weights file in this node's cache."""
        path = home() / "cache" / "weights" / digest / "weights.safetensors"
        if not path.exists() or hashlib.sha256(path.read_bytes()).hexdigest() != digest:
            content = self._weights(digest)
            with replacing(path) as draft:
                draft.write_bytes(content)
        return path

    def detector(self, digest: str) -> Detector:
        return load_detector(self.path(digest))

    def output(self, key: str) -> Output | None:
        """A stage's output, if it has been computed and the store holds it intact."""
        try:
            if fields := self.read(f"stages/{key}/output.json"):
                self._weights(fields["weights"])
                return Output(**fields)
        except MissingObjectError:
            pass
        except DamagedObjectError:
            say(f"The output of stage {key} is damaged, so the stage is computed again.")
        return None

    def finish(self, key: str, output: Output) -> None:
        """The first output stays: another sweep's later stages may already descend from it."""
        if not self.output(key):
            self.write(f"stages/{key}/output.json", asdict(output))
        self.drop_checkpoint(key)

    def checkpoints(self, key: str, seconds: float = Resources.checkpoint_seconds) -> Checkpoints:
        """A stage has one checkpoint, which starts with its own checksum."""
        return stored_checkpoints(self.store, key, seconds)

    def drop_checkpoint(self, key: str) -> None:
        self.store.delete([f"stages/{key}/checkpoint"])

    def drop_old_checkpoints(self) -> None:
        """Those of abandoned stages, and those that arrived after their stage had ended."""
        written, oldest = self.store.written_at("stages/"), time.time() - CHECKPOINT_DAYS * 86400
        self.store.delete(
            key
            for key in written
            if key.endswith("/checkpoint")
            and (written[key] < oldest or self.output(key.split("/")[1]))
        )

    def read(self, key: str) -> dict[str, Any] | None:
        """A JSON object that `write` stored, or none."""
        try:
            fields = json.loads(self.store.read(key))
            version, seal = fields.pop("format_version"), fields.pop("sha256", None)
        except MissingObjectError:
            return None
        except (ValueError, KeyError) as error:
            raise self._damaged(key) from error
        if version > FORMAT_VERSION:
            raise CalfnetError(
                f"{key} in {self.store.uri} has format version {version}, and this calfnet reads"
                f" up to {FORMAT_VERSION}. Upgrade calfnet."
            )
        if seal != _seal(fields):
            raise self._damaged(key)
        return fields

    def write(self, key: str, fields: dict[str, Any]) -> None:
        sealed = {"format_version": FORMAT_VERSION, "sha256": _seal(fields), **fields}
        self.store.write(key, json.dumps(sealed).encode())

    def _weights(self, digest: str) -> bytes:
        content = self.store.read(key := f"weights/{digest}.safetensors")
        if hashlib.sha256(content).hexdigest() != digest:
            raise self._damaged(key)
        return content

    def _damaged(self, key: str) -> DamagedObjectError:
        return DamagedObjectError(
            f"{key} in {self.store.uri} is damaged: its checksum differs. Delete it, and run the"
            " sweep again."
        )


def _seal(fields: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(fields).encode()).hexdigest()
