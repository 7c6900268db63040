"""The job that compute-sanitizer watches: the routines of `gpunorm check`, on the GPU alone."""

import sys
import time
from typing import Any

from bench.gpu.jobs import record
from bench.gpu.probe import gpu_or_reason, wait_for
from gpunorm.cli.check import routines


class Unpooled:
    """Gives each array its own `cudaMalloc`, since a pool's blocks hide overruns and stale bytes.

    It poses as an empty pool, because gpunorm would put one of its own over a plain allocator.
    """

    def __init__(self, cupy: Any) -> None:
        cupy.cuda.set_allocator(None)
        self._allocate = cupy.cuda.get_allocator()

    def malloc(self, size: int) -> Any:
        return self._allocate(size)

    def get_limit(self) -> int:
        return 0

    free_bytes = used_bytes = get_limit


def run(gpu, deadline):
    """Begins no routine after the deadline, so that the sanitizer gets to print its summary."""
    launched, launch = set(), gpu.launch

    def recording(file, kernel, *arguments, **options):
        launch(file, kernel, *arguments, **options)
        launched.add(kernel)

    gpu.launch = recording
    gpu.xp.cuda.set_allocator(Unpooled(gpu.xp).malloc)
    for routine in routines():
        if time.monotonic() > deadline:
            record(left_out=routine.name)
            continue
        print(routine.name)
        routine.run(gpu)
        wait_for(gpu)
        record(routine=routine.name, kernels=sorted(launched))


if __name__ == "__main__":
    if isinstance(found := gpu_or_reason(), str):
        sys.exit(found)
    run(found, float(sys.argv[1]))
