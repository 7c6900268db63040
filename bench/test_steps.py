"""Times each step in each way, and checks its answer against gpunorm's with counts on the GPU."""

import os
import time
from functools import partial

import numpy as np
import pytest

from bench.gpu.jobs import EMULATED
from bench.gpu.probe import gpu_or_reason, wait_for
from bench.gpu.sizing import affordable
from bench.gpu.steps import CPU, FROM_HOST, ON_DEVICE, PLAIN, STEPS, WAYS
from gpunorm.base.options import on_host
from gpunorm.device import CpuDevice

WEIGHTS = {ON_DEVICE: 3, FROM_HOST: 2, PLAIN: 1, CPU: 1}
# The plain versions hold about eight float32 arrays of cells x 2,000 genes.
PLAIN_BYTES_PER_CELL = 64_000
# What matters most comes first.
CASES = [(step, way) for way in WAYS for step in STEPS]


def prepared(inputs, step, way, n_cells):
    device = CpuDevice() if way == CPU else gpu_or_reason()
    counts = inputs.counts(n_cells, device if way in (ON_DEVICE, PLAIN) else None)
    function, given = step.plain if way == PLAIN else step.ours, inputs.given(n_cells)

    def run():
        answer = on_host(function(counts, given, device))
        wait_for(device)
        return answer

    return run


@pytest.fixture(scope="module")
def answers():
    """Those with the counts on the GPU, by step and number of cells."""
    return {}


@pytest.mark.parametrize(("step", "way"), CASES, ids=[f"{s.name}, {way}" for s, way in CASES])
def test_step(step, way, inputs, answers, seconds_left, benchmark, record_property):
    gpu = gpu_or_reason()
    if isinstance(gpu, str) and way != CPU:
        pytest.skip(gpu)
    timing = {"step": step.name, "way": way, "bar": step.bars.get(way)}
    record_property("timing", timing)

    weights = [each.weight * WEIGHTS[how] for each, how in CASES[CASES.index((step, way)) :]]
    deadline = time.monotonic() + seconds_left * weights[0] / sum(weights)
    n_cells = inputs.n_cells
    if way == PLAIN:
        n_cells = min(n_cells, gpu.free_bytes() // PLAIN_BYTES_PER_CELL // 1000 * 1000)
    on = partial(prepared, inputs, step, way)
    if benchmark.disabled:
        on(n_cells)()
        return
    n_cells, rounds = affordable(on, n_cells, deadline)
    answer = benchmark.pedantic(on(n_cells), rounds=rounds)
    unit = "emulated_seconds" if os.environ.get(EMULATED) and way != CPU else "seconds"
    timing |= {"cells": n_cells, "rounds": rounds, unit: benchmark.stats["min"]}
    benchmark.extra_info.update(timing)

    assert np.isfinite(answer).all()
    assert answer.max() > 0
    if way == ON_DEVICE:
        answers[step.name, n_cells] = answer
    elif not isinstance(gpu, str):
        expected = answers.get((step.name, n_cells))
        expected = prepared(inputs, step, ON_DEVICE, n_cells)() if expected is None else expected
        timing["difference"] = float(np.linalg.norm(answer - expected) / np.linalg.norm(expected))
        assert timing["difference"] <= (step.plain_tolerance if way == PLAIN else step.tolerance)
