import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

import numpy as np
import pytest

import gpunorm as gn
from gpunorm.device import CpuDevice
from tests.matrices import small_counts


def test_calls_from_several_threads_agree_and_leave_blas_as_it_was():
    threadpoolctl = pytest.importorskip("threadpoolctl")
    X, _ = small_counts(n_cells=1000)
    expected = gn.size_factors(X, device="cpu")
    before = threadpoolctl.threadpool_info()
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: gn.size_factors(X, device="cpu"), range(8)))
    np.testing.assert_array_equal(results, [expected] * 8)
    assert threadpoolctl.threadpool_info() == before


def test_of_several_failing_items_the_first_is_reported(monkeypatch):
    monkeypatch.setattr("numba.get_num_threads", lambda: 2)
    second_failed, started = threading.Event(), []

    def fail(item):
        started.append(item)
        second_failed.set() if item else second_failed.wait()
        raise ValueError(f"item {item}")

    with pytest.raises(ValueError, match="item 0"):
        CpuDevice().map(fail, range(100))
    assert sorted(started) == [0, 1]
    assert CpuDevice().map(abs, range(0, -100, -1)) == list(range(100))


def test_a_call_keeps_its_threads_and_leaves_none(monkeypatch):
    monkeypatch.setattr("numba.get_num_threads", lambda: 2)
    device, both, before = CpuDevice(), threading.Barrier(2), threading.active_count()

    def threads():
        return set(device.map(lambda _: (both.wait(), threading.current_thread())[1], range(2)))

    with device.in_use(None):
        first, later, context = threads(), threads(), copy_context()
        assert all(thread.is_alive() for thread in first | later)
    assert threading.active_count() <= before
    assert len(context.run(threads)) == 2
