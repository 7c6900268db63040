"""Flat arrays under gzip read and write as they do through HDF5 itself."""

import threading
import zlib

import numpy as np
import pytest
import scipy.sparse as sp

from gpunorm import InputError
from gpunorm.matrix.disk.budget import FRESH
from gpunorm.matrix.disk.files import StoredArray, read_flat
from gpunorm.matrix.disk.writing import hdf5_writer, write_blocks

anndata = pytest.importorskip("anndata")
h5py = pytest.importorskip("h5py")

NUMBERS = np.random.default_rng(0).integers(-(2**62), 2**62, 1050)
GZIP = {"chunks": (100,), "compression": "gzip"}


@pytest.fixture
def file(tmp_path):
    with h5py.File(tmp_path / "arrays.h5", "w") as opened:
        yield opened


@pytest.mark.parametrize("dtype", ["<f4", ">i4", "<i8", "<u2", "g"])
@pytest.mark.parametrize("filters", [{}, {"shuffle": True}, {"fletcher32": True}])
def test_any_part_reads_as_it_was_written(file, dtype, filters):
    values = NUMBERS.astype(dtype)
    array = file.create_dataset("values", data=values, **GZIP, **filters)
    for part in slice(None), slice(0, 0), slice(130, 170), slice(99, 301), slice(1000, 2000):
        np.testing.assert_array_equal(read_flat(array, part), values[part])


@pytest.mark.parametrize("shuffle", [False, True])
def test_whole_chunks_do_not_go_through_hdf5s_filters(file, shuffle, monkeypatch):
    array = file.create_dataset("values", data=NUMBERS, shuffle=shuffle, **GZIP)
    for name in "__getitem__", "read_direct":
        monkeypatch.delattr(h5py.Dataset, name)
    np.testing.assert_array_equal(read_flat(array), NUMBERS)


def test_other_threads_leave_h5py_alone(file):
    """It holds its lock while it visits a file, so they would wait for ever."""
    array, callers = file.create_dataset("values", (10**5,), np.int64, **GZIP), set()
    array[::100] = 1

    class Watched:
        def __getattr__(self, name):
            callers.add(threading.get_ident())
            return getattr(array, name)

    assert read_flat(Watched()).sum() == 1000
    assert callers == {threading.get_ident()}


def test_chunks_that_are_unwritten_or_not_compressed(file):
    array = file.create_dataset("values", (300,), np.int64, fillvalue=7, **GZIP)
    array[:100] = NUMBERS[:100]
    array.id.write_direct_chunk((200,), NUMBERS[200:300].tobytes(), filter_mask=1)
    np.testing.assert_array_equal(read_flat(array), array[...])
    assert (read_flat(array)[100:200] == 7).all()


@pytest.mark.parametrize("damage", ["a bit", "its end", "too few values"])
def test_a_damaged_chunk_is_an_error(file, damage):
    array = file.create_dataset("values", data=NUMBERS, **GZIP)
    stored = bytearray(array.id.read_direct_chunk((500,))[1])
    stored[400] ^= damage == "a bit"
    spoilt = {"its end": stored[:-9], "too few values": zlib.compress(NUMBERS[:50])}
    array.id.write_direct_chunk((500,), spoilt.get(damage, stored))
    with pytest.raises(InputError, match="damaged"):
        StoredArray(array, np.int64).read(slice(0, 1050), FRESH)


@pytest.mark.parametrize("shuffle", [False, True])
def test_blocks_that_end_inside_chunks_are_written_whole(tmp_path, monkeypatch, shuffle):
    monkeypatch.setattr("gpunorm.matrix.disk.writing.STORED_CHUNK_BYTES", 400)
    X = sp.random(90, 50, 0.3, "csr", np.float32, 0)
    blocks = [X[:1], X[1:2], X[2:40], X[40:41] * 0, X[41:]]
    blocks[3].eliminate_zeros()
    with hdf5_writer(tmp_path / "out.h5") as writer:
        write_blocks(writer, "X", blocks, X.shape, {"compression": "gzip", "shuffle": shuffle})
    with h5py.File(tmp_path / "out.h5") as written:
        assert (anndata.io.read_elem(written["X"]) != sp.vstack(blocks)).nnz == 0


@pytest.mark.parametrize("filters", [{}, GZIP, GZIP | {"shuffle": True}])
def test_indices_are_narrowed_only_if_they_fit(file, filters):
    array = file.create_dataset("genes", data=np.arange(1050) * 256, dtype=np.int64, **filters)
    found = read_flat(array, slice(30, 777), dtype=np.int32)
    np.testing.assert_array_equal(found, array[30:777].astype(np.int32), strict=True)
    array[500] = 2**32 + 1
    with pytest.raises(InputError, match="out of range"):
        read_flat(array, dtype=np.int32)
