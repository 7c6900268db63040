"""Tells the user how long each stage of a command takes, and why a first run is slow."""

import atexit
import gc
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from subprocess import DEVNULL, Popen
from typing import Any

from numba.core.event import Listener, install_listener

from gpunorm.base.progress import is_watched

#: Numba compiles on one core, so a second process fills the cache for the stages after pooling.
LATER_STAGES = """from gpunorm import pp, simulate
adata = simulate(n_cells=600, n_genes=3000, depth=0.1, device="cpu")
adata.X = adata.X.astype("float32")
pp.embed(adata, n_top_genes=2000, device="cpu"), pp.highly_deviant_genes(adata, device="cpu")"""


@contextmanager
def stage(done: str) -> Iterator[None]:
    """Time a block, and say at its end what is `done`, as in "Wrote out.h5ad in 1.2 s"."""
    started = time.perf_counter()
    yield
    announce(done, started)


def announce(done: str, started: float) -> None:
    print(f"{done} in {time.perf_counter() - started:.1f} s", flush=True)


def announcing_compilation(compile_ahead: bool = False) -> AbstractContextManager[Any]:
    """While this is in force, a person at the terminal is told once that kernels are compiled."""
    return install_listener("numba:compile", _Announcer(compile_ahead))


class _Announcer(Listener):
    def __init__(self, compile_ahead: bool) -> None:
        self._compile_ahead, self._is_first, self._depth = compile_ahead, True, 0

    def on_start(self, event: Any) -> None:
        self._depth += 1
        gc.disable()  # collecting would take an eighth of the time to compile
        if self._is_first and is_watched():
            print("Compiling kernels on their first use; later runs are faster.", file=sys.stderr)
        if self._is_first and self._compile_ahead:
            with suppress(OSError):
                command = [sys.executable, "-P", "-c", LATER_STAGES]
                atexit.register(Popen(command, stdout=DEVNULL, stderr=DEVNULL).kill)
        self._is_first = False

    def on_end(self, event: Any) -> None:
        self._depth -= 1
        if self._depth == 0:
            gc.enable()
