"""The page on which zones are drawn with the mouse. It needs no server, and saves a download."""

from calfnet.evaluation.pages import render
from calfnet.files import replacing
from calfnet.monitor.clock import camera_title
from calfnet.monitor.reports.pictures import embedded_jpeg, view_path
from calfnet.monitor.reports.timeline import ZONE_COLOURS
from calfnet.monitor.storage.database import ResultsDatabase

ZONES_PAGE = "zones.html"
VIEW_WIDTH = 960


def write_zones_page(database: ResultsDatabase) -> None:
    cameras = [
        {
            "name": camera.name,
            "title": camera_title(camera),
            "view": embedded_jpeg(view_path(database.out, camera), VIEW_WIDTH),
            "zones": [polygon._asdict() for polygon in database.zones.get(camera.name, [])],
        }
        for camera in database.cameras()
    ]
    page = render("zones.html", cameras=cameras, colours=ZONE_COLOURS, out=str(database.out))
    with replacing(database.out / ZONES_PAGE) as draft:
        draft.write_text(page, encoding="utf-8", errors="replace")
