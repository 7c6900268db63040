import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

import numpy as np
import pytest

import gpunorm as gn
from gpunorm.device import CpuDevice, cpu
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


MB = 10**6
JOB = "slurm/uid_1000/job_7"
STEP, TASK = f"{JOB}/step_0", f"{JOB}/step_0/task_0"


@pytest.fixture(params=[1, 2], ids=["v1", "v2"])
def set_group(request, tmp_path, monkeypatch):
    """Puts this process in a made-up tree of Slurm's. Gives a function that sets a group, in MB."""
    proclimits = pytest.importorskip("proclimits")
    if sys.platform != "linux":
        pytest.skip("cgroups are Linux's")
    is_v1, mount = request.param == 1, tmp_path / "cgroup"
    kind = "cgroup cgroup rw,memory" if is_v1 else "cgroup2 cgroup2 rw"
    for name, text in {
        "CGROUP": f"4:memory:/{TASK}\n0::/\n" if is_v1 else f"0::/{TASK}\n",
        "MOUNTINFO": f"40 36 0:36 / {mount} rw,relatime - {kind}\n",
    }.items():
        (tmp_path / name).write_text(text)
        monkeypatch.setattr(f"proclimits._cgroup._PROC_SELF_{name}", tmp_path / name)

    def set_group(name, limit=None, anon=0, shmem=0, active=0, inactive=0):
        cache = {"shmem": shmem, "active_file": active, "inactive_file": inactive}
        usage = (anon + sum(cache.values())) * MB
        if is_v1:  # without "total_", an entry leaves out the groups below
            files = {
                "limit_in_bytes": limit * MB if limit else 2**63 - 4096,
                "usage_in_bytes": usage,
            }
            stat = {"rss": 0, "total_rss": anon} | {f"total_{k}": v for k, v in cache.items()}
        else:
            files = {"max": limit * MB if limit else "max", "current": usage}
            stat = {"anon": anon} | cache
        files["stat"] = "\n".join(f"{key} {value * MB}" for key, value in stat.items())
        (mount / name).mkdir(parents=True, exist_ok=True)
        for file, content in files.items():
            (mount / name / f"memory.{file}").write_text(f"{content}\n")

    for name in TASK, STEP, JOB:
        set_group(name)
    proclimits.clear_cache()
    cpu._control_groups.cache_clear()
    yield set_group
    proclimits.clear_cache()
    cpu._control_groups.cache_clear()


def test_a_limit_on_a_parent_group_bounds_the_free_memory(set_group):
    assert 100 * MB < cpu.available_bytes() < 2**50
    set_group(STEP, limit=100, anon=10)
    assert cpu.available_bytes() == 90 * MB
    set_group(JOB, limit=100, anon=30, shmem=5)  # with another step, and its files in /dev/shm
    assert cpu.available_bytes() == 65 * MB
    set_group(JOB, limit=100, anon=101)
    assert cpu.available_bytes() == 0


def test_page_cache_counts_as_free(set_group):
    set_group(JOB, limit=100, anon=10, active=80, inactive=10)
    assert cpu.available_bytes() == 90 * MB


def test_without_proclimits_the_machine_sets_the_free_memory(set_group, monkeypatch):
    set_group(JOB, limit=100)
    monkeypatch.setitem(sys.modules, "proclimits", None)
    assert cpu.available_bytes() > 100 * MB
