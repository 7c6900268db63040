"""Runs a script in a new process, on this checkout or on an earlier release."""

import io
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from bench.measure import report

CHECKOUT = Path(__file__).parents[1]
#: The earlier release with which the suites compare.
RELEASE = "0.3.0"
COMMITS = {RELEASE: "fb068f4"}
PRINT_PEAK = """
import re
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


@dataclass(frozen=True)
class Run:
    seconds: float
    #: Of resident memory.
    peak_gigabytes: float
    #: What the script printed.
    lines: list[str]

    @property
    def stages(self) -> list[list[str]]:
        """What a command did, and how long that took."""
        return [line.rsplit(" in ", 1) for line in self.lines if line.endswith(" s")]

    def report(self, name: str, *notes: str) -> None:
        peak = f"peak {self.peak_gigabytes:.2f} GB resident"
        report(name, f"{self.seconds:.1f} s", "; ".join([peak, *notes]))
        for done, took in self.stages:
            report(f"  {done.partition(' /')[0]}", took)


@cache
def _unpacked(release: str) -> tempfile.TemporaryDirectory:
    folder = tempfile.TemporaryDirectory()
    command = ["git", "archive", COMMITS[release], "gpunorm", "kernels"]
    with tarfile.open(fileobj=io.BytesIO(subprocess.check_output(command, cwd=CHECKOUT))) as tar:
        tar.extractall(folder.name, filter="data")
    return folder


def in_new_process(
    script: str, *arguments: object, release: str | None = None, threads: int = 2
) -> Run:
    """The first run of the release compiles its kernels, so give it a small input first."""
    code = _unpacked(release).name if release else CHECKOUT
    limits = dict.fromkeys(("NUMBA_NUM_THREADS", "OMP_NUM_THREADS"), str(threads))
    command = [sys.executable, "-c", script + PRINT_PEAK, *map(str, arguments)]
    started = time.perf_counter()
    output = subprocess.check_output(command, text=True, cwd=code, env=os.environ | limits)
    *lines, peak = output.splitlines()
    return Run(time.perf_counter() - started, int(peak) * 1024 / 1e9, lines)
