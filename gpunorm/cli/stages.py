"""Tells the user how long each stage of a command takes, and why a first run is slow."""

import gc
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from numba.core.event import Listener, install_listener

from gpunorm.base.progress import is_watched


@contextmanager
def stage(done: str) -> Iterator[None]:
    """Time a block, and say at its end what is `done`, as in "Wrote out.h5ad in 1.2 s"."""
    started = time.perf_counter()
    yield
    announce(done, started)


def announce(done: str, started: float) -> None:
    print(f"{done} in {time.perf_counter() - started:.1f} s", flush=True)


def announcing_compilation() -> AbstractContextManager[Any]:
    """While this is in force, a person at the terminal is told once that kernels are compiled."""
    return install_listener("numba:compile", _Announcer())


class _Announcer(Listener):
    """Also pauses the garbage collector, which would take an eighth of the time to compile."""

    _has_spoken, _depth = False, 0

    def on_start(self, event: Any) -> None:
        self._depth += 1
        gc.disable()
        if is_watched() and not self._has_spoken:
            self._has_spoken = True
            print("Compiling kernels on their first use; later runs are faster.", file=sys.stderr)

    def on_end(self, event: Any) -> None:
        self._depth -= 1
        if self._depth == 0:
            gc.enable()
