"""Messages between the driver and work that has already started. Its process loads no PyTorch."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import ray
from ray import cloudpickle

from calfnet.services.nodes import beside_driver


class _Letters:
    def __init__(self) -> None:
        self.waiting: dict[str, list[bytes]] = defaultdict(list)

    def put(self, address: str, letter: bytes) -> None:
        self.waiting[address].append(letter)

    def take(self, address: str) -> list[bytes]:
        return self.waiting.pop(address, [])


@dataclass(frozen=True)
class Mailbox:
    letters: Any

    def put(self, address: str, message: Any) -> None:
        ray.get(self.letters.put.remote(address, cloudpickle.dumps(message)))

    def take(self, address: str) -> list[Any]:
        """All that was put there since the last call, in order."""
        return [cloudpickle.loads(each) for each in ray.get(self.letters.take.remote(address))]


@contextmanager
def open_mailbox() -> Iterator[Mailbox]:
    letters = beside_driver(_Letters).remote()
    try:
        yield Mailbox(letters)
    finally:
        ray.kill(letters)
