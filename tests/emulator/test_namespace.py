"""The stand-in for CuPy computes as NumPy does, and refuses what CuPy would."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.emulator import OutOfMemoryError, emulated_device

HOST = np.arange(6.0).reshape(2, 3)

ACCEPTED = [
    "2 * x - np.float32(1)",
    "np.float64(2) ** x",
    "np.float64(2) < x",
    "~(x > 1) | (x == 4)",
    "x @ x.T",
    "x[x > 2]",
    "x[:, xp.asarray([2, 0])]",
    "x[1, 2]",
    "x.astype(np.float32).reshape(-1).view(np.int32)",
    "x.sum()",
    "x.max(axis=1, keepdims=True)",
    "xp.concatenate([x, -x], axis=1)",
    "xp.count_nonzero(x)",
    "xp.log(x - 1) / 0",
    "xp.maximum(x, 2, out=x)",
    "xp.where(x > 2, x, 0)",
    "xp.lexsort(xp.stack([x[0], -x[1]]))",
    "xp.fft.irfft(xp.fft.rfft(x, axis=0), 2, axis=0)",
    "xp.linalg.solve(x @ x.T, x)",
    "xp.linalg.eigh(x @ x.T)[0]",
]

REFUSED = {
    TypeError: [
        "x + HOST",
        "HOST + x",
        "HOST @ x.T",
        "HOST.__iadd__(x)",
        "x * [1, 2, 3]",
        "x + np.asarray(1.0)",
        "x[np.array([0])]",
        "x[:, np.array([0])]",
        "HOST[xp.asarray([0])]",
        "x.__setitem__(0, HOST[0])",
        "x.__setitem__(0, [1, 2, 3])",
        "np.asarray(x)",
        "np.log(x)",
        "np.sum(x)",
        "range(x.argmax())",
        "xp.sum(HOST)",
        "xp.sum([1, 2])",
        "xp.concatenate([x, HOST])",
        "xp.lexsort((x[0], x[1]))",
        "xp.add(x, 1, out=HOST)",
        "xp.add(x, 1, where=x > 1)",
        "xp.max(x, initial=0)",
        "x.sum(where=x > 1)",
        "xp.argsort(x, stable=True)",
        "xp.add.at(x > 1, 0, True)",
        "x.astype(int, casting='safe')",
        "x.astype(int).__imul__(0.5)",
        "x.set(HOST.astype(np.float32))",
        "x.set(x)",
    ],
    ValueError: [
        "x.set(HOST[0])",
        "x.astype(object)",
        "xp.sort(x, kind='quicksort')",
        "xp.linalg.solve(xp.ones((4, 2, 2)), x)",
    ],
    RuntimeError: ["x[:, :2].set(HOST[:, :2])"],
    IndexError: ["x[xp.asarray([2])]"],
    AttributeError: [
        "xp.errstate",
        "xp.random",
        "xp.add.reduceat",
        "xp.linalg.no_such",
        "x.ctypes",
    ],
}


@pytest.mark.parametrize("code", ACCEPTED)
@pytest.mark.filterwarnings("error")
def test_results_are_numpys_and_stay_on_the_device(xp, code):
    result = eval(code, {"np": np, "xp": xp, "x": xp.asarray(HOST)})
    assert isinstance(result, xp.ndarray)
    assert xp.transfers.to_host == 0
    with np.errstate(all="ignore"):
        expected = eval(code, {"np": np, "xp": np, "x": HOST.copy()})
    assert_allclose(result.get(), expected, atol=1e-12, strict=True)


@pytest.mark.parametrize(
    ("error", "code"), [(error, code) for error, codes in REFUSED.items() for code in codes]
)
def test_refusals(xp, error, code):
    with pytest.raises(error):
        eval(code, {"np": np, "xp": xp, "x": xp.asarray(HOST), "HOST": HOST.copy()})


def test_in_place_operators_and_single_elements_share_storage(xp):
    x = alias = xp.asarray(HOST)
    element = x[1, 2]
    x += 1
    x[0] *= 2
    assert x is alias
    assert x.tolist() == [[2, 4, 6], [4, 5, 6]]
    assert float(element) == 6


def test_transfers_copy_and_are_counted(xp):
    host = HOST.copy()
    x = xp.asarray(host)
    assert xp.asarray(x) is x
    host[:] = 0
    x.get()[:] = 0
    assert int(x.sum()) == 15
    x.set(host)
    assert (xp.transfers.to_device, xp.transfers.to_host) == (96, 56)


def test_fresh_memory_is_poisoned(xp):
    assert np.isnan(xp.empty((2, 2), np.float32).get()).all()
    assert (xp.empty_like(xp.zeros(3, np.int32)).get() > 2**30).all()


def test_layouts_are_cupys(xp):
    x = xp.asarray(HOST)
    assert (x.T + 1).flags.c_contiguous
    assert not xp.fft.rfft(x, axis=0).flags.c_contiguous
    assert not xp.linalg.eigh(x @ x.T)[1].flags.c_contiguous


def test_sorting_is_stable(xp):
    keys = np.arange(1000) % 3
    assert_array_equal(xp.argsort(xp.asarray(keys)).get(), np.argsort(keys, kind="stable"))


def test_a_singular_matrix_raises_nothing(xp):
    assert np.isnan(xp.linalg.solve(xp.zeros((2, 2)), xp.ones(2)).get()).all()
    assert np.isnan(xp.linalg.cholesky(-xp.eye(2)).get()).all()


def test_memory_is_held_until_the_last_view_goes():
    device = emulated_device(free_bytes=4096)
    x = device.xp.zeros(256)
    view = x[:10].reshape(2, 5).T
    del x
    assert device.free_bytes() == 2048
    del view
    assert device.free_bytes() == 4096
    assert device.xp.memory.peak_bytes == 2048


def test_an_allocation_past_the_free_memory_fails():
    xp = emulated_device(free_bytes=4096).xp
    x = xp.zeros(300)
    with pytest.raises(OutOfMemoryError):
        x + 1
    with pytest.raises(MemoryError):
        xp.empty((1 << 30, 1 << 20))
    assert xp.cuda.runtime.memGetInfo() == (4096 - 2560, 4096)


def test_the_device_describes_itself():
    assert emulated_device().describe() == "Emulated GPU (8 GiB)"


def test_waits_for_the_gpu_are_counted(xp):
    x = xp.arange(5)
    doubled = (x * 2)[x]
    assert (xp.work.operations, xp.work.synchronizations) == (3, 0)
    for waits, call in enumerate([x.get, lambda: x[x > 1], lambda: xp.flatnonzero(doubled)], 1):
        call()
        assert xp.work.synchronizations == waits
