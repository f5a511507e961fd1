"""What a folder and a bucket of S3 both offer as a store."""

import random
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from typing import BinaryIO

from calfnet.errors import CalfnetError
from calfnet.files import replacing

LOCAL_BUCKET = "calfnet-up"
"""The bucket of `calfnet up --s3`."""
STALE_LOCK_SECONDS = 60


class MissingObjectError(CalfnetError):
    """The store holds nothing under a key."""


class DamagedObjectError(CalfnetError):
    """An object does not match its checksum."""


class Store(ABC):
    """Objects under keys such as `a/b.json`. Writes are atomic, and threads may share a store."""

    uri: str
    shared: bool
    """Whether other machines see the same objects."""
    _has_answered = False

    def __reduce__(self) -> tuple[object, tuple[str], dict[str, bool]]:
        """No credentials travel to a worker, which finds its own."""
        return type(self), (self.uri,), {"_has_answered": self._has_answered}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Store) and other.uri == self.uri

    def __hash__(self) -> int:
        return hash(self.uri)

    def check(self) -> None:
        """Write, read and delete an object, to fail before the work rather than after it."""
        key = f"check-{uuid.uuid4().hex}"
        self.write(key, b"calfnet")
        self.read(key)
        self.delete([key])

    @contextmanager
    def locked(self, name: str) -> Iterator[None]:
        """Exclude other holders of `name`, on any machine, for a few requests.

        Each writes a claim and goes ahead if it then sees no other. Conditional writes would do,
        but some S3 servers ignore them. A claim that a crash left behind expires.
        """
        folder = f"locks/{name}/"
        own = f"{folder}{uuid.uuid4().hex}"
        while True:
            self.write(own, b"claim")
            try:
                claims = self.written_at(folder)
                oldest = claims.pop(own) - STALE_LOCK_SECONDS
                if all(written < oldest for written in claims.values()):
                    yield
                    return
            finally:
                self.delete([own])
            time.sleep(random.uniform(0.02, 0.5))

    def put(self, key: str, path: Path) -> None:
        self._upload(key, lambda: Path(path).open("rb"))  # noqa: SIM115

    def write(self, key: str, content: bytes) -> None:
        self._upload(key, lambda: BytesIO(content))

    def get(self, key: str, path: Path) -> None:
        with replacing(Path(path)) as draft, draft.open("wb") as target:
            self._download(key, target)

    def read(self, key: str) -> bytes:
        content = BytesIO()
        self._download(key, content)
        return content.getvalue()

    def keys(self, prefix: str = "") -> list[str]:
        """All keys that start with `prefix`, sorted."""
        return sorted(self.written_at(prefix))

    def written_at(self, prefix: str) -> dict[str, float]:
        """When each key that starts with `prefix` was last written, in seconds since 1970."""
        # SeaweedFS drops keys between pages unless it is asked for a whole folder.
        folder = prefix.rpartition("/")[0]
        found = self._keys_under(f"{self._checked(folder)}/" if folder else "")
        return {key: when for key, when in found.items() if key.startswith(prefix)}

    @abstractmethod
    def exists(self, key: str) -> bool: ...

    @abstractmethod
    def delete(self, keys: Iterable[str]) -> None:
        """Remove those of `keys` that exist."""

    @abstractmethod
    def _keys_under(self, folder: str) -> dict[str, float]: ...

    @abstractmethod
    def _upload(self, key: str, opened: Callable[[], BinaryIO]) -> None: ...

    @abstractmethod
    def _download(self, key: str, target: BinaryIO) -> None: ...

    def _missing(self, key: str) -> MissingObjectError:
        return MissingObjectError(f"The store {self.uri} has no object {key}.")

    @staticmethod
    def _checked(key: str) -> str:
        if {"", ".", ".."} & set(key.split("/")):
            raise CalfnetError(f"{key!r} cannot name an object: a part of it is empty, . or ..")
        return key
