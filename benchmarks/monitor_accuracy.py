"""`calfnet monitor` with its defaults on video of the benchmark pen, against the simulation.

An event finds a mount if they share time and the pair is inside its box. It can find only one,
and a second event for one mount is a false alert. Mounts that others hide count too. One that an
end of the video cuts to under 3 s counts neither way. The defaults were chosen on seeds from
20,000.
"""

import tempfile
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import click
import numpy as np

from benchmarks.monitor_videos import (
    H264,
    H265,
    Mount,
    pen_video,
    pictures,
    scene,
    truth,
    write_video,
)
from calfnet.cli.output import table
from calfnet.data.pen import BEHAVIOURS, DEPTH, WIDTH
from calfnet.monitor.records import Event
from calfnet.monitor.run import monitor
from calfnet.monitor.storage.database import ResultsDatabase
from calfnet.monitor.validation.scoring import pairs

SECONDS, FPS, SHORTEST = 300, 4, 2.95


def match(events: Sequence[Event], mounts: Sequence[Mount]) -> dict[int, int]:
    """For each event that finds a mount, that mount's index."""
    shared = np.zeros((len(events), len(mounts)))
    for row, event in enumerate(events):
        left, top, right, bottom = event.box
        for column, mount in enumerate(mounts):
            if left <= mount.x / WIDTH <= right and top <= mount.y / DEPTH <= bottom:
                shared[row, column] = min(event.end, mount.end) - max(event.start, mount.start)
    return pairs(-shared, shared > 0)


def counts(events: Sequence[Event], mounts: Sequence[Mount]) -> Counter[str]:
    found = set(match(events, mounts).values())
    tally = Counter({"false": len(events) - len(found)})
    for index, mount in enumerate(mounts):
        if (seconds := mount.end - mount.start) >= SHORTEST:
            tally.update({"mounts": 1, "found": int(index in found)})
            tally.update(
                {"short": int(seconds < 4), "short found": int(seconds < 4 and index in found)}
            )
    return tally


def watched(video: Path, model: Path) -> tuple[dict, list[Event], Counter[str]]:
    """The camera's summary, its events, and its number of visits to each place."""
    with tempfile.TemporaryDirectory() as out:
        (summary,) = monitor([str(video)], model, Path(out))["cameras"]
        with closing(ResultsDatabase(Path(out))) as database:
            (camera,) = database.cameras()
            visits = Counter(visit.behaviour for visit in database.visits(camera))
            return summary, list(database.events(camera)), visits


def pens(model: Path, seeds: range) -> str:
    rows, total = [], Counter[str]()
    for seed in seeds:
        summary, events, visits = watched(pen_video(seed, SECONDS, FPS), model)
        budget, bouts, mounts = truth(scene(seed), SECONDS)
        errors = [100 * (summary["shares"][b] - budget[b] / budget.total()) for b in BEHAVIOURS]
        tally = counts(events, mounts)
        tally.update({"visits": visits.total(), "true visits": bouts["eating"] + bouts["drinking"]})
        total.update(tally)
        rows.append([seed, scene(seed).lighting, *errors, *tally_row(tally)])
    means = np.array([row[2 : 2 + len(BEHAVIOURS)] for row in rows]).mean(0).tolist()
    rows.append(["all", f"{len(seeds) * SECONDS / 3600:g} h", *means, *tally_row(total)])
    header = ["seed", "light", *BEHAVIOURS, "found", "of 3 to 4 s", "false", "visits"]
    return table(header, rows)


def tally_row(tally: Counter[str]) -> list[str | int]:
    ratios = [("found", "mounts"), ("short found", "short"), ("visits", "true visits")]
    found, short, visits = (f"{tally[part]}/{tally[whole]}" for part, whole in ratios)
    return [found, short, tally["false"], visits]


def encodings(model: Path, seed: int) -> str:
    """One minute at 25 fps, four ways. The variable rate halves and then fifths it, in turn."""
    frames = list(pictures(scene(seed), 60, 25))
    uneven = [
        frame for index, frame in enumerate(frames) if index % (1, 2, 5)[index // 125 % 3] == 0
    ]
    rows, first = [], None
    with tempfile.TemporaryDirectory() as folder:
        videos = {
            "H.264": write_video(Path(folder, "h264.mkv"), frames, 25, H264),
            "H.265": write_video(Path(folder, "h265.mp4"), frames, 25, H265),
            "variable rate": write_video(Path(folder, "uneven.mp4"), uneven, 25, H264),
            "truncated": Path(folder, "cut.mkv"),
        }
        whole = videos["H.264"].read_bytes()
        videos["truncated"].write_bytes(whole[: len(whole) * 2 // 3])
        for name, video in videos.items():
            summary, events, _ = watched(video, model)
            end = summary["observed_seconds"]
            budget, _, mounts = truth(scene(seed), end)
            first = first or (summary["shares"], events)
            same = [event for event in first[1] if event.start < end - 1]
            shift = max(min(abs(e.start - other.start) for other in same) for e in events)
            error = max(abs(summary["shares"][b] - budget[b] / budget.total()) for b in BEHAVIOURS)
            apart = max(abs(summary["shares"][b] - first[0][b]) for b in BEHAVIOURS)
            apart = None if name == "truncated" else 100 * apart
            tally = counts(events, mounts)
            rows.append(
                [
                    name,
                    end,
                    summary["unobserved_seconds"],
                    100 * error,
                    apart,
                    f"{len(events)}/{len(same)}",
                    shift,
                    *tally_row(tally)[:3:2],
                ]
            )
    header = [
        "video",
        "observed s",
        "unobserved s",
        "points from truth",
        "from H.264",
        "events/H.264's",
        "shift s",
        "found",
        "false",
    ]
    return table(header, rows)


@click.command(help=__doc__)
@click.argument("model", type=Path)
@click.option("--seed", default=21_000, help="The first pen's.")
@click.option("--pens", "count", default=12, help="Of five minutes each.")
@click.option("--encodings/--no-encodings", "with_encodings", default=True)
def main(model: Path, seed: int, count: int, with_encodings: bool) -> None:
    if count:
        click.echo("Each behaviour's error is in points of the animals' time.")
        click.echo(pens(model, range(seed, seed + count)))
    if with_encodings:
        click.echo(encodings(model, seed))


if __name__ == "__main__":
    main()
