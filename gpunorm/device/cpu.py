"""The host: NumPy arrays, Numba kernels on a pool of threads, and the memory that is free."""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import wait
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any

import numba
import numpy as np
import scipy.sparse

from gpunorm.base.settings import ThreadPool, settings
from gpunorm.device.base import Array, Device, Item, Result

#: For cgroup v2 and v1: the file of a group's limit, and the kinds of memory that it cannot drop.
CGROUP_FILES = {
    "memory.max": ("anon", "shmem"),
    "memory.limit_in_bytes": ("total_rss", "total_shmem"),
}
_worker = threading.local()
_threads: ContextVar[dict[int, ThreadPool]] = ContextVar("threads")
# The limit on BLAS's threads, and the number of callers that rely on it.
_lock, _users = threading.Lock(), 0
_limit: Any = None


class CpuDevice(Device):
    """Callers split work without regard to the number of threads, so results never depend on it.

    Plain threads stand in for Numba's `parallel=True`, whose thread pools abort the process when
    used from several threads at once or after a fork.
    """

    kind = "cpu"
    xp = np
    sparse = scipy.sparse

    def __init__(self, *, chunk_bytes: int = 256 << 20, tile_bytes: int = 4 << 20) -> None:
        self._chunk_bytes, self._tile_bytes = chunk_bytes, tile_bytes

    def describe(self) -> str:
        threads = numba.get_num_threads()
        return f"CPU ({threads} thread{'s' * (threads > 1)})"

    def asarray(self, array: Array, dtype: Any = None) -> Array:
        return np.asarray(array, dtype, order="C")

    def to_host(self, array: Array) -> np.ndarray:
        return np.asarray(array)

    def write(self, target: Array, values: Array) -> None:
        target[...] = values

    def download(self, array: Array, target: np.ndarray) -> None:
        target[...] = array

    def free_bytes(self) -> int:
        return available_bytes()

    def chunk_bytes(self) -> int:
        budget = settings.memory
        return self._chunk_bytes if budget is None else min(self._chunk_bytes, budget // 4)

    def tile_bytes(self) -> int:
        return self._tile_bytes

    def in_use(self, number: int | None) -> AbstractContextManager[object]:
        return _kept_threads()

    def map(self, function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        items = list(items)
        nested = getattr(_worker, "active", False)
        threads = 1 if nested else min(numba.get_num_threads(), len(items))
        with single_threaded_blas():
            if threads <= 1:
                return [function(item) for item in items]
            return _on_threads(function, items, threads)


@contextmanager
def _kept_threads() -> Iterator[ThreadPool]:
    """A pool that nested blocks share, since starting a thread takes as long as a small task."""
    if (kept := _threads.get({}).get(os.getpid())) is not None:  # threads do not survive a fork
        yield kept
        return
    with ThreadPool(max(numba.config.NUMBA_NUM_THREADS - 1, 1)) as pool:
        token = _threads.set(by_process := {os.getpid(): pool})
        try:
            yield pool
        finally:
            by_process.clear()  # a copy of this context may outlive it
            _threads.reset(token)


def _on_threads(function: Callable[[Item], Result], items: list[Item], count: int) -> list[Result]:
    """Maps on `count` threads, the caller's among them. The first item's error is the one raised.

    They share a queue, since a future for each item would cost as much as a small item.
    """
    results: list[Any] = [None] * len(items)
    errors: dict[int, BaseException] = {}
    waiting = deque(enumerate(items))

    def work() -> None:
        _worker.active, index = True, -1
        try:
            while True:
                try:
                    index, item = waiting.popleft()
                except IndexError:
                    return
                results[index] = function(item)
        except BaseException as error:
            waiting.clear()
            errors[index if isinstance(error, Exception) else -1] = error  # an interrupt goes first
        finally:
            _worker.active = False

    with _kept_threads() as pool:
        helpers = [pool.submit(work) for _ in range(count - 1)]
        work()
        wait([helper for helper in helpers if not helper.cancel()])
    if errors:
        raise errors.pop(min(errors))
    return results


@contextmanager
def single_threaded_blas() -> Iterator[None]:
    """Keeps BLAS from starting threads of its own inside ours. The limit is process-wide, so the
    first caller sets it and the last one lifts it."""
    global _users, _limit
    with _lock:
        if _users == 0 and (controller := _controller()) is not None:
            _limit = controller.limit(limits=1, user_api="blas")
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if _users == 0 and _limit is not None:
                _limit.restore_original_limits()


@cache
def _controller() -> Any:
    # Only speed depends on it, and a bare GPU node should be able to run a checkout without it.
    if find_spec("threadpoolctl") is None:
        return None
    import scipy.linalg  # noqa: F401  (it loads a second BLAS, which the controller must see)
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


def available_bytes() -> int:
    """How much more host memory this process can take."""
    if sys.platform == "linux":
        free = _amounts(Path("/proc/meminfo"))["MemAvailable:"] * 1024
        return max(min([free, *_left_in_control_groups()]), 0)
    if sys.platform == "win32":  # where an allocation that cannot be met fails at once
        return sys.maxsize
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _left_in_control_groups() -> Iterator[int]:
    """Containers and job schedulers set limits that /proc/meminfo does not show.

    proclimits's own figure counts active page cache as used, which two reads of a file can fill.
    """
    for group, (file, held) in product(_control_groups(), CGROUP_FILES.items()):
        with suppress(OSError, ValueError):  # the other version's file; or "max", for no limit
            limit, usage = int((group / file).read_text()), _amounts(group / "memory.stat")
            yield limit - sum(usage.get(name, 0) for name in held)


@cache
def _control_groups() -> list[Path]:
    """The folders of this process's cgroup for memory, and of all above it."""
    if find_spec("proclimits") is None:  # as on a bare GPU node
        return []
    import proclimits

    source = proclimits.describe().memory_source
    return [Path(level) for level in source.levels] if source else []


def _amounts(table: Path) -> dict[str, int]:
    lines = map(str.split, table.read_text().splitlines())
    return {name: int(amount) for name, amount, *_ in lines}
