"""A network namespace for the test session, and a record of what tries to leave it."""

import ctypes
import os
import shutil
import socket
import struct
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

CLONE_NEWUSER, CLONE_NEWNET = 0x10000000, 0x40000000
ETH_P_IP, SO_ATTACH_FILTER = 0x0800, 26
# Stands for the machine's outside address, which no server may listen on.
OUTSIDE = "198.51.100.7"
# Classic BPF: keep a packet if it goes beyond 127.0.0.0/8, or is UDP, as a local lookup is.
FILTER = [
    (0x30, 0, 0, 16),  # the destination's first byte
    (0x15, 0, 2, 127),
    (0x30, 0, 0, 9),  # the protocol
    (0x15, 0, 1, socket.IPPROTO_UDP),
    (0x06, 0, 0, 200),  # keep
    (0x06, 0, 0, 0),  # drop
]
_isolated = False


def isolate():
    """Move this process to a network that holds loopback alone, where the system allows it."""
    global _isolated
    if sys.platform != "linux" or not shutil.which("ip"):
        return False
    user, group = os.getuid(), os.getgid()
    if ctypes.CDLL(None).unshare(CLONE_NEWNET | (CLONE_NEWUSER if user else 0)):
        return False
    if user:
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"0 {user} 1")
        Path("/proc/self/gid_map").write_text(f"0 {group} 1")
    ip("link set lo up")
    _isolated = True
    return True


def ip(command):
    subprocess.run(["ip", *command.split()], check=True)


@contextmanager
def watching():
    """Route every address to loopback. Yields a function that lists the attempts since its last
    call, by any process: connections beyond 127.0.0.0/8, and name lookups."""
    assert _isolated, "this would cut the machine off"
    with socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM, socket.htons(ETH_P_IP)) as tap:
        program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *op) for op in FILTER))
        where = struct.pack("HP", len(FILTER), ctypes.addressof(program))
        tap.setsockopt(socket.SOL_SOCKET, SO_ATTACH_FILTER, where)
        tap.setblocking(False)

        def attempts():
            found = set()
            with suppress(BlockingIOError):
                while packet := tap.recv(200):
                    if packet[9] == socket.IPPROTO_ICMP:  # Loopback's refusal of a lookup.
                        continue
                    port = int.from_bytes(packet[22:24])
                    name = packet[40:].partition(b"\0")[0] if port == 53 else b""
                    found.add((socket.inet_ntoa(packet[16:20]), port, name))
            return found

        ip(f"address add {OUTSIDE} dev lo")
        ip(f"route add local default dev lo src {OUTSIDE} table main")
        try:
            attempts()  # Packets from before the filter.
            yield attempts
        finally:
            ip("route del local default table main")
            ip(f"address del {OUTSIDE}/32 dev lo")
