"""Counts on disk give the answers of counts in memory, within the budget."""

import os
import tracemalloc
from itertools import pairwise

import numpy as np
import pytest
import scipy.sparse as sp

import gpunorm as gn
from gpunorm.base.errors import if_too_large
from gpunorm.device import CpuDevice
from gpunorm.matrix import as_counts
from gpunorm.matrix.disk.budget import FRESH, Recycler
from gpunorm.matrix.disk.files import StoredArray, is_on_disk, read_flat
from gpunorm.matrix.disk.packed import Spool
from gpunorm.matrix.disk.source import DiskSource
from gpunorm.matrix.opening import as_source
from gpunorm.matrix.source import RowMatrix
from tests.matrices import HOST_FORMS, dense, small_counts

anndata = pytest.importorskip("anndata")
h5py = pytest.importorskip("h5py")
zarr = pytest.importorskip("zarr")
pytestmark = pytest.mark.filterwarnings("ignore:.*(zarr v3|autoshard|auto.shard)")

X = small_counts(n_cells=600, n_genes=200, depth=3)[0].astype(np.float32)
X[7, 5], X[:, 3] = 70_000, 0
POOLING = {"max_cluster_size": 40}
EXPECTED = gn.pooled_size_factors(X, device="cpu", **POOLING)
LOGGED = np.log1p(X / EXPECTED.size_factors[:, None])
LAYOUTS = {"csr": sp.csr_matrix, "csc": sp.csc_matrix, "dense": np.asarray}
TIGHT = "300kB"


@pytest.fixture
def stored(tmp_path):
    """Writes a matrix, and opens it read-only. Temporary files go to the folder `scratch`."""

    def store(matrix, kind="h5", **options):
        path = tmp_path / f"counts.{kind}"
        if kind == "zarr":
            group = zarr.open_group(path, mode="w")
            anndata.io.write_elem(group, "X", matrix, dataset_kwargs=options)
            element = zarr.open_group(path, mode="r")["X"]
        else:
            options = {"compression": "gzip"} if kind == "gzip" else {}
            with h5py.File(path, "w") as file:
                anndata.io.write_elem(file, "X", matrix, dataset_kwargs=options)
            element = h5py.File(path)["X"]
        return anndata.io.sparse_dataset(element) if sp.issparse(matrix) else element

    (tmp_path / "scratch").mkdir()
    with gn.settings.override(scratch=tmp_path / "scratch", memory=TIGHT):
        yield store
    assert list((tmp_path / "scratch").iterdir()) == []


def loaded(matrix):
    return dense(matrix[:] if is_on_disk(matrix) else matrix)


def check_one_answer(matrix, device):
    found = gn.pooled_size_factors(matrix, device=device, **POOLING)
    np.testing.assert_array_equal(found.clusters, EXPECTED.clusters)
    np.testing.assert_allclose(found.size_factors, EXPECTED.size_factors, rtol=1e-9)
    logged = gn.log_normalize(matrix, found.size_factors, device=device)
    np.testing.assert_allclose(loaded(logged), LOGGED, rtol=1e-6)
    return logged


@pytest.mark.parametrize(
    ("kind", "memory"), [("h5", TIGHT), ("h5", None), ("gzip", "777kB"), ("zarr", "555kB")]
)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_one_answer(stored, layout, kind, memory):
    gn.settings.memory = memory
    logged = check_one_answer(stored(LAYOUTS[layout](X), kind), "cpu")
    assert EXPECTED.clusters.max() > 0
    assert is_on_disk(logged) == (memory is not None)
    assert sp.issparse(logged[:1]) == (layout != "dense")


@pytest.mark.parametrize("batch", [None, np.arange(600) % 3], ids=["one batch", "batches"])
def test_count_models(stored, batch):
    options = {"batch": batch, "device": "cpu"}
    matrix = as_counts(stored(sp.csr_matrix(X)), "cpu")
    deviance = gn.gene_deviance(matrix, **options)
    np.testing.assert_allclose(deviance, gn.gene_deviance(X, **options), rtol=1e-9)
    residuals = gn.null_residuals(matrix, **options)
    assert is_on_disk(residuals)
    np.testing.assert_allclose(residuals, gn.null_residuals(X, **options), atol=1e-5)
    found, expected = (gn.residual_pca(counts, 2, **options) for counts in (matrix, X))
    np.testing.assert_allclose(found.variance, expected.variance, rtol=1e-5)
    np.testing.assert_allclose(found.scores, expected.scores, atol=1e-5 * expected.scores.max())


def test_the_default_embedding(stored, fast_device):
    found = gn.embed(stored(sp.csr_matrix(X)), 2, device=fast_device).scores
    expected = gn.embed(X, 2, device="cpu").scores
    np.testing.assert_allclose(found, expected, atol=1e-5 * np.abs(expected).max())


def test_one_answer_on_a_gpu(stored, gpu):
    check_one_answer(stored(sp.csr_matrix(X)), gpu)


def test_a_gpu_with_little_memory_gets_smaller_chunks(stored, small_gpu):
    gn.settings.memory = None
    counts = small_counts(n_cells=3000, n_genes=400, depth=5)[0]
    gpu, matrix = small_gpu(6 << 20), stored(sp.csr_matrix(counts))
    assert 8 * np.count_nonzero(counts) > 6 << 20
    options = {"clusters": np.arange(3000) % 100}
    factors = gn.size_factors(matrix, method="pooled", device=gpu, **options)
    np.testing.assert_allclose(
        factors, gn.size_factors(counts, method="pooled", device="cpu", **options), rtol=1e-9
    )
    logged = dense(gn.log_normalize(matrix, factors, device=gpu))
    np.testing.assert_allclose(logged, np.log1p(counts / factors[:, None]), rtol=1e-6)


@pytest.mark.parametrize("form", HOST_FORMS)
def test_every_form_that_a_file_can_hold(stored, form):
    counts = np.minimum(X, 100).astype(np.int64)
    matrix = HOST_FORMS[form](counts)
    if getattr(matrix, "format", "csr") not in ("csr", "csc"):
        matrix = matrix.tocsc()
    logged = gn.log_normalize(stored(matrix), np.full(600, 2.0), device="cpu")
    np.testing.assert_allclose(loaded(logged), np.log1p(counts / 2), rtol=1e-6)


def test_a_dense_result_over_the_budget_goes_to_disk(stored, monkeypatch):
    def fill(rows, cells, out):
        out[...] = cells[:, None]

    def result(width):
        with if_too_large("Take fewer."):
            return counts.source.computed(fill, width, (np.arange(600),))

    counts = as_counts(stored(sp.csr_matrix(X)), "cpu")
    for width, kind in (3, np.ndarray), (500, h5py.Dataset):
        assert isinstance(result(width), kind)
        np.testing.assert_array_equal(result(width), np.arange(600)[:, None] * np.ones(width))
    with pytest.raises(gn.InputError, match=r"over the memory budget.*Take fewer"):
        result(10**13)


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_a_backed_anndata_keeps_its_file(stored, tmp_path, mode):
    path = tmp_path / "in.h5ad"
    anndata.AnnData(sp.csr_matrix(X)).write_h5ad(path)
    before = path.read_bytes()
    adata = anndata.read_h5ad(path, backed=mode)
    with pytest.raises(gn.InputError, match="view of a backed"):
        gn.pp.normalize(adata[:50], method="pooled")
    gn.pp.normalize(adata, method="pooled", device="cpu", **POOLING)
    adata.write_h5ad(tmp_path / "out.h5ad")
    adata.file.close()
    assert path.read_bytes() == before
    written = anndata.read_h5ad(tmp_path / "out.h5ad")
    np.testing.assert_allclose(dense(written.layers["normalized"]), LOGGED, rtol=1e-6)


@pytest.fixture
def reads(monkeypatch):
    """The slices of values that are read from HDF5 files."""
    log = []

    def logged(dataset, part, *memory):
        if dataset.name == "/X/data":
            log.append(part)
        return read_flat(dataset, part, *memory)

    monkeypatch.setattr("gpunorm.matrix.disk.files.read_flat", logged)
    return log


@pytest.mark.parametrize("packed", ["in memory", "in scratch", "uncached", "partly", "hardly"])
def test_groups_are_gathered_in_at_most_one_sequential_pass(stored, reads, packed, monkeypatch):
    values = np.tile(X, (1, 1 if packed == "in memory" else 3))
    if packed == "hardly":
        values *= np.random.default_rng(0).uniform(0.9, 1, values.shape)
    if packed == "uncached":
        monkeypatch.setattr("gpunorm.matrix.disk.packed.available_bytes", lambda: 0)
    if packed == "partly":
        monkeypatch.setattr("gpunorm.matrix.disk.source.free_scratch_bytes", lambda: 0)
    counts = RowMatrix(as_source(stored(sp.csr_matrix(values)), CpuDevice()))
    counts.map(len)
    reads.clear()
    cells = np.random.default_rng(0).integers(600, size=900)
    found = counts.map_groups(
        lambda rows, _: sp.csr_matrix(
            (rows.values, rows.genes, np.append(0, rows.ends)), (len(rows), rows.n_genes)
        ),
        cells,
        np.arange(0, 901, 10),
    )
    np.testing.assert_array_equal(sp.vstack(list(found)).toarray(), values[cells])
    assert all(later.start >= earlier.stop for earlier, later in pairwise(reads))
    assert bool(reads) == (packed in ("partly", "hardly"))


@pytest.mark.parametrize(("kind", "memory"), [("h5", None), ("h5", TIGHT), ("gzip", TIGHT)])
def test_counts_are_read_once(stored, reads, kind, memory):
    gn.settings.memory = memory
    gn.size_factors(stored(sp.csr_matrix(X), kind), method="pooled", device="cpu", **POOLING)
    assert sum(part.stop - part.start for part in reads) == np.count_nonzero(X)


@pytest.mark.parametrize(
    ("layout", "group"), [("csr", 40), ("csr", 400), ("csc", 40), ("dense", 40)]
)
def test_memory_stays_within_the_budget(stored, layout, group):
    check_one_answer(X, "cpu")  # compiles
    gn.settings.memory = "8MB"
    matrix = stored(LAYOUTS[layout](np.tile(X, (8, 6))))
    assert 8 * 48 * np.count_nonzero(X) > 3 * 8e6
    tracemalloc.start()
    counts = as_counts(matrix, "cpu")
    cells = np.random.default_rng(0).permutation(4800)
    list(counts.map_groups(lambda rows, _: len(rows), cells, np.arange(0, 4801, group)))
    gn.log_normalize(counts, np.ones(4800))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8e6


@pytest.mark.parametrize(("memory", "cause"), [(4, "reading"), (TIGHT, "a group of 600 cells")])
def test_too_small_a_budget(stored, memory, cause):
    gn.settings.memory = memory
    with pytest.raises(gn.InputError, match=f"too small: .*{cause}.*--memory"):
        gn.size_factors(stored(sp.csr_matrix(X)), method="pooled", clusters=None, device="cpu")


def test_a_full_scratch_disk(stored, monkeypatch):
    monkeypatch.setattr("tempfile.TemporaryFile", lambda **_: open("/dev/full", "r+b"))  # noqa: PTH123, SIM115
    with pytest.raises(gn.InputError, match=r"temporary file.*No space left"):
        as_counts(stored(sp.csr_matrix(np.tile(X, (3, 1)))), "cpu")


@pytest.mark.parametrize("part", ["data", "indices", "indptr"])
@pytest.mark.parametrize("layout", ["csr", "csc"])
def test_a_zarr_store_with_missing_files(stored, tmp_path, layout, part):
    matrix = stored(LAYOUTS[layout](X), "zarr", chunks=(100 if part == "indptr" else 20_000,))
    folder = tmp_path / "counts.zarr/X" / part
    max(folder.rglob("[0-9]*")).unlink()
    with pytest.raises(gn.InputError, match="damaged"):
        as_counts(matrix, "cpu")


def test_a_damaged_compressed_chunk(stored, tmp_path):
    matrix = stored(sp.csr_matrix(X), "gzip")
    with (tmp_path / "counts.gzip").open("r+b") as file:
        file.seek(matrix.group["data"].id.get_chunk_info(1).byte_offset)
        file.write(bytes(50))
    with pytest.raises(gn.InputError, match="damaged"):
        as_counts(matrix, "cpu")


def test_offsets_past_32_bits(tmp_path):
    """All but the last rows are holes in the file, and are never read."""
    tail = sp.csr_matrix(X[:9])
    first = 2**32 - 100
    offsets = np.append(
        np.linspace(0, first, 4000, False, dtype=np.int64), first + tail.indptr.astype(np.int64)
    )
    with h5py.File(tmp_path / "huge.h5", "w") as file:
        file.attrs.update({"encoding-type": "csr_matrix", "shape": (4009, 2**21)})
        file["indptr"] = offsets
        for name, part in ("data", tail.data), ("indices", tail.indices):
            file.create_dataset(name, (offsets[-1],), part.dtype, chunks=(1000,))[first:] = part
        source = DiskSource(anndata.io.sparse_dataset(file), CpuDevice(), CpuDevice())
        assert source.row_bytes().sum() == 8 * offsets[-1] + 16 * 4009
        for cells in slice(4000, 4009), np.array([4008, 4000, 4003]):
            rows = source.read(cells)
            for cell, start, end in zip(
                np.arange(4009)[cells], rows.starts, rows.ends, strict=True
            ):
                np.testing.assert_array_equal(rows.values[start:end], tail[cell - 4000].data)
                np.testing.assert_array_equal(rows.genes[start:end], tail[cell - 4000].indices)


def test_a_tape_gives_back_what_it_took(stored):
    parts = [[1, 2, 3], [], [4, 5], [0.5, 65_536], [-1, np.nan], [65_535]]
    spool, whole = Spool(np.float64, in_memory=4), np.concatenate(parts)
    for part in parts:
        spool.append(np.array(part, np.float64))
    for start in range(len(whole) + 1):
        for stop in range(start, len(whole) + 1):
            np.testing.assert_array_equal(spool[start:stop], whole[start:stop])


def test_chunks_that_were_never_written_hold_no_stale_memory(tmp_path, monkeypatch):
    creation = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    creation.set_chunk((10,))
    creation.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
    with h5py.File(tmp_path / "holes.h5", "w") as file:
        space = h5py.h5s.create_simple((30,))
        data = h5py.Dataset(h5py.h5d.create(file.id, b"data", h5py.h5t.STD_I32LE, space, creation))
        data[:10] = 1
        monkeypatch.setattr(np, "empty", lambda shape, dtype: np.full(shape, 7, dtype))
        assert StoredArray(data, np.int32).read(slice(0, 30), FRESH).tolist() == [1] * 10 + [0] * 20


def test_reading_a_tape_leaves_alone_the_offset_that_forked_processes_share():
    spool = Spool(np.int32, in_memory=0)
    spool.append(np.arange(100_000))
    descriptor = spool._file.fileno()
    os.lseek(descriptor, 7, os.SEEK_SET)
    np.testing.assert_array_equal(spool[slice(500, 600)], np.arange(500, 600))
    assert os.lseek(descriptor, 0, os.SEEK_CUR) == 7


def test_memory_is_reused_only_when_no_view_of_it_is_left():
    memory, dtype = Recycler(100), np.dtype(np.int32)
    view = memory.empty(90, dtype)[5:].view(np.uint32)[1:]
    address = view.ctypes.data - 24
    assert not np.shares_memory(other := memory.empty(100, dtype), view)
    del view
    assert memory.empty(80, dtype).ctypes.data == address != other.ctypes.data
