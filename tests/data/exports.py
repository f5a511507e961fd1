"""Random labelled images, and writers that save them as each labelling tool does."""

import csv
import io
import json
from dataclasses import dataclass
from xml.sax.saxutils import escape, quoteattr

import cv2
import numpy as np
import yaml

from calfnet.data.checks.checking import Choices, check_dataset

CLASSES = ["lying down", "allaité", "站立"]


@dataclass
class Still:
    name: str
    pixels: np.ndarray
    boxes: list
    """Rows of class name, left, top, right and bottom."""
    split: str = "train"

    @property
    def size(self):
        return self.pixels.shape[1::-1]


def scene(rng, width=96, height=64):
    coarse = rng.integers(40, 220, (6, 8, 3), np.uint8)
    return cv2.resize(coarse, (width, height), interpolation=cv2.INTER_CUBIC)


def still(rng, name, split="train", floor=None, classes=CLASSES, animals=None):
    """Patterned animals on `floor`, or on a floor of the still's own."""
    pixels = scene(rng, *rng.integers(64, 128, 2).tolist()) if floor is None else floor.copy()
    boxes = []
    for _ in range(animals or rng.integers(1, 4)):
        width, height = rng.integers(10, 22, 2).tolist()
        left, top = (int(rng.integers(n - 22)) for n in pixels.shape[1::-1])
        pixels[top : top + height, left : left + width] = scene(rng, width, height)
        boxes.append((classes[rng.integers(len(classes))], left, top, left + width, top + height))
    return Still(name, pixels, boxes, split)


def stills(seed=0, count=10):
    """Unrelated pictures: the last two are val and test."""
    rng = np.random.default_rng(seed)
    splits = ["train"] * (count - 2) + ["val", "test"]
    return [still(rng, f"photo{seed}x{number}.jpg", split) for number, split in enumerate(splits)]


def footage(seed, name, count, classes=CLASSES):
    """Frames of one fixed camera, far enough apart that the animals have moved."""
    rng = np.random.default_rng(seed)
    floor = scene(rng)
    return [still(rng, f"{name}_{n:04}.jpg", "train", floor, classes) for n in range(count)]


def save(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, np.ndarray):
        content = cv2.imencode(path.suffix, content)[1].tobytes()
    path.write_bytes(content.encode() if isinstance(content, str) else content)


def yolo_rows(item, classes=CLASSES):
    width, height = item.size
    return "".join(
        f"{classes.index(name)} {(x0 + x1) / 2 / width:.6f} {(y0 + y1) / 2 / height:.6f} "
        f"{(x1 - x0) / width:.6f} {(y1 - y0) / height:.6f}\n"
        for name, x0, y0, x1, y1 in item.boxes
    )


def stem(item):
    return item.name.rpartition(".")[0]


def ultralytics(root, items, classes=CLASSES):
    for item in items:
        save(root / "images" / item.split / item.name, item.pixels)
        save(root / "labels" / item.split / f"{stem(item)}.txt", yolo_rows(item, classes))
    settings = {item.split: f"images/{item.split}" for item in items}
    settings |= {"path": "/content/datasets/barn", "names": dict(enumerate(classes))}
    save(root / "data.yaml", yaml.safe_dump(settings, allow_unicode=True))
    return root


def roboflow(root, items):
    for item in items:
        folder = root / item.split.replace("val", "valid")
        save(folder / "images" / item.name, item.pixels)
        save(folder / "labels" / f"{stem(item)}.txt", yolo_rows(item))
    paths = "train: ../train/images\nval: ../valid/images\ntest: ../test/images\n"
    save(root / "data.yaml", f"{paths}\nnc: {len(CLASSES)}\nnames: {CLASSES}\n")
    return root


def labelimg(root, items, classes=CLASSES):
    for item in items:
        save(root / item.split / item.name, item.pixels)
        save(root / item.split / f"{stem(item)}.txt", yolo_rows(item, classes))
        save(root / item.split / "classes.txt", "\n".join(classes))
    return root


def darknet(root, items):
    for split, title in (("train", "train"), ("val", "valid"), ("test", "test")):
        names = [f"data/obj/{item.name}\n" for item in items if item.split == split]
        save(root / f"{title}.txt", "".join(names))
    for item in items:
        save(root / "obj" / item.name, item.pixels)
        save(root / "obj" / f"{stem(item)}.txt", yolo_rows(item))
    save(root / "obj.names", "\n".join(CLASSES) + "\n")
    return root


def voc_xml(item, size=None):
    objects = "".join(
        f"<object><name>{escape(name)}</name><bndbox><xmin>{x0}</xmin><ymin>{y0}</ymin>"
        f"<xmax>{x1}</xmax><ymax>{y1}</ymax></bndbox></object>\n"
        for name, x0, y0, x1, y1 in item.boxes
    )
    size = "<size><width>{}</width><height>{}</height></size>".format(*(size or item.size))
    return f"<annotation><filename>old.jpg</filename>{size}\n{objects}</annotation>\n"


def voc(root, items):
    for item in items:
        save(root / "JPEGImages" / item.name, item.pixels)
        save(root / "Annotations" / f"{stem(item)}.xml", voc_xml(item))
    for title in ("train", "val", "trainval", "test"):
        names = [f"{stem(item)}\n" for item in items if item.split in title]
        save(root / "ImageSets" / "Main" / f"{title}.txt", "".join(names))
    return root


def coco(root, items):
    ids = {name: 90 - 7 * number for number, name in enumerate(CLASSES)}
    categories = [{"id": 0, "name": "barn", "supercategory": "none"}]
    categories += [{"id": ids[name], "name": name, "supercategory": "barn"} for name in CLASSES]
    for split in {item.split for item in items}:
        images, annotations = [], []
        for number, item in enumerate(item for item in items if item.split == split):
            save(root / f"{split}2024" / item.name, item.pixels)
            width, height = item.size
            images.append({"id": number, "file_name": item.name, "width": width, "height": height})
            annotations += [
                {"image_id": number, "category_id": ids[name], "bbox": [x0, y0, x1 - x0, y1 - y0]}
                for name, x0, y0, x1, y1 in item.boxes
            ]
        content = {"images": images, "annotations": annotations, "categories": categories}
        save(root / "annotations" / f"instances_{split}2024.json", json.dumps(content, indent=1))
    return root


def cvat_xml(body):
    labels = "".join(f"<label><name>{name}</name></label>" for name in CLASSES)
    meta = f"<meta><task><labels>{labels}</labels></task></meta>"
    return f'<?xml version="1.0" encoding="utf-8"?>\n<annotations>{meta}\n{body}</annotations>'


def cvat(root, items):
    body = ""
    for item in items:
        subset = {"train": "Train", "val": "Validation", "test": "Test"}[item.split]
        save(root / "images" / subset / item.name, item.pixels)
        size = 'width="{}" height="{}"'.format(*item.size)
        body += f'<image name={quoteattr(item.name)} subset="{subset}" {size}>\n'
        for box in item.boxes:
            body += '<box label="{}" xtl="{}" ytl="{}" xbr="{}" ybr="{}"/>\n'.format(*box)
        body += "</image>\n"
    save(root / "annotations.xml", cvat_xml(body))
    return root


def via(root, items, classes=CLASSES):
    """A box's class may be several names with + between them."""
    text = io.StringIO()
    attribute = {"1": {"aname": "cow", "type": 2, "options": dict(enumerate(classes))}}
    text.write(f"# Exported using VGG Image Annotator\n# ATTRIBUTE = {json.dumps(attribute)}\n")
    text.write("# CSV_HEADER = metadata_id,file_list,flags,temporal_coordinates,")
    text.write("spatial_coordinates,metadata\n")
    for item in items:
        save(root / item.split / item.name, item.pixels)
        for names, x0, y0, x1, y1 in item.boxes:
            options = ",".join(str(classes.index(name)) for name in names.split("+"))
            cells = [[item.name], 0, [], [2, x0, y0, x1 - x0, y1 - y0], {"1": options}]
            csv.writer(text, lineterminator="\n").writerow(["1_x", *map(json.dumps, cells)])
    save(root / "labels.csv", text.getvalue())
    return root


def via_project(root, items):
    options = {"1": {"aname": "cow", "options": dict(enumerate(CLASSES))}}
    project = {"attribute": options, "file": {}, "view": {}, "metadata": {}}
    for number, item in enumerate(items):
        save(root / item.split / item.name, item.pixels)
        project["file"][number + 50] = {"fname": item.name}
        project["view"][number] = {"fid_list": [number + 50]}
        for name, x0, y0, x1, y1 in item.boxes:
            region = {"xy": [2, x0, y0, x1 - x0, y1 - y0], "av": {"1": str(CLASSES.index(name))}}
            project["metadata"][f"{number}_{x0}_{y0}"] = {"vid": str(number), **region}
    save(root / "via_project.json", json.dumps(project))
    return root


def via2_regions(item):
    return [
        {
            "shape_attributes": {"name": "rect", "x": x, "y": y, "width": x1 - x, "height": y1 - y},
            "region_attributes": {"Behaviour": name, "ear tag": "2041"},
        }
        for name, x, y, x1, y1 in item.boxes
    ]


def via2_csv(root, items):
    text = io.StringIO()
    text.write("filename,file_size,file_attributes,region_count,region_id,")
    text.write("region_shape_attributes,region_attributes\n")
    for item in items:
        save(root / item.split / item.name, item.pixels)
        for number, region in enumerate(via2_regions(item) or [{1: {}, 2: {}}]):
            cells = [item.name, 1, "{}", len(item.boxes), number, *map(json.dumps, region.values())]
            csv.writer(text, lineterminator="\n").writerow(cells)
    save(root / "via_export.csv", text.getvalue())
    return root


def via2_project(root, items):
    images = {f"{i.name}1": {"filename": i.name, "regions": via2_regions(i)} for i in items}
    for item in items:
        save(root / item.split / item.name, item.pixels)
    save(root / "via_project.json", json.dumps({"_via_settings": {}, "_via_img_metadata": images}))
    return root


def labelme(root, items):
    for item in items:
        save(root / item.split / item.name, item.pixels)
        shapes = [
            {"label": name, "points": [[x1, y0], [x0, y1]], "shape_type": "rectangle"}
            for name, x0, y0, x1, y1 in item.boxes
        ]
        size = dict(zip(("imageWidth", "imageHeight"), item.size, strict=True))
        content = {"shapes": shapes, "imagePath": "..\\old.jpg", "imageData": None, **size}
        save(root / item.split / f"{stem(item)}.json", json.dumps(content, indent=1))
    return root


WRITERS = [ultralytics, roboflow, labelimg, darknet, voc, coco, cvat, labelme]
WRITERS += [via, via_project, via2_csv, via2_project]


def check(*sources, record=None, **choices):
    return check_dataset(sources, Choices(**choices), record or {})


def content(dataset):
    """Each image's split and boxes, in the form of `truth`."""
    return {
        sample.name.rpartition("/")[2]: (
            sample.split,
            sorted((dataset.classes[box.label], *box[1:]) for box in sample.boxes),
        )
        for sample in dataset.samples
    }


def truth(items):
    return {item.name: (item.split, sorted(item.boxes)) for item in items}


def found(checked, kind):
    return [problem for problem in checked.problems if problem.kind == kind]
