"""Snapshots, clips and the annotated video."""

import base64
import itertools
from collections.abc import Iterable, Sequence
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np

from calfnet.data.images import read_image
from calfnet.data.video.demuxer import RATE, Demuxer, Group, seconds_of
from calfnet.files import replacing
from calfnet.monitor.clock import camera_stem, file_stem
from calfnet.monitor.footage.scanner import scaled_pixels
from calfnet.monitor.records import Box, Camera, Event, Recording, Scan

EVENTS, VIEWS = "events", "cameras"
LONGER_SIDE = 1280
CLIP_MARGIN = 2.0
"""Seconds before and after a mount, at the least: a clip is cut at keyframes."""
# Any other codec goes into FFmpeg's own container, which takes them all.
MP4_CODECS = {"h264", "hevc", "av1", "vp9", "mpeg4", "mpeg2video", "mpeg1video", "mjpeg"}
# Paul Tol's muted scheme, which colour-blind readers can tell apart.
COLOURS = ("88ccee", "44aa99", "ddcc77", "117733", "332288", "cc6677", "aa4499", "999933", "882255")
ALERT = "ff3030"


def colour_of(label: int) -> str:
    return COLOURS[label % len(COLOURS)]


def marked(frame: av.VideoFrame, turns: int, marks: Iterable[tuple[Box, str, str]]) -> np.ndarray:
    """The frame as RGB, with each box drawn in its colour under its text."""
    pixels = scaled_pixels(frame, turns, min(LONGER_SIDE, max(frame.width, frame.height)))
    for box, colour, text in marks:
        left, top, right, bottom = (np.array(box) * (pixels.shape[1::-1] * 2)).astype(int).tolist()
        rgb = tuple(bytes.fromhex(colour))
        cv2.rectangle(pixels, (left, top), (right, bottom), rgb, 2)
        corner = (left + 2, max(12, top - 4))
        cv2.putText(
            pixels, text, corner, cv2.FONT_HERSHEY_SIMPLEX, 0.45, (255,) * 3, 1, cv2.LINE_AA
        )
    return pixels


def jpeg(pixels: np.ndarray, quality: int = 95) -> bytes:
    return cv2.imencode(".jpg", pixels[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, quality])[1].tobytes()


def write_jpeg(path: Path, pixels: np.ndarray) -> None:
    with replacing(path) as draft:
        draft.write_bytes(jpeg(pixels))


def embedded_jpeg(path: Path, width: int) -> str:
    """A copy to put in a page. Empty if the file has been cleared away."""
    if not path.is_file():
        return ""
    pixels = read_image(path)
    scale = min(1, width / pixels.shape[1])
    small = cv2.resize(pixels, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg(small, 80)).decode()}"


def view_path(out: Path, camera: Camera) -> Path:
    """The camera's first usable frame, on which its zones are drawn."""
    return out / VIEWS / f"{camera_stem(camera)}.jpg"


def event_picture(event: Event, frame: av.VideoFrame, turns: int) -> np.ndarray:
    return marked(frame, turns, [(event.box, ALERT, f"{event.confidence:.2f}")])


def event_stem(camera: Camera, event: Event) -> str:
    return f"{EVENTS}/{file_stem(camera, event.start)}_{event.track.rpartition('-')[2]}"


def write_event_files(
    out: Path,
    recording: Recording,
    event: Event,
    frame: av.VideoFrame,
    recent: Iterable[Group],
    demuxer: Demuxer,
) -> tuple[str, str, float]:
    """Gives the event's `snapshot`, `clip` and `clip_seconds`."""
    stem = event_stem(recording.camera, event)
    write_jpeg(out / f"{stem}.jpg", event_picture(event, frame, demuxer.turns))
    start, end = event.start - recording.start, event.end - recording.start
    groups = [g for g in recent if g.end > start - CLIP_MARGIN and g.start < end + CLIP_MARGIN]
    clip = stem + write_clip(out / stem, groups, demuxer).suffix
    return f"{stem}.jpg", clip, seconds_of(frame) - seconds_of(groups[0].packets[0])


def write_clip(stem: Path, groups: Sequence[Group], demuxer: Demuxer) -> Path:
    """Copy the camera's own packets: no decoding, and no loss."""
    format = "mp4" if demuxer.stream.cctx.codec.canonical_name in MP4_CODECS else "nut"
    path = stem.with_name(f"{stem.name}.{format}")
    first = seconds_of(groups[0].packets[0])
    packets = [p for g in groups for p in g.packets if first <= seconds_of(p) and not p.is_corrupt]
    shown = [round((seconds_of(packet) - first) * RATE) for packet in packets]
    # A muxer wants times of decoding that always rise, and never pass those of showing.
    rising = list(itertools.accumulate(sorted(shown), lambda last, now: max(now, last + 1)))
    delay = max(early - late for early, late in zip(rising, shown, strict=True))
    with replacing(path) as draft, av.open(draft, "w", format) as clip:
        stream = clip.add_stream_from_template(demuxer.stream, opaque=True)
        stream.time_base = Fraction(1, RATE)
        for packet, pts, dts in zip(packets, shown, rising, strict=True):
            copy = av.Packet(bytes(packet))
            copy.pts, copy.dts, copy.time_base = pts, dts - delay, packet.time_base
            copy.is_keyframe, copy.stream = packet.is_keyframe, stream
            copy.duration = round(demuxer.step * RATE)
            clip.mux(copy)
    return path


class AnnotatedVideo:
    """The frames that the model saw, at their own times, with its boxes."""

    def __init__(self, path: Path, start: float, classes: Sequence[str], confidence: float) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self.start, self.classes, self.confidence = start, classes, confidence
        # In fragments, so that it plays while it grows, and after a power cut.
        self._file = av.open(path, "w", options={"movflags": "frag_keyframe+empty_moov"})
        self._stream: av.VideoStream | None = None

    def add(self, scan: Scan, turns: int) -> None:
        assert scan.frame
        found = zip(scan.boxes, scan.scores.argmax(1), scan.scores.max(1), strict=True)
        marks = [
            (box, colour_of(label), f"{self.classes[label]} {score:.2f}")
            for box, label, score in found
            if score >= self.confidence
        ]
        frame = av.VideoFrame.from_ndarray(marked(scan.frame, turns, marks), "rgb24")
        frame.pts, frame.time_base = round((scan.start - self.start) * RATE), Fraction(1, RATE)
        if self._stream is None:
            size = {"width": frame.width // 2 * 2, "height": frame.height // 2 * 2}
            options = {"preset": "veryfast", "bf": "0", "g": "30"}
            self._stream = self._file.add_stream("libx264", options=options, **size)  # type: ignore[call-overload]
            self._stream.cctx.time_base = frame.time_base
        self._file.mux(self._stream.encode(frame))

    def close(self) -> None:
        if self._stream:
            self._file.mux(self._stream.encode())
        self._file.close()
