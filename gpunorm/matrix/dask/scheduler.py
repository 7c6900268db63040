"""Builds task graphs, and runs them on the user's scheduler within its threads and memory."""

import time
from collections.abc import Callable, Iterator
from contextvars import Context, copy_context
from functools import cached_property, partial
from typing import Any
from uuid import uuid4

import cloudpickle
import dask
import dask.threaded
import numba
from dask.base import get_scheduler
from dask.task_spec import DataNode, Task, TaskRef
from scipy.sparse import issparse

from gpunorm.base.errors import DeviceError
from gpunorm.base.progress import current_step
from gpunorm.device import Device, single_threaded_blas
from gpunorm.matrix.disk.budget import Budget

# A worker pauses when its memory is nearly full, and goes on if it can spill some to disk.
LONGEST_PAUSE_SECONDS, POLL_SECONDS = 20, 1
REMEDY = "Raise the workers' --memory-limit, lower their --nthreads, or use blocks of fewer cells."


class Scheduler:
    """Dask's current scheduler, for tasks that take `task_bytes` each (None if that is unknown).

    On a cluster, each task has one thread. On the default scheduler, only as many tasks run at once
    as fit in the memory budget, and they share the threads.
    """

    def __init__(self, device: Device, task_bytes: int | None = None) -> None:
        self._get = get_scheduler() or dask.threaded.get
        #: How many tasks run at once, and how many threads each of them may use.
        self.slots, self.threads = numba.get_num_threads(), 1
        #: The memory in which cells may be gathered, over all workers. In this process, running
        #: tasks may take as much again.
        self.gathering_bytes = Budget.current().kept

        self.is_in_process = self._get in (dask.threaded.get, dask.get)
        self._client = _current_client()
        if self._client is not None:
            workers = self._client.scheduler_info(n_workers=-1)["workers"].values()
            self.slots = max(sum(worker["nthreads"] for worker in workers), 1)
            limits = [worker["memory_limit"] for worker in workers]
            if limits and all(limits):
                self.gathering_bytes = sum(limits) // 4  # workers spill to disk from 60% on
        elif self._get is dask.threaded.get:
            all_threads = min(self.slots, dask.config.get("num_workers", None) or self.slots)
            self.slots = 1
            if task_bytes is not None and device.kind != "cuda":
                self.slots = max(min(all_threads, self.gathering_bytes // max(task_bytes, 1)), 1)
            self.threads = all_threads // self.slots
            self._get = dask.get if self.slots == 1 else partial(self._get, num_workers=self.slots)

    def compute(self, tasks: dict[Any, Any], results: list[TaskRef]) -> list[Any]:
        keys = [result.key for result in results]
        if self._client is not None:
            return _results_of(self._client, self._client.get(tasks, keys, sync=False))
        return list(self._get(tasks, keys))


class Graph:
    """The tasks of one pass, named after the current step for Dask's dashboard."""

    def __init__(self, device: Device, threads: int = 1) -> None:
        self._device = device
        self.tasks: dict[Any, Any] = {}
        self._prefix = current_step().lower().replace(" ", "_")
        self._token, self._threads = uuid4().hex, threads

    def name(self, step: str) -> str:
        return f"{self._prefix}_{step}-{self._token}"

    def share(self, function: Callable[..., Any]) -> TaskRef:
        """Add a function for `call`, which is sent to each worker once with all it refers to."""
        key = self.name(f"function{len(self.tasks)}")
        self.tasks[key] = DataNode(key, _Parcel(function, self._device))
        return TaskRef(key)

    def call(self, key: Any, shared: TaskRef, *arguments: Any) -> TaskRef:
        return self.add(key, _call, shared, self._threads, *arguments)

    def add(self, key: Any, function: Callable[..., Any], *arguments: Any) -> TaskRef:
        self.tasks[key] = Task(key, function, *arguments)
        return TaskRef(key)


class _Parcel:
    """A function that stays pickled until it is used, so that a scheduler needs no GPU for it."""

    #: Within one process, a task takes its caller's settings and GPU. Other processes have theirs.
    context = Context()
    gpu_number: int | None = None

    def __init__(self, function: Callable[..., Any], device: Device) -> None:
        self.contents = function, device
        self.context, self.gpu_number = copy_context(), device.current_number()

    @cached_property
    def contents(self) -> tuple[Callable[..., Any], Device]:
        return cloudpickle.loads(self.pickled)

    @cached_property
    def pickled(self) -> bytes:
        return cloudpickle.dumps(self.contents)

    def __getstate__(self) -> dict[str, bytes]:
        return {"pickled": self.pickled}


def _call(parcel: _Parcel, threads: int, *arguments: Any) -> Any:
    function, device = parcel.contents
    previous = numba.get_num_threads()  # a setting of the calling thread alone
    numba.set_num_threads(threads)
    try:
        with single_threaded_blas(), device.in_use(parcel.gpu_number):
            return parcel.context.copy().run(function, *arguments)
    finally:
        numba.set_num_threads(previous)


def computed_blocks(array: Any) -> Iterator[Any]:
    """An array's blocks on the host, computed as many at a time as the budget has room for."""
    remaining, at_a_time, client = list(array.to_delayed().ravel()), 1, _current_client()
    while remaining:
        wanted, remaining = remaining[:at_a_time], remaining[at_a_time:]
        found = _results_of(client, client.compute(wanted)) if client else dask.compute(*wanted)
        blocks = [block.get() if hasattr(block, "get") else block for block in found]
        blocks = [block.tocsr() if issparse(block) else block for block in blocks]
        largest = max(2 * each.data.nbytes if issparse(each) else each.nbytes for each in blocks)
        at_a_time = min(max(Budget.current().kept // 2 // max(largest, 1), 1), 2 * at_a_time)
        yield from blocks


def _current_client() -> Any:
    """The client of the current cluster, or None without one."""
    client = getattr(get_scheduler(), "__self__", None)
    return client if hasattr(client, "scheduler_info") else None


def _results_of(client: Any, futures: list[Any]) -> list[Any]:
    """Wait for a cluster's results, but not for ever where its workers lack memory."""
    from distributed import KilledWorker, wait

    last_work = time.monotonic()
    try:
        while not any(future.status == "error" for future in futures):
            try:
                wait(futures, timeout=POLL_SECONDS)
                break
            except TimeoutError:
                paused = _stalled_workers(client)
            if not paused:
                last_work = time.monotonic()
            elif time.monotonic() - last_work > LONGEST_PAUSE_SECONDS:
                raise DeviceError(
                    f"The Dask worker {paused[0]} has paused for lack of memory, and nothing is "
                    f"being computed. {REMEDY}"
                )
        return client.gather(futures)
    except KilledWorker as error:
        raise DeviceError(
            f"Workers died repeatedly, most likely for lack of memory. See their logs. {REMEDY}"
        ) from error
    finally:
        client.cancel([future for future in futures if not future.done()])


def _stalled_workers(client: Any) -> list[str]:
    """The addresses of the workers that have paused, if no worker is computing."""
    workers = client.scheduler_info(n_workers=-1)["workers"]
    if any(each["metrics"].get("task_counts", {}).get("executing") for each in workers.values()):
        return []
    return [address for address, each in workers.items() if each["status"] == "paused"]
