"""Self-contained HTML pages. Templates escape all text, and pictures are embedded."""

import base64
import io
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import cv2
import jinja2
import numpy as np

from calfnet.data.dataset import Sample
from calfnet.data.images import read_image

if TYPE_CHECKING:
    from matplotlib.axes import Axes

PHOTO_WIDTH = 480

_templates = jinja2.Environment(
    loader=jinja2.PackageLoader("calfnet.evaluation", "pages"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
)
_templates.filters["score"] = lambda value: "-" if value is None else f"{value:.3f}"
_templates.filters["percent"] = lambda share: "-" if share is None else f"{100 * share:.1f}"


class Mark(NamedTuple):
    """A labelled box on a photo. `kind` is a style: truth, found or wrong."""

    kind: str
    text: str
    box: Iterable[float]


def render(template: str, **values: Any) -> str:
    return _templates.get_template(template).render(values)


def chart(xlabel: str, ylabel: str, size: tuple[float, float] = (5.2, 3.4)) -> "Axes":
    """Empty axes. Users' names go in the page around a chart, where the browser has the fonts."""
    from matplotlib.figure import Figure  # The monitor's pages do without it.

    axes = Figure(size, dpi=130, layout="constrained").add_subplot(xlabel=xlabel, ylabel=ylabel)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def embedded(axes: "Axes") -> str:
    """A chart as an image's address."""
    axes.figure.figure.savefig(buffer := io.BytesIO(), format="png")
    return _address(buffer.getvalue(), "png")


def photo(sample: Sample, marks: Iterable[Mark], caption: str = "") -> dict[str, Any]:
    """What the `photo` macro draws: a small copy of an image, with boxes over it."""
    scale = PHOTO_WIDTH / sample.width
    height = max(1, round(sample.height * scale))
    pixels = read_image(sample.path, (PHOTO_WIDTH, height))
    data = cv2.imencode(".jpg", pixels[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 80])[1].tobytes()
    return {
        "address": _address(data, "jpeg"),
        "size": (PHOTO_WIDTH, height),
        "caption": caption or sample.name,
        "marks": [
            m._replace(box=(np.fromiter(m.box, float) * scale).round().tolist()) for m in marks
        ],
    }


def _address(data: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"
