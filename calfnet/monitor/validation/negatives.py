"""The frames of false alarms, for the next dataset."""

from collections.abc import Iterable
from pathlib import Path

from calfnet.data.formats.proposals import label_files, write_proposals
from calfnet.data.images import read_image
from calfnet.data.video.sampling import Video
from calfnet.deploy.runtimes import open_predictor
from calfnet.evaluation.predictor import detect
from calfnet.monitor.reports.pictures import write_jpeg
from calfnet.monitor.storage.database import ResultsDatabase
from calfnet.monitor.storage.results import model_of
from calfnet.monitor.validation.scoring import Outcome
from calfnet.progress import progress, say


def write_negatives(database: ResultsDatabase, outcomes: Iterable[Outcome], folder: Path) -> int:
    """Each false alarm's frame, labelled without mounts. No file in `folder` is replaced.

    The other animals keep the model's boxes, since an empty label would make them background. An
    alarm during a logged mount is left out, since its frame shows that mount.
    """
    predictor, count = open_predictor(model_of(database)), 0
    mounting = predictor.classes.index(database.settings.mounting)

    events = [each.event for each in outcomes if each.kind == "false alarm" and each.event]
    for event in progress(events, "Negatives"):
        if not event.clip:
            say("Note: an event that was recomputed without its video gives no negative.")
            continue
        image, clip = folder / Path(event.snapshot).name, database.out / event.clip
        if not image.exists():
            pictures = list(Video(clip).at([event.clip_seconds])) if clip.exists() else []
            if not pictures:
                say(f"Note: {clip} is gone or damaged, so it gives no negative.")
                continue
            write_jpeg(image, pictures[0][1])
        if not label_files(image):
            pixels = read_image(image)
            (rows,) = detect(predictor, [pixels], database.settings.confidence)
            write_proposals(image, pixels.shape, rows[rows[:, 5] != mounting], predictor.classes)
        count += 1
    return count
