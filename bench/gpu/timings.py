"""Runs `pytest bench` against the clock, and gathers what it has measured."""

import time
from importlib.util import find_spec

from bench.gpu.jobs import ONE_THREAD
from bench.gpu.sizing import FIRST_SIZE

CELLS_OF_BARS, GENES_OF_BARS = 1_000_000, 16_791
# The rest is for starting up, and for a last run that takes longer than foreseen.
SHARE_PLANNED = 0.85


def _start(jobs, name, n_cells, n_genes, *options, **environment):
    sizes = f"--cells={n_cells}", f"--genes={n_genes}"
    return jobs.pytest(name, "bench/test_steps.py", *sizes, "--tb=short", *options, **environment)


def start_warm_up(jobs, n_cells, n_genes):
    """Fills Numba's and CuPy's caches while the other checks run, unless it would be no smaller."""
    if n_cells <= FIRST_SIZE:
        return None
    return _start(jobs, "warmup", FIRST_SIZE, n_genes, "--benchmark-disable", **ONE_THREAD)


def run(jobs, n_cells, n_genes, deadline):
    # gpunorm needs threadpoolctl to keep BLAS from starting threads inside its own.
    blas = {} if find_spec("threadpoolctl") else {"OPENBLAS_NUM_THREADS": "1"}
    seconds = max(SHARE_PLANNED * (deadline - time.monotonic()), 0)
    job = _start(jobs, "timings", n_cells, n_genes, f"--seconds={seconds}", **blas)
    job.finish(deadline)

    records = job.records()
    n_planned = max((each.get("collected", 0) for each in records), default=0)
    runs = [
        each["timing"] | {"passed": each["outcome"] == "passed"}
        for each in records
        if each.get("timing")
    ]
    failures = {
        each.get("test") or each["file"]: each["reason"]
        for each in records
        if each.get("outcome", "passed") != "passed"
    }
    if job.status not in (0, 1) or not records:
        failures[job.name] = job.last_words()
    n_passed = sum(each["passed"] for each in runs)
    return {
        "passed": not failures and n_passed == n_planned > 0,
        "summary": f"{n_passed} of {n_planned} timed, with answers that agree",
        "failures": failures,
        "cells": n_cells,
        "genes": n_genes,
        "runs": runs,
    }
