"""The one checkpoint of an unfinished training run, in a store. It starts with its checksum."""

import hashlib
import threading

from calfnet.errors import CalfnetError
from calfnet.progress import say
from calfnet.store.interface import DamagedObjectError, MissingObjectError, Store
from calfnet.training.loop import Checkpoints

DIGEST_BYTES = 32
# Training waits this long for a checkpoint to be stored, and then goes on beside it.
UPLOAD_SECONDS = 10


def stored_checkpoints(store: Store, key: str, seconds: float = 60) -> Checkpoints:
    """`key` is a hash of all that determines the run."""
    uploading = threading.Lock()

    def load() -> bytes | None:
        try:
            sealed = store.read(_object(key))
        except MissingObjectError:
            return None
        except DamagedObjectError:
            sealed = b""
        if hashlib.sha256(sealed[DIGEST_BYTES:]).digest() == sealed[:DIGEST_BYTES]:
            return sealed[DIGEST_BYTES:]
        say(f"The checkpoint of stage {key} is damaged, so the stage starts again.")
        return None

    def upload(content: bytes) -> None:
        try:
            store.write(_object(key), hashlib.sha256(content).digest() + content)
        except CalfnetError as error:
            say(f"Training goes on without this checkpoint: {error}")
        finally:
            uploading.release()

    def save(content: bytes) -> None:
        if uploading.acquire(blocking=False):
            thread = threading.Thread(target=upload, args=[content], daemon=True)
            thread.start()
            thread.join(UPLOAD_SECONDS)

    return Checkpoints(load=load, save=save, seconds=seconds)


def drop_checkpoint(store: Store, key: str) -> None:
    store.delete([_object(key)])


def _object(key: str) -> str:
    return f"stages/{key}/checkpoint"
