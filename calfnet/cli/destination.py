"""Whether a command may write where `--out` says."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import click

from calfnet.cli.own_files import foreign_file, remember
from calfnet.errors import CalfnetError


def check_output(out: Path, *inputs: str | Path | None, option: str = "--out") -> None:
    """Refuse now what would lose the work, or the user's own file, at the end.

    `out` is the very file or folder that the running command will write. It may replace only what
    that command wrote before, and none of `inputs`, of which those that are no path are ignored.
    """
    context = click.get_current_context(silent=True)
    command = (context and context.command.name) or ""
    read = list(_existing(inputs))
    try:
        if out.exists() and any(p.samefile(out) or out.resolve() in p.parents for p in read):
            raise CalfnetError(f"{option} {out} would overwrite a file that this command reads.")
        if file := foreign_file(out, command, read):
            what = "it" if file == out else file
            raise CalfnetError(
                f"{option} {out} already exists, and {what} is not this command's earlier output. "
                f"Choose another {option}, or delete {what} first."
            )
        out.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out if out.is_dir() else out.parent).close()
    except OSError as error:
        raise CalfnetError(f"{option} {out} cannot be written: {error.strerror}.") from error
    if context:
        context.call_on_close(lambda: remember(out, command))


def _existing(inputs: tuple[str | Path | None, ...]) -> Iterator[Path]:
    # Unlike Path's methods, these take any text: a name that is too long, or an unknown ~user.
    for name in (os.path.expanduser(name) for name in inputs if name):  # noqa: PTH111
        if os.path.exists(name):  # noqa: PTH110
            yield Path(name).resolve()
