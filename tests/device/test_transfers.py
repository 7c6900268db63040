import threading
import time

import numpy as np
import pytest

import gpunorm as gn
from gpunorm.device import cuda
from gpunorm.device.base import ahead
from tests.emulator import KernelFault
from tests.emulator.streams import Event, Stream


def batches(lengths=(5, 5, 5, 0, 300, 2, 7)):
    return [(np.arange(n) + 10.0 * i, np.full(n, i, np.int32)) for i, n in enumerate(lengths)]


def streamed(device):
    return [[device.to_host(a).tolist() for a in batch] for batch in device.stream(batches())]


EXPECTED = [[array.tolist() for array in batch] for batch in batches()]


def test_batches_arrive_whole_and_in_order(device):
    assert streamed(device) == EXPECTED
    assert list(device.stream([])) == []


@pytest.mark.parametrize("shape", [(0,), (1001,), (3, 500), (50, 7)])
def test_a_large_array_goes_in_pieces_that_threads_stage(gpu, monkeypatch, shape):
    monkeypatch.setattr(cuda, "MOST_BYTES_PER_PIECE", 1000)
    monkeypatch.setattr(cuda, "BYTES_PER_THREAD", 100)
    monkeypatch.setattr(cuda, "_copying_threads", lambda: 3)
    array = np.asfortranarray(np.random.default_rng(0).integers(99, size=shape))
    np.testing.assert_array_equal(gpu.upload(array, np.float32).get(), array)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("shape", [(0,), (125,), (1001,), (3, 500)])
def test_a_large_array_comes_down_in_pieces(gpu, monkeypatch, shape, order):
    copy, pieces = cuda._copy, []

    def slowly(piece, *arguments):  # so that a buffer that is reused too early shows
        time.sleep(0.002)
        pieces.append(piece.nbytes)
        copy(piece, *arguments)

    monkeypatch.setattr(cuda, "MOST_BYTES_PER_PIECE", 1000)
    monkeypatch.setattr(cuda, "_copy", slowly)
    array, target = np.random.default_rng(0).random(shape), np.empty(shape)
    gpu.download(gpu.xp.asarray(array, order=order), target)
    np.testing.assert_array_equal(target, array)
    assert sum(pieces) == array.nbytes * (array.nbytes > 1000)
    assert max(pieces, default=0) <= 1000


def test_only_a_large_array_is_copied_from_pageable_memory(small_gpu, monkeypatch):
    monkeypatch.setattr(cuda, "MOST_BYTES_STAGED_WHOLE", 80)
    gpu = small_gpu(1 << 20)
    assert [gpu.asarray(np.arange(n), float).tolist()[-1] for n in (10, 11)] == [9, 10]
    assert gpu.xp.transfers.pageable == 88


def test_the_next_item_is_made_while_one_is_in_use():
    started = threading.Event()

    def items():
        yield 1
        started.set()
        raise OSError("unreadable")

    stream = ahead(items())
    assert next(stream) == 1
    assert started.wait(10)
    with pytest.raises(OSError, match="unreadable"):
        next(stream)


def test_the_emulator_sees_a_pinned_buffer_reused_too_early(small_gpu, monkeypatch):
    stage = cuda._PinnedBuffer.stage

    def without_waiting(buffer, arrays):
        buffer.copied = Event([])
        return stage(buffer, arrays)

    monkeypatch.setattr(cuda._PinnedBuffer, "stage", without_waiting)
    with pytest.raises(KernelFault, match="reused"):
        streamed(small_gpu(1 << 20))


def test_the_emulator_sees_a_copy_that_is_not_waited_for(small_gpu, monkeypatch):
    monkeypatch.setattr(Stream, "wait_event", lambda *_: None)
    assert streamed(small_gpu(1 << 20)) != EXPECTED


def test_the_gpu_budget_bounds_chunks(gpu):
    used = gpu.xp.get_default_memory_pool().used_bytes()
    with gn.settings.override(gpu_memory=used + 4_000_000):
        assert gpu.chunk_bytes() == gpu.tile_bytes() == 1_000_000
    with gn.settings.override(gpu_memory="1kB"), pytest.raises(gn.InputError, match="too small"):
        gpu.chunk_bytes()
