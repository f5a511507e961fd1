"""What the user names: files, folders and streams, with their cameras and starting times."""

import hashlib
import re
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from calfnet.data.formats.folder import normal
from calfnet.data.video.files import video_files
from calfnet.errors import CalfnetError
from calfnet.monitor.ledger import LEDGER
from calfnet.monitor.watch import ANNOTATED, EVENTS

_DATE = r"(20\d\d)[-_./]?(0[1-9]|1[0-2])[-_./]?(0[1-9]|[12]\d|3[01])"
_TIME = r"([01]\d|2[0-3])[-_.:h/]?([0-5]\d)[-_.:m]?([0-5]\d)"
# A start may be followed by an end, with or without its date.
MOMENT = re.compile(
    rf"(?<!\d){_DATE}[-_ T/]{{0,3}}{_TIME}s?(Z)?(?:\d{{3}})?(?!\d)"
    rf"(?:[-_ ~]{{1,3}}(?:{_DATE}[-_ T]?)?{_TIME}(?!\d))?"
)
DATED_FOLDERS = re.compile(rf"(/{_DATE}|/20\d\d([-_.]?[01]\d)?)(?=/)")
# Some cameras take their password in the path or the query.
PASSWORD_FIELD = re.compile(r"(pass\w*|pwd|token)=.*?(?=[&;]|_channel=|$)", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class Stream:
    url: str = field(repr=False)
    """With its password. It goes to the decoder and nowhere else."""
    name: str
    key: str
    """What the ledger knows the camera by."""


class File(NamedTuple):
    path: Path
    name: str
    key: str
    start: float | None


def sources_of(argument: str, start: datetime | None = None) -> list[File] | list[Stream]:
    """`argument` is a file, a folder or an RTSP address, perhaps after `NAME=`."""
    try:
        is_path = Path(argument).exists()
    except OSError:
        is_path = False
    named = None if is_path else re.fullmatch(r"([^=:/@]+)=(.+)", argument, re.DOTALL)
    name, source = (normal(named[1]), named[2]) if named else ("", argument)
    if re.match("rtsps?://", source, re.IGNORECASE):
        return [_stream(source, name)]
    if not is_path and re.search(r"://|:.*@|^rtsp", source, re.DOTALL | re.IGNORECASE):
        # It may hold a password, so it is not repeated.
        raise CalfnetError("a source is neither a file nor an address that starts with rtsp://.")
    paths = [
        path for path in video_files(Path(source).expanduser()) if not _is_result(path, source)
    ]
    if not paths:
        raise CalfnetError(f"{source} holds no video files.")
    return [_file(path.resolve(), name, start) for path in paths]


def _stream(url: str, name: str) -> Stream:
    scheme, _, rest = url.partition("://")
    login, at, place = PASSWORD_FIELD.sub("", rest).rpartition("@")
    if at and rest.startswith(login):  # A password is typed as it is, with any / or # in it.
        rest = quote(login, safe="%:") + rest[len(login) :]
    # A path can be a secret too, so only the host is shown.
    host = re.match(r"(\[[\da-f:]+\]|[\w.-]+)(:\d+)?(?=[/?]|$)", place, re.IGNORECASE)
    if host is None:
        raise CalfnetError("an address is not of the form rtsp://user:password@host:port/path.")
    key = f"named {name}" if name else hashlib.sha256(normal(place).encode()).hexdigest()
    return Stream(url=f"{scheme.lower()}://{rest}", name=name or host[0], key=key)


def _is_result(path: Path, source: str) -> bool:
    """Whether it is a clip that an earlier run wrote below the folder of videos."""
    made = path.parent.name in (EVENTS, ANNOTATED) and (path.parent.parent / LEDGER).exists()
    return made and path != Path(source)


def _file(path: Path, name: str, start: datetime | None) -> File:
    """Files are one camera's if their paths differ in dates and times alone."""
    text = normal(path.with_suffix("").as_posix())
    moment = MOMENT.search(text, max(0, text.rfind("/"))) or MOMENT.search(text)
    # A time in a folder's name is no start of each file in it.
    if moment and "/" not in text[moment.end() :] and (stated := _datetime(moment)):
        start, text = start or stated, text[: moment.start()] + text[moment.end() :]
    if start is None:
        return File(path, name or normal(path.stem), normal(str(path)), None)
    key = DATED_FOLDERS.sub("", text)
    folder, stem = (part.strip("-_. ") for part in key.split("/")[-2:])
    if name:
        return File(path, name, f"named {name}", start.timestamp())
    return File(path, stem or folder or "camera", key, start.timestamp())


def _datetime(moment: re.Match[str]) -> datetime | None:
    try:
        return datetime.fromisoformat("{}{}{}T{}{}{}{}".format(*moment.groups("")[:7]))
    except ValueError:
        return None
