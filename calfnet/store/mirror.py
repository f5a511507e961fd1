"""A label export that lies in S3, as local files."""

import hashlib
from pathlib import Path

from calfnet.data.formats.folder import list_files
from calfnet.data.threads import in_threads
from calfnet.environment import home
from calfnet.errors import CalfnetError
from calfnet.store.objects import open_store


def mirror(address: str) -> Path:
    """An up-to-date copy of a zip, a prefix, or the prefix of a data.yaml.

    Files are replaced one by one, so a command that is reading an earlier copy goes on working.
    """
    parent, _, name = address.rstrip("/").rpartition("/")
    suffix = Path(name).suffix.lower()
    prefix = parent if suffix in (".yaml", ".yml") else f"{parent}/{name}"
    folder = home() / "cache" / "mirrors" / hashlib.sha256(prefix.encode()).hexdigest()[:16]
    if suffix == ".zip":
        open_store(parent).get(name, folder / name)
        return folder / name
    store = open_store(prefix)
    keys = [key for key in store.keys("") if not key.endswith("/")]
    if not keys:
        raise CalfnetError(f"{address} holds no objects. Check the bucket and the prefix.")
    if outside := [key for key in keys if {"", ".."} & set(key.split("/"))]:
        raise CalfnetError(f"{address}: the key {outside[0]!r} cannot be a file's name. Rename it.")
    in_threads(lambda key: store.get(key, folder / key), keys, "Downloading")
    for stale in set(list_files(folder)) - {folder / key for key in keys}:
        stale.unlink(missing_ok=True)
    return folder / name if prefix == parent else folder
