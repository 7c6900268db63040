"""Finds the GPU. As a job, it describes the machine."""

import os
import platform
import sys
from functools import cache
from importlib import import_module

from bench.gpu.jobs import EMULATED, record
from gpunorm.device.selection import find_gpu


@cache
def gpu_or_reason():
    if not os.environ.get(EMULATED):
        return find_gpu()
    from tests.emulator import emulated_device, unavailable_reason

    return unavailable_reason() or emulated_device(checked=False)


def wait_for(device):
    device.to_host(device.xp.zeros(1))


if __name__ == "__main__":
    if isinstance(gpu := gpu_or_reason(), str):
        sys.exit(gpu)
    names = "gpunorm", "numpy", "scipy", "numba", "cupy"
    versions = {name: import_module(name).__version__ for name in names}
    cores = len(os.sched_getaffinity(0))
    record(gpu=gpu.describe(), cores=cores, python=platform.python_version(), **versions)
