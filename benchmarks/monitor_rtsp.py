"""How many live 1080p H.265 cameras this machine follows, through a real RTSP server.

The server is MediaMTX, on loopback. It and the publisher share the cores with the monitor.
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
from contextlib import ExitStack, contextmanager
from pathlib import Path

import av
import click

from benchmarks.monitor_videos import camera_video, repeated
from calfnet.cli.output import table
from calfnet.monitor.run import monitor
from calfnet.monitor.settings import Settings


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
            for packet in itertools.takewhile(lambda _: not stop.is_set(), repeated(self.video)):
                stop.wait(begun + float((packet.dts or 0) * packet.time_base) - time.monotonic())
                packet.stream = stream
                out.mux(packet)
                started.set()


@click.command(help=__doc__)
@click.argument("model", type=Path)
@click.option("--cameras", "counts", multiple=True, default=[8, 16])
@click.option("--seconds", default=45)
@click.option("--b-frames", default=0)
def main(model: Path, counts: list[int], seconds: int, b_frames: int) -> None:
    """Keeping up shows as a run that ends on time, with cores to spare and nothing dropped."""
    rows, server = [], Server(camera_video(12, b_frames))
    with server.running():
        for count in counts:
            with tempfile.TemporaryDirectory() as out:
                cameras = [f"camera {number}={server.url}" for number in range(count)]
                began, used = time.monotonic(), time.process_time()
                result = monitor(cameras, model, Path(out), Settings(), seconds=seconds)
                took = time.monotonic() - began
            least = min(camera["observed_seconds"] for camera in result["cameras"])
            rows.append([count, took, least, (time.process_time() - used) / took])
    click.echo(table(["cameras", "run s", "least observed s", "cores used"], rows))


if __name__ == "__main__":
    main()
