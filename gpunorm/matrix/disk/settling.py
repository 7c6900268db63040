"""When one chunk fails, zarr raises at once while its other chunks are still under way.

They would recreate a folder that has been cleaned up, and print their own errors at exit.
"""

import asyncio
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# Two waits would wait for each other.
_one_at_a_time = threading.Lock()


@contextmanager
def settling_zarr() -> Iterator[None]:
    """Holds an error back until zarr has finished all that it started."""
    try:
        yield
    except BaseException:
        if (runner := sys.modules.get("zarr.core.sync")) is not None:
            with _one_at_a_time:
                runner.sync(_other_tasks())
        raise


async def _other_tasks() -> None:
    while tasks := asyncio.all_tasks() - {asyncio.current_task()}:
        await asyncio.gather(*tasks, return_exceptions=True)
