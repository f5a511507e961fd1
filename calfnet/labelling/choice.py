"""From footage to a folder of frames to label, with a manifest of where each came from."""

import csv
import re
import shutil
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import numpy as np

from calfnet.data.checks.problems import Problem
from calfnet.data.dataset import Sample
from calfnet.data.formats.folder import IMAGE_SUFFIXES, Folder
from calfnet.data.formats.proposals import label_files, write_proposals
from calfnet.data.formats.voc import MODEL_LABELLED
from calfnet.data.images import as_jpeg, read_image
from calfnet.data.stills import files_in, inspect_stills
from calfnet.data.threads import Spread
from calfnet.data.video.sampling import Video
from calfnet.errors import CalfnetError
from calfnet.files import replacing
from calfnet.labelling.clusters import nearest_to_centres
from calfnet.labelling.embeddings import Embedding, embed_all
from calfnet.labelling.footage import open_footage, still_name
from calfnet.labelling.hub import hub_identity
from calfnet.labelling.teacher import Teacher, likeliest, objects_in
from calfnet.progress import progress

MANIFEST = "frames.csv"
TASK_STILLS = 256


class Frame(NamedTuple):
    name: str
    source: Path
    seconds: float | None
    """Into its video. None for a still."""


class Chosen(NamedTuple):
    frames: list[Frame]
    sampled: int
    problems: list[Problem]


def choose_frames(
    paths: Sequence[Path],
    count: int,
    out: Path,
    *,
    every: float,
    embedder: str,
    labelled: Sequence[Sample] = (),
    spread: Spread = map,
    spread_models: Spread = map,
) -> Chosen:
    """Write `count` frames that cover what the footage shows, and the labelled images do not.

    No file in `out` is replaced, and those of its images that a person has labelled count too.
    """
    videos, stills, problems = open_footage(paths)
    _write_manifest(out, [])  # Fails now, rather than after the work, if `out` cannot be written.
    done = {s.path: s.digest for s in labelled if not s.model_labelled} | _labelled_in(out)
    names, digests = (
        {Path(s.name).name for s in labelled} | {p.name for p in done},
        {*done.values()},
    )
    embedder, identity = hub_identity(embedder)
    task = partial(Embedding, embedder=embedder, embedder_identity=identity)

    def of_stills(images: Mapping[Path, str]) -> list[Embedding]:
        return [
            task(paths=tuple(some), identity=" ".join(images[path] for path in some), every=None)
            for some in batched(images, TASK_STILLS)
        ]

    tasks = [task(paths=(video.path,), identity=video.identity, every=every) for video in videos]
    tasks += of_stills({path: image.digest for path, image in stills.items()})
    results = embed_all(tasks + of_stills(done), spread_models)
    frames = []
    for video, found in zip(videos, results, strict=False):
        problems += [
            Problem("note", "damaged video", str(f), str(video.path)) for f in found.faults
        ]
        frames += [Frame(video.frame_name(now), video.path, now) for now in found.seconds.tolist()]
    frames += [Frame(still_name(path), path, None) for path in stills]
    if not frames:
        raise CalfnetError(f"{problems[0]}.")
    embeddings = np.concatenate([found.embeddings for found in results if len(found.seconds)])
    new = [
        index
        for index, frame in enumerate(frames)
        if frame.name not in names
        and not (frame.source in stills and stills[frame.source].digest in digests)
    ]
    picks = nearest_to_centres(embeddings[new], count, embeddings[len(frames) :])
    chosen = [frames[new[index]] for index in picks]
    if len(chosen) < count:
        advice = f", {every:g} s apart: lower --every" * bool(videos)
        message = f"there are only {len(chosen)} different frames without labels{advice}"
        problems.append(Problem("note", "few frames", message))
    _write_frames([frame for frame in chosen if not (out / frame.name).exists()], out, spread)
    _write_manifest(out, chosen)
    return Chosen(chosen, len(frames), problems)


def propose_boxes(images: Sequence[Path], teacher: Teacher, spread: Spread = map) -> None:
    """For the images that have no labels yet."""
    images = [image for image in images if not label_files(image)]
    for image, objects in zip(images, objects_in(teacher, images, spread), strict=True):
        rows = likeliest(objects, teacher.confidence)
        write_proposals(image, read_image(image).shape, rows, teacher.classes)


def _labelled_in(folder: Path) -> dict[Path, str]:
    """The images there whose labels a person has saved, and their digests."""
    images = (
        image
        for image in files_in([folder], *IMAGE_SUFFIXES)
        if any(MODEL_LABELLED.encode() not in file.read_bytes() for file in label_files(image))
    )
    return {path: image.digest for path, image in inspect_stills(images)[0].items()}


def _write_frames(frames: Sequence[Frame], out: Path, spread: Spread) -> None:
    by_video = defaultdict(list)
    for frame in frames:
        if frame.seconds is None:
            with replacing(out / frame.name) as draft:
                shutil.copyfile(frame.source, draft)
        else:
            by_video[frame.source].append(frame)
    for pictures in progress(spread(_encode, by_video.values()), "Writing frames", len(by_video)):
        for name, content in pictures.items():
            with replacing(out / name) as draft:
                draft.write_bytes(content)


def _encode(frames: Sequence[Frame]) -> dict[str, bytes]:
    """Frames of one video as JPEG."""
    path, names = frames[0].source, {frame.seconds or 0: frame.name for frame in frames}
    pictures = {
        names[now]: as_jpeg(pixels) for now, pixels in Video(path).at(names) if now in names
    }
    if len(pictures) < len(names):
        raise CalfnetError(f"{path} changed while it was read. Run the command again.")
    return pictures


def _write_manifest(out: Path, frames: Sequence[Frame]) -> None:
    """Add rows for frames that the manifest does not name yet, and leave the others as they are."""
    manifest = out / MANIFEST
    try:
        out.mkdir(parents=True, exist_ok=True)
        before = Folder(out).read_text(manifest) if manifest.exists() else ""
        if before.strip() and not re.match(r"\W*image\W+video\W+seconds\b", before):
            raise CalfnetError(f"{manifest} is no list of calfnet's frames. Choose another --out.")
        # The byte order mark makes Excel read accents and Chinese as they are.
        with manifest.open("a", encoding="utf-8-sig", errors="replace", newline="") as file:
            if not before.endswith("\n"):
                file.write("\r\n" if before else "image,video,seconds\r\n")
            csv.writer(file).writerows(frame for frame in frames if frame.name not in before)
    except OSError as error:
        raise CalfnetError(f"Cannot write to {out}: {error.strerror}.") from error
