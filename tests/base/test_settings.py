import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import gpunorm as gn
from gpunorm.device import CpuDevice
from gpunorm.device.base import ahead


@pytest.mark.parametrize(
    ("size", "expected"),
    [("4GB", 4 * 10**9), ("4g", 4 * 10**9), ("1.5 MiB", 3 << 19), ("700", 700), (2e9, 2 * 10**9)],
)
def test_sizes(size, expected):
    with gn.settings.override(memory=size):
        assert gn.settings.memory == expected
    assert gn.settings.memory is None


@pytest.mark.parametrize("size", ["much", "", "-1GB", "0", "4 GB each", 0, True, float("nan")])
def test_what_is_no_size(size):
    with pytest.raises(gn.InputError, match="not an amount of memory"):
        gn.settings.memory = size


def test_mistakes_change_nothing(tmp_path):
    with pytest.raises(AttributeError, match="gpu_memory, memory, scratch"):
        gn.settings.memroy = "4GB"
    override = gn.settings.override(memory="1GB", scratch=tmp_path / "missing")
    with pytest.raises(gn.InputError, match="does not exist"), override:
        pass
    assert (gn.settings.memory, gn.settings.scratch) == (None, None)


def test_an_override_stays_in_its_thread_and_in_the_work_that_it_starts():
    def seen(_=None):
        return gn.settings.memory

    with ThreadPoolExecutor(1) as other, gn.settings.override(memory="1GB"):
        assert other.submit(seen).result() is None
        assert CpuDevice().map(seen, range(4)) == [10**9] * 4
        assert list(ahead(map(seen, range(2)))) == [10**9] * 2


def test_overrides_that_end_out_of_order():
    entered, released = threading.Event(), threading.Event()

    def hold():
        with gn.settings.override(memory="2GB"):
            entered.set()
            released.wait(10)
            return gn.settings.memory

    with ThreadPoolExecutor(1) as other:
        with gn.settings.override(memory="1GB"):
            held = other.submit(hold)
            entered.wait(10)
        released.set()
    assert (held.result(), gn.settings.memory) == (2 * 10**9, None)
