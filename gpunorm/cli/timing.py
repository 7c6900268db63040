"""Reports how long each stage of a command takes."""

import time
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def stage(done: str) -> Iterator[None]:
    started = time.perf_counter()
    yield
    announce(done, started)


def announce(done: str, started: float) -> None:
    print(f"{done} in {time.perf_counter() - started:.1f} s", flush=True)
