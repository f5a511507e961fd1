"""A TCP relay in front of a test's server, to inject outages without restarting it."""

import math
import select
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit


class Forward(socketserver.BaseRequestHandler):
    def handle(self):
        with suppress(OSError), socket.create_connection(self.server.target) as target:
            other = {self.request: target, target: self.request}
            while True:
                source = select.select(list(other), [], [])[0][0]
                if not (data := source.recv(1 << 16)) or self.server.is_cut:
                    return
                self.server.break_after -= len(data)
                if self.server.break_after < 0:
                    self.server.break_after = math.inf
                    return
                other[source].sendall(data)


class Relay(socketserver.ThreadingTCPServer):
    daemon_threads = True
    is_cut = False
    break_after = math.inf
    """Bytes until it drops one connection."""

    def __init__(self, url):
        super().__init__(("127.0.0.1", 0), Forward)
        self.target = ("127.0.0.1", urlsplit(url).port)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    @contextmanager
    def cut(self):
        self.is_cut = True
        yield
        self.is_cut = False
