"""Where in the store a sweep keeps weights, stage outputs, checkpoints and its own state."""

import hashlib
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from calfnet.environment import home
from calfnet.errors import CalfnetError
from calfnet.files import replacing
from calfnet.models.detector import Detector
from calfnet.models.weights import load_detector, weights_file
from calfnet.progress import say
from calfnet.store.objects import MissingObjectError, Store
from calfnet.sweep.recipe import Resources
from calfnet.training.loop import Checkpoints, Metrics

FORMAT_VERSION = 1
DIGEST_BYTES = 32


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
        if not path.exists():
            key = f"weights/{digest}.safetensors"
            content = self.store.read(key)
            if hashlib.sha256(content).hexdigest() != digest:
                raise CalfnetError(
                    f"{key} in {self.store.uri} is damaged: its checksum differs. Delete it, and"
                    " run the sweep again to compute it anew."
                )
            with replacing(path) as draft:
                draft.write_bytes(content)
        return path

    def detector(self, digest: str) -> Detector:
        return load_detector(self.path(digest))

    def output(self, key: str) -> Output | None:
        """A stage's output, if it has been computed."""
        fields = self.read(f"stages/{key}/output.json")
        if fields and self.store.exists(f"weights/{fields['weights']}.safetensors"):
            return Output(**fields)
        return None

    def finish(self, key: str, output: Output) -> None:
        self.write(f"stages/{key}/output.json", asdict(output))
        self.drop_checkpoint(key)

    def checkpoints(self, key: str, seconds: float = Resources.checkpoint_seconds) -> Checkpoints:
        """A stage has one checkpoint, which starts with its own checksum."""

        def load() -> bytes | None:
            try:
                sealed = self.store.read(f"stages/{key}/checkpoint")
            except MissingObjectError:
                return None
            if hashlib.sha256(sealed[DIGEST_BYTES:]).digest() == sealed[:DIGEST_BYTES]:
                return sealed[DIGEST_BYTES:]
            say(f"The checkpoint of stage {key} is damaged, so the stage starts again.")
            return None

        def save(content: bytes) -> None:
            try:
                self.store.write(
                    f"stages/{key}/checkpoint", hashlib.sha256(content).digest() + content
                )
            except CalfnetError as error:
                say(f"Training goes on without this checkpoint: {error}")

        return Checkpoints(load=load, save=save, seconds=seconds)

    def drop_checkpoint(self, key: str) -> None:
        self.store.delete([f"stages/{key}/checkpoint"])

    def read(self, key: str) -> dict[str, Any] | None:
        """A JSON object that `write` stored, or none."""
        try:
            fields = json.loads(self.store.read(key))
        except MissingObjectError:
            return None
        except ValueError as error:
            raise CalfnetError(
                f"{key} in {self.store.uri} is damaged. Delete it, and run the sweep again."
            ) from error
        if (version := fields.pop("format_version")) > FORMAT_VERSION:
            raise CalfnetError(
                f"{key} in {self.store.uri} has format version {version}, and this calfnet reads"
                f" up to {FORMAT_VERSION}. Upgrade calfnet."
            )
        return fields

    def write(self, key: str, fields: dict[str, Any]) -> None:
        self.store.write(key, json.dumps({"format_version": FORMAT_VERSION, **fields}).encode())
