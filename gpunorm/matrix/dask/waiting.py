"""Waits for a cluster's results, and not for ever."""

import time
from collections.abc import Iterator
from typing import Any

import dask
from dask.base import get_scheduler
from scipy.sparse import issparse

from gpunorm.base.errors import DeviceError
from gpunorm.matrix.disk.budget import Budget

# A worker pauses when its memory is nearly full, and goes on if it can spill some to disk.
LONGEST_PAUSE_SECONDS, POLL_SECONDS = 20, 1
REMEDY = "Raise the workers' --memory-limit, lower their --nthreads, or use blocks of fewer cells."


def current_client() -> Any:
    """None without a cluster."""
    client = getattr(get_scheduler(), "__self__", None)
    return client if hasattr(client, "scheduler_info") else None


def computed_blocks(array: Any) -> Iterator[Any]:
    """On the host. As many are computed at a time as the budget has room for."""
    remaining, at_a_time, client = list(array.to_delayed().ravel()), 1, current_client()
    while remaining:
        wanted, remaining = remaining[:at_a_time], remaining[at_a_time:]
        found = results_of(client, client.compute(wanted)) if client else dask.compute(*wanted)
        blocks = [block.get() if hasattr(block, "get") else block for block in found]
        blocks = [block.tocsr() if issparse(block) else block for block in blocks]
        largest = max(2 * each.data.nbytes if issparse(each) else each.nbytes for each in blocks)
        at_a_time = min(max(Budget.current().kept // 2 // max(largest, 1), 1), 2 * at_a_time)
        yield from blocks


def results_of(client: Any, futures: list[Any]) -> list[Any]:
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
    """Those that have paused, if no worker is computing."""
    workers = client.scheduler_info(n_workers=-1)["workers"]
    if any(each["metrics"].get("task_counts", {}).get("executing") for each in workers.values()):
        return []
    return [address for address, each in workers.items() if each["status"] == "paused"]
