"""Objects that show their own damage: JSON with a checksum, and files named after their digest."""

import hashlib
import json
from pathlib import Path
from typing import Any

from calfnet.errors import CalfnetError
from calfnet.files import replacing
from calfnet.store.interface import DamagedObjectError, MissingObjectError, Store


def write_json(store: Store, key: str, fields: dict[str, Any], version: int) -> None:
    sealed = {"format_version": version, "sha256": _digest(json.dumps(fields).encode()), **fields}
    store.write(key, json.dumps(sealed).encode())


def read_json(store: Store, key: str, newest: int) -> dict[str, Any] | None:
    """What `write_json` stored, in any format version up to `newest`, or none."""
    try:
        fields = json.loads(store.read(key))
        version, checksum = fields.pop("format_version"), fields.pop("sha256", None)
    except MissingObjectError:
        return None
    except (ValueError, KeyError) as error:
        raise _damaged(store, key) from error
    if version > newest:
        raise CalfnetError(
            f"{key} in {store.uri} has format version {version}, and this calfnet reads up to"
            f" {newest}. Upgrade calfnet."
        )
    if checksum != _digest(json.dumps(fields).encode()):
        raise _damaged(store, key)
    return fields


def add_file(store: Store, pattern: str, content: bytes) -> str:
    """Store `content` under `pattern`, with its digest in place of {}, and give the digest."""
    store.write(pattern.format(digest := _digest(content)), content)
    return digest


def read_file(store: Store, pattern: str, digest: str) -> bytes:
    if _digest(content := store.read(key := pattern.format(digest))) != digest:
        raise _damaged(store, key)
    return content


def local_copy(store: Store, pattern: str, digest: str, path: Path) -> Path:
    """Fetch the file to `path`, unless it is there and intact."""
    if not path.exists() or _digest(path.read_bytes()) != digest:
        content = read_file(store, pattern, digest)
        with replacing(path) as draft:
            draft.write_bytes(content)
    return path


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _damaged(store: Store, key: str) -> DamagedObjectError:
    return DamagedObjectError(
        f"{key} in {store.uri} is damaged: its checksum differs. Delete it, and run the sweep"
        " again."
    )
