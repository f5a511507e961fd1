"""How many live cameras this machine follows, through a real RTSP server.

The server is MediaMTX, on loopback. It and the publisher share the cores with the monitor. The
video is synthetic, at 25 fps with a keyframe every 2 s: a substream is 640 x 360 H.264 at
512 kbit/s, and 1080p is H.265 at 4 Mbit/s.
"""

import itertools
import json
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import av
import click
import psutil

from benchmarks.monitor_videos import camera_video, repeated, substream_video
from calfnet.cli.output import table
from calfnet.monitor import spans
from calfnet.monitor.storage.database import ResultsDatabase


def find_mediamtx() -> str | None:
    return shutil.which("mediamtx") or shutil.which(
        "mediamtx", path=Path(sys.prefix, "mediamtx/bin")
    )


class Server:
    """Plays a video in a loop, in real time, at `url`."""

    def __init__(self, video: Path, password: str = "") -> None:
        self.video, self.password = video, password or secrets.token_hex(8)
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.url = f"rtsp://farmer:{self.password}@127.0.0.1:{self.port}/pen"
        self.began = 0.0
        """When the video's first frame was sent."""

    @contextmanager
    def running(self) -> Iterator[None]:
        settings = {
            "rtspAddress": f"127.0.0.1:{self.port}",
            "rtspTransports": ["tcp"],
            **dict.fromkeys(["rtmp", "hls", "webrtc", "srt"], False),
            "authInternalUsers": [
                {"user": "any", "permissions": [{"action": "publish"}]},
                {"user": "farmer", "pass": self.password, "permissions": [{"action": "read"}]},
            ],
            "paths": {"pen": {}},
        }
        with ExitStack() as stack:
            file = Path(stack.enter_context(tempfile.TemporaryDirectory()), "mediamtx.yml")
            file.write_text(json.dumps(settings))
            server = subprocess.Popen(
                [find_mediamtx() or "mediamtx", file], stdout=subprocess.DEVNULL
            )
            stack.callback(server.wait)
            stack.callback(server.kill)
            while server.poll() is None and not self._listens():
                time.sleep(0.05)
            started, stop = threading.Event(), threading.Event()
            publisher = threading.Thread(target=self._publish, args=[started, stop])
            publisher.start()
            stack.callback(publisher.join)
            stack.callback(stop.set)
            if not started.wait(30):
                raise RuntimeError("MediaMTX took no video")
            yield

    def _listens(self) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def _publish(self, started: threading.Event, stop: threading.Event) -> None:
        address = f"rtsp://127.0.0.1:{self.port}/pen"
        with (
            av.open(self.video) as first,
            av.open(address, "w", "rtsp", {"rtsp_transport": "tcp"}) as out,
        ):
            stream, begun = out.add_stream_from_template(first.streams.video[0]), time.monotonic()
            self.began = time.time()
            for packet in itertools.takewhile(lambda _: not stop.is_set(), repeated(self.video)):
                stop.wait(begun + float((packet.dts or 0) * packet.time_base) - time.monotonic())
                packet.stream = stream
                out.mux(packet)
                started.set()


def followed(model: Path, url: str, count: int, seconds: int) -> list[float]:
    """By the command, in a process of its own."""
    with tempfile.TemporaryDirectory() as out:
        cameras = [f"camera {number}={url}" for number in range(count)]
        options = ["--model", str(model), "--out", out, "--seconds", str(seconds)]
        command = [sys.executable, "-m", "calfnet", "monitor", *cameras, *options]
        began, used, peak = time.monotonic(), 0.0, 0
        process = psutil.Popen(command, stdout=subprocess.DEVNULL)
        while process.poll() is None:
            used, peak = sum(process.cpu_times()[:2]), max(peak, process.memory_info().rss)
            time.sleep(0.2)
        took = time.monotonic() - began
        with closing(ResultsDatabase(Path(out))) as database:
            observed = [database.observed(camera) for camera in database.cameras()]
    dropped = sum(seen[-1][1] - seen[0][0] - spans.length(seen) for seen in observed if seen)
    return [count, took, min(map(spans.length, observed)), dropped, used / took, peak / 2**20]


@click.command(help=__doc__)
@click.argument("model", type=Path)
@click.option("--stream", type=click.Choice(["substream", "1080p"]), default="substream")
@click.option("--cameras", "counts", multiple=True, default=[60])
@click.option("--seconds", default=300)
@click.option("--b-frames", default=0)
def main(model: Path, stream: str, counts: list[int], seconds: int, b_frames: int) -> None:
    """Keeping up shows as nothing dropped, and all but the seconds of connecting observed."""
    server = Server((substream_video if stream == "substream" else camera_video)(12, b_frames))
    with server.running():
        rows = [followed(model, server.url, count, seconds) for count in counts]
    header = ["cameras", "run s", "least observed s", "dropped s", "cores used", "peak MiB"]
    click.echo(table(header, rows))


if __name__ == "__main__":
    main()
