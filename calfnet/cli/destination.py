"""Whether a command may write where `--out` says."""

import tempfile
from pathlib import Path

from calfnet.errors import CalfnetError


def check_output(out: Path, *inputs: str | Path | None) -> None:
    """Refuse now what would lose the work, or the user's own file, at the end."""
    if any(name and Path(name).resolve() == out.resolve() for name in inputs):
        raise CalfnetError(f"--out {out} would overwrite a file that this command reads.")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out.parent).close()
    except OSError as error:
        raise CalfnetError(f"--out {out} cannot be written: {error.strerror}.") from error
