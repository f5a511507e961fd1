"""Zip files, unpacked once into the cache and within limits."""

import hashlib
import shutil
import zipfile
import zlib
from pathlib import Path, PureWindowsPath

from filelock import FileLock

from calfnet.environment import home
from calfnet.errors import CalfnetError
from calfnet.progress import progress

MAX_FILES = 1_000_000
MAX_EXPANSION = 100
SMALL_BYTES = 100_000_000  # Up to here any expansion is harmless.


def unpack(archive: Path) -> Path:
    """The folder that holds the content of `archive`."""
    try:
        with zipfile.ZipFile(archive, metadata_encoding="utf-8") as opened:
            members = [member for member in opened.infolist() if member.filename[-1:] not in "/\\"]
            size = _checked_size(archive, members)
            with archive.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256").hexdigest()[:16]
            folder = home() / "cache" / "archives" / digest
            folder.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(folder.with_suffix(".lock")):
                if not folder.exists():
                    if size > shutil.disk_usage(folder.parent).free:
                        raise CalfnetError(
                            f"{archive} unpacks to {size / 1e9:.1f} GB, more than is free in "
                            f"{folder.parent}. Free some space, or move CALFNET_HOME."
                        )
                    _extract(opened, members, folder)
            return folder
    except UnicodeDecodeError as error:
        raise CalfnetError(
            f"{archive}: its file names are not UTF-8. Unpack it and name the folder instead."
        ) from error
    # zipfile raises RuntimeError for a password and for a compression method that it lacks.
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OSError) as error:
        raise CalfnetError(f"{archive} cannot be unpacked: {error}") from error


def _checked_size(archive: Path, members: list[zipfile.ZipInfo]) -> int:
    """The unpacked bytes. zipfile never yields more than a member declares."""
    if len(members) > MAX_FILES:
        raise CalfnetError(f"{archive} holds {len(members):,} files; the limit is {MAX_FILES:,}.")
    size = sum(member.file_size for member in members)
    if size > max(SMALL_BYTES, MAX_EXPANSION * archive.stat().st_size):
        raise CalfnetError(
            f"{archive} expands to {size / 1e6:,.0f} MB, over the limit of {MAX_EXPANSION} times "
            "its size. If you trust it, unpack it and name the folder instead."
        )
    for member in members:
        path = PureWindowsPath(member.filename)
        if path.anchor or ".." in path.parts:
            raise CalfnetError(
                f"{archive}: {member.filename!r} points outside the archive's folder, "
                "so nothing was unpacked. Make the zip again from inside the dataset's folder."
            )
    return size


def _extract(opened: zipfile.ZipFile, members: list[zipfile.ZipInfo], folder: Path) -> None:
    partial = folder.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    for member in progress(members, "Unpacking"):
        target = partial.joinpath(*PureWindowsPath(member.filename).parts)
        target.parent.mkdir(parents=True, exist_ok=True)
        with opened.open(member) as source, target.open("xb") as sink:
            shutil.copyfileobj(source, sink)
    partial.rename(folder)
