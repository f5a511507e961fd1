"""One picture of a dataset with its boxes drawn, which shows shifted classes and turned boxes."""

from collections import defaultdict
from collections.abc import Collection
from itertools import chain, zip_longest
from math import ceil
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from calfnet.data.dataset import Dataset, Sample
from calfnet.data.images import read_image
from calfnet.errors import CalfnetError
from calfnet.files import replacing

COLUMNS, TILES = 5, 30
TILE_WIDTH, TILE_HEIGHT, CAPTION = 384, 256, 18
COLOURS = ("#ffe119", "#42d4f4", "#ff6ec7", "#aaffc3", "#f58231", "#dcbeff", "#ffffff", "#bfef45")


def write_contact_sheet(dataset: Dataset, path: Path, noted: Collection[str] = ()) -> None:
    """Draw images of every class and split, and of those whose names are in `noted`."""
    samples = _spread(dataset, noted)
    rows, row_height = ceil(len(samples) / COLUMNS), TILE_HEIGHT + CAPTION
    sheet = Image.new("RGB", (min(COLUMNS, len(samples)) * TILE_WIDTH, rows * row_height))
    for position, sample in enumerate(samples):
        row, column = divmod(position, COLUMNS)
        sheet.paste(_tile(sample, dataset), (column * TILE_WIDTH, row * row_height))
    try:
        with replacing(path) as draft:
            sheet.save(draft, Image.registered_extensions()[path.suffix.lower()], quality=90)
    except OSError as error:
        raise CalfnetError(f"Cannot write {path}: {error.strerror}.") from error


def _spread(dataset: Dataset, noted: Collection[str]) -> list[Sample]:
    """Images in turn from each class, each split and the noted ones."""
    queues: dict[object, list[Sample]] = defaultdict(list)
    for sample in sorted(dataset.samples, key=lambda sample: sample.digest):
        for key in (*{box.label for box in sample.boxes}, sample.split):
            queues[key].append(sample)
        if sample.name in noted:
            queues["noted"].append(sample)
    turns = chain.from_iterable(zip_longest(*(queue[:TILES] for queue in queues.values())))
    return list(dict.fromkeys(filter(None, turns)))[:TILES]


def _tile(sample: Sample, dataset: Dataset) -> Image.Image:
    scale = min((TILE_WIDTH - 2) / sample.width, TILE_HEIGHT / sample.height)
    size = ceil(sample.width * scale), ceil(sample.height * scale)
    tile = Image.new("RGB", (TILE_WIDTH, TILE_HEIGHT + CAPTION))
    tile.paste(Image.fromarray(read_image(sample.path)).resize(size))
    draw, font = ImageDraw.Draw(tile), ImageFont.load_default(12)
    for label, *corners in sample.boxes:
        left, top, right, bottom = (corner * scale for corner in corners)
        colour = COLOURS[label % len(COLOURS)]
        draw.rectangle((left, top, right, bottom), outline=colour, width=2)
        # The number tells classes apart where the font lacks their letters.
        text = f"{label} {dataset.classes[label]}"
        draw.text((left + 3, top + 2), text, colour, font, stroke_width=1, stroke_fill="black")
    caption = f"{'synthetic, ' * dataset.synthetic}{sample.split}: {sample.name[-42:]}"
    draw.text((2, size[1] + 2), caption, "white", font)
    return tile
