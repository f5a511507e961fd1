"""The farm's install beside the full one: size, start, memory and results, for one camera.

FOLDER is what scripts/install-monitor made, and MODEL an export. The start is a whole run of
`calfnet monitor` on two seconds of video, from the command to its exit.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import click
import numpy as np

from benchmarks.monitor_videos import pictures, scene, write_video
from calfnet.cli.output import table

# From a small process, since a child's peak memory starts at its parent's.
MEASURE = """import resource, subprocess, sys, time
started = time.perf_counter()
subprocess.run(sys.argv[1:], check=True)
print(time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def _monitor(prefix: Path, model: Path, video: Path) -> tuple[float, float, dict[str, bytes]]:
    """Its seconds, its peak memory in MB, and its tables."""
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    variables = dict(os.environ) if prefix == Path(sys.prefix) else variables
    with tempfile.TemporaryDirectory() as out:
        command = [str(prefix / "bin" / "calfnet"), "monitor", str(video), "--model", str(model)]
        command += ["--out", out, "--start", "2024-06-12 08:00:00"]
        said = subprocess.check_output([sys.executable, "-c", MEASURE, *command], env=variables)
        tables = {file.name: file.read_bytes() for file in Path(out).glob("*.csv")}
    seconds, kibibytes = map(float, said.split()[-2:])
    return seconds, kibibytes * 1024 / 1e6, tables


@click.command(help=__doc__)
@click.argument("folder", type=Path)
@click.argument("model", type=Path)
@click.option("--seconds", default=60, help="Of video, for memory and results.")
@click.option("--width", default=1920)
@click.option("--starts", default=5)
def main(folder: Path, model: Path, seconds: int, width: int, starts: int) -> None:
    rows, results = [], []
    with tempfile.TemporaryDirectory() as videos:
        short, long = Path(videos, "short.mp4"), Path(videos, "long.mp4")
        write_video(short, pictures(scene(0), 2, 4), 4)
        write_video(long, pictures(scene(0), seconds, 4, width), 4)
        for name, prefix in [("farm", folder), ("full", Path(sys.prefix))]:
            start = np.median([_monitor(prefix, model, short)[0] for _ in range(starts)])
            _, memory, tables = _monitor(prefix, model, long)
            disk = int(subprocess.check_output(["du", "-sk", f"{prefix}/"]).split()[0])
            results.append(tables)
            rows.append([name, round(disk * 1024 / 1e6), float(start), round(memory)])
    click.echo(table(["install", "MB on disk", "start, s", "peak memory, MB"], rows))
    same = "the same" if results[0] == results[1] else "NOT the same"
    click.echo(f"{', '.join(sorted(results[0]))} are {same}, byte for byte.")


if __name__ == "__main__":
    main()
