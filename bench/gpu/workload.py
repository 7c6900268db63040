"""The job that compute-sanitizer watches: the routines of `gpunorm check`, on the GPU alone."""

import os
import sys
import time

from bench.gpu.jobs import EMULATED, record
from bench.gpu.probe import gpu_or_reason, wait_for
from gpunorm.cli.routines import routines


def run(gpu, deadline):
    """Begins no routine after the deadline, so that the sanitizer gets to print its summary."""
    launched, launch = set(), gpu.launch

    def recording(file, kernel, *arguments, **options):
        launch(file, kernel, *arguments, **options)
        launched.add(kernel)

    gpu.launch = recording
    for routine in routines():
        if time.monotonic() > deadline:
            record(left_out=routine.name)
            continue
        print(routine.name)
        routine.run(gpu)
        wait_for(gpu)
        record(routine=routine.name, kernels=sorted(launched))


if __name__ == "__main__":
    if not os.environ.get(EMULATED):
        import cupy

        # Within a block of CuPy's pool, no stray access or unwritten byte would be seen.
        cupy.cuda.set_allocator(None)
    if isinstance(found := gpu_or_reason(), str):
        sys.exit(found)
    run(found, float(sys.argv[1]))
