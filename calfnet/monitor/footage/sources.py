"""What the user names: files, folders and streams."""

import hashlib
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from calfnet.data.formats.folder import normal
from calfnet.data.video.files import video_files
from calfnet.errors import CalfnetError
from calfnet.monitor.footage.watch import ANNOTATED
from calfnet.monitor.reports.pictures import EVENTS
from calfnet.monitor.storage.database import DATABASE

# Some cameras take their password in the path or the query.
PASSWORD_FIELD = re.compile(r"(pass\w*|pwd|token)=.*?(?=[&;]|_channel=|$)", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class Stream:
    url: str = field(repr=False)
    """With its password. It goes to the decoder and nowhere else."""
    name: str
    key: str
    """What the database knows the camera by."""
    login: str = field(repr=False)
    """The same for streams that one recorder gives to one user."""


class File(NamedTuple):
    path: Path
    name: str
    """Of its camera, if the user gave one."""


def sources_of(argument: str) -> list[File] | list[Stream]:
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
    return [File(path.resolve(), name) for path in paths]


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
    url = f"{scheme.lower()}://{rest}"
    return Stream(url=url, name=name or host[0], key=key, login=f"{login}@{host[0]}")


def _is_result(path: Path, source: str) -> bool:
    """Whether it is a clip that an earlier run wrote below the folder of videos."""
    made = path.parent.name in (EVENTS, ANNOTATED) and (path.parent.parent / DATABASE).exists()
    return made and path != Path(source)
