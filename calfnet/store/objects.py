"""The object store: the same few operations on a folder or an S3 bucket."""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import BinaryIO

from calfnet.environment import home
from calfnet.errors import CalfnetError
from calfnet.files import replacing
from calfnet.store.interface import LOCAL_BUCKET, Store
from calfnet.store.servers import recorded_server


class FolderStore(Store):
    shared = False

    def __init__(self, root: Path | str) -> None:
        self._root = Path(root)
        self.uri = str(root)

    def exists(self, key: str) -> bool:
        with self._explained():
            return self._path(key).is_file()

    def _keys_under(self, folder: str) -> dict[str, float]:
        found = {}
        for parent, _, names in os.walk(self._root / folder):
            for path in (Path(parent, name) for name in names if not fnmatch(name, ".*.draft")):
                with suppress(FileNotFoundError):  # Another process has deleted it.
                    found[path.relative_to(self._root).as_posix()] = path.stat().st_mtime
        return found

    def delete(self, keys: Iterable[str]) -> None:
        with self._explained():
            for key in keys:
                self._path(key).unlink(missing_ok=True)

    def _upload(self, key: str, opened: Callable[[], BinaryIO]) -> None:
        with (
            opened() as source,
            self._explained(),
            replacing(self._path(key)) as draft,
            draft.open("wb") as target,
        ):
            shutil.copyfileobj(source, target)

    def _download(self, key: str, target: BinaryIO) -> None:
        if not self.exists(key):
            raise self._missing(key)
        with self._explained(), self._path(key).open("rb") as source:
            shutil.copyfileobj(source, target)

    def _path(self, key: str) -> Path:
        return self._root / self._checked(key)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise CalfnetError(
                f"Cannot use the store {self.uri}: {error}. "
                "Set CALFNET_STORE to a folder that you can write, with room to spare."
            ) from error


def open_store(uri: str | None = None) -> Store:
    """The store at `uri`, else at CALFNET_STORE, else that of `calfnet up --s3`, else a folder."""
    default = f"s3://{LOCAL_BUCKET}/store" if recorded_server("s3") else str(home() / "store")
    uri = uri or os.environ.get("CALFNET_STORE") or default
    if uri.startswith("s3://"):
        from calfnet.store.s3 import S3Store

        return S3Store(uri)
    if "://" in uri:
        raise CalfnetError(f"The store {uri} is neither a folder nor s3://bucket/prefix.")
    return FolderStore(Path(uri).expanduser().resolve())
