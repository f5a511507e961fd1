"""The stage cache: the weights, exports, stage outputs and checkpoints in the store."""

import time
from dataclasses import asdict, dataclass
from pathlib import Path

from calfnet.environment import home
from calfnet.progress import say
from calfnet.store.checkpoints import drop_checkpoint
from calfnet.store.checksums import add_file, local_copy, read_file, read_json, write_json
from calfnet.store.interface import DamagedObjectError, MissingObjectError, Store
from calfnet.sweep.records import FORMAT_VERSION, Output, Sweep, read_sweep

WEIGHTS, EXPORTS = "weights/{}.safetensors", "exports/{}.onnx"
# A checkpoint that nothing has written for this long belongs to an abandoned stage.
CHECKPOINT_DAYS = 30


@dataclass(frozen=True)
class StageCache:
    """Files go under their own digest, so two sweeps that compute one stage cannot mix them."""

    store: Store

    def add_weights(self, content: bytes) -> str:
        return add_file(self.store, WEIGHTS, content)

    def add_export(self, content: bytes) -> str:
        return add_file(self.store, EXPORTS, content)

    def weights(self, digest: str) -> Path:
        path = home() / "cache" / "weights" / digest / "weights.safetensors"
        return local_copy(self.store, WEIGHTS, digest, path)

    def export(self, digest: str) -> Path:
        path = home() / "cache" / "weights" / digest / "model.onnx"
        return local_copy(self.store, EXPORTS, digest, path)

    def holds(self, weights: str, onnx: str) -> bool:
        """Whether the store has these files intact."""
        try:
            for pattern, digest in [(WEIGHTS, weights), *[(EXPORTS, onnx)] * bool(onnx)]:
                read_file(self.store, pattern, digest)
        except DamagedObjectError:
            say(f"A file of the model {weights[:12]} is damaged, so the stage is computed again.")
        except MissingObjectError:
            pass
        else:
            return True
        return False

    def output(self, key: str) -> Output | None:
        """A stage's output, if it has been computed and is intact."""
        output = self._stated(key)
        return output if output and self.holds(output.weights, output.onnx) else None

    def finish(self, key: str, output: Output) -> Output:
        """The first output stays: another sweep's later stages may already descend from it."""
        if not (first := self.output(key)):
            write_json(self.store, f"stages/{key}/output.json", asdict(output), FORMAT_VERSION)
        drop_checkpoint(self.store, key)
        return first or output

    def drop_old_checkpoints(self) -> None:
        """Those of abandoned stages, and those that arrived after their stage had ended."""
        written, oldest = self.store.written_at("stages/"), time.time() - CHECKPOINT_DAYS * 86400
        self.store.delete(
            key
            for key in written
            if key.endswith("/checkpoint")
            and (written[key] < oldest or self.output(key.split("/")[1]))
        )

    def release(self, sweep_key: str) -> int:
        """Delete a sweep's record, and what it computed that no other needs. Counts the objects."""
        keys = [Path(key).stem for key in self.store.keys("sweeps/")]
        sweeps = {key: found for key in keys if (found := read_sweep(self.store, key))}
        held = self.store.keys("stages/")
        outputs = {
            key: each for key in {k.split("/")[1] for k in held} if (each := self._stated(key))
        }

        def needs(each: Sweep) -> set[str]:
            stages = {key for trial in each.trials for key in trial.stages}
            models = {trial.weights for trial in each.trials if not trial.stages}
            stages |= {key for key, output in outputs.items() if output.weights in models}
            made = [outputs[key] for key in stages & outputs.keys()]
            exports = [*(output.onnx for output in made), *(trial.onnx for trial in each.trials)]
            return (
                {key for key in held if key.split("/")[1] in stages}
                | {WEIGHTS.format(digest) for digest in [*each.starts, *(o.weights for o in made)]}
                | {EXPORTS.format(digest) for digest in exports if digest}
            )

        going = needs(sweeps.pop(sweep_key)) if sweep_key in sweeps else set()
        going = going.difference(*map(needs, sweeps.values())) | {f"sweeps/{sweep_key}.json"}
        self.store.delete(going)
        return len(going)

    def _stated(self, key: str) -> Output | None:
        try:
            fields = read_json(self.store, f"stages/{key}/output.json", FORMAT_VERSION)
        except DamagedObjectError:
            say(f"The output of stage {key} is damaged, so the stage is computed again.")
            return None
        return Output(**fields) if fields else None
