"""Any one fault in a sparse matrix's structure gives an error or the right answer, never a signal.

The trials run in a process of their own, so that a crash is one failed test.
"""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse as sp

import gpunorm as gn
from gpunorm.cli import main
from tests.matrices import dense, small_counts

COUNTS = small_counts(n_cells=45, n_genes=30)[0].astype(np.float32)
COUNTS[:, 0] += 1
N_TRIALS = 12


def corrupted(array, part, length, rng):
    """A copy with one change that no valid matrix has. Valid indices are below `length`."""
    array, place = np.array(array), rng.integers(len(array))
    kind = rng.integers(5 if part != "data" else 2)
    if kind < 2:
        return np.delete(array, place) if kind else np.insert(array, place, array[place])
    if part == "indptr":
        last, inner = len(array) - 1, np.clip(place, 1, len(array) - 2)
        changes = [(0, 1), (last, array[last] - 1), (last, 10**9), (inner, -3), (inner, 10**9)]
        place, value = [*changes, (inner, array[inner + 1] + 1)][rng.integers(6)]
    else:
        value = [-1, length, 10**9, -(10**9), 2**32 + (int(array[place]) + 1) % length][
            rng.integers(5)
        ]
    array = array.astype(np.int64 if value > 2**31 else array.dtype)
    array[place] = value
    return array


def in_memory(layout, rng):
    matrix = sp.csr_matrix(COUNTS).asformat(layout)
    if layout == "coo":
        axis, coords = rng.integers(2), list(matrix.coords)
        coords[axis] = corrupted(coords[axis], "indices", matrix.shape[axis], rng)
        matrix.coords = tuple(coords)
        return matrix
    part = rng.choice(["indices", "indptr"] + ["data"] * (layout != "bsr"))
    setattr(
        matrix, part, corrupted(getattr(matrix, part), part, matrix.shape[layout != "csc"], rng)
    )
    return matrix


def on_disk(path, element, rng):
    import anndata
    import h5py
    import zarr

    matrix = sp.csr_matrix(COUNTS).asformat(layout := rng.choice(["csr", "csc"]))
    adata = anndata.AnnData(matrix, layers={"copied": matrix}, obsm={"also": matrix})
    getattr(adata, f"write_{path.suffix[1:]}")(path)
    part = rng.choice(["data", "indices", "indptr"])
    values = corrupted(getattr(matrix, part), part, matrix.shape[layout == "csr"], rng)
    if path.suffix == ".h5ad":
        with h5py.File(path, "r+") as file:
            del file[element][part]
            file[element][part] = values
        return path
    group = zarr.open_group(path, mode="r+", use_consolidated=False)[element]
    is_lost = rng.random() < 0.4
    data = getattr(matrix, part) if is_lost else values
    group.create_array(part, data=data, chunks=(len(data) // 3,), overwrite=True)
    zarr.consolidate_metadata(path)
    if is_lost:
        files = [f for f in (path / element / part).rglob("*") if f.name in "012" and f.is_file()]
        files[rng.integers(3)].unlink()
    return path


def normalized(matrix):
    return gn.log_normalize(matrix, gn.size_factors(matrix, method="library"))


def as_dask(matrix):
    from tests.matrix.dask.answers import from_blocks

    return normalized(from_blocks([matrix])).compute()


def by_command(path, *options):
    """The copies must be right too."""
    output = path.with_name(f"out-{path.stem}.h5ad")
    if main(["normalize", str(path), "-o", str(output), "--method=library", *options]):
        raise gn.InputError("The command has said why.")
    written = gn.read(output)
    for copy in written.X, written.layers["copied"], written.obsm["also"]:
        np.testing.assert_array_equal(dense(copy), COUNTS)
    return written.layers["normalized"]


def opened(path, lazily):
    import anndata
    import h5py
    import zarr

    root = h5py.File(path) if path.suffix == ".h5ad" else zarr.open_group(path, mode="r")
    return (anndata.experimental.read_elem_lazy if lazily else anndata.io.sparse_dataset)(root["X"])


def dropins(matrix):
    import anndata

    adata = anndata.AnnData(sp.csr_matrix(COUNTS))
    adata._X = matrix
    gn.pp.normalize_total(adata, target_sum=COUNTS.sum(axis=1).mean())
    return gn.pp.log1p(adata.X)


def trials(folder):
    rng, expected = np.random.default_rng(0), dense(normalized(COUNTS))
    for number in range(N_TRIALS):
        for layout in "csr", "csc", "coo", "bsr":
            yield f"{layout} in memory", normalized, in_memory(layout, rng), expected
            yield f"{layout} in log1p", gn.pp.log1p, in_memory(layout, rng), np.log1p(COUNTS)
        for layout in "csr", "csc":
            yield f"{layout} in Dask", as_dask, in_memory(layout, rng), expected
            yield f"{layout} in normalize_total", dropins, in_memory(layout, rng), expected
        kind = ("h5ad", "zarr")[number % 2]
        path = on_disk(folder / f"{number}.{kind}", "X", rng)
        yield f"{kind} read", lambda path: normalized(gn.read(path).X), path, expected
        yield f"{kind} streamed", lambda path: normalized(opened(path, False)), path, expected
        yield f"{kind} lazily", lambda p: normalized(opened(p, True)).compute(), path, expected
        yield f"{kind} by command", by_command, path, expected
        path = on_disk(
            folder / f"{number}b.{kind}", rng.choice(["layers/copied", "obsm/also"]), rng
        )
        yield f"{kind} copied", by_command, path, expected
        yield f"{kind} filtered", lambda path: by_command(path, "--min-counts=1"), path, expected


def test_single_corruptions(tmp_path):
    pytest.importorskip("anndata")
    command = [sys.executable, "-W", "ignore", "-m", "tests.matrix.checks.test_structure", tmp_path]
    finished = subprocess.run(command, capture_output=True, text=True, check=False)
    assert finished.returncode == 0, finished.stdout[-300:] + finished.stderr[-3000:]
    assert finished.stdout.count("refused") > 15 * N_TRIALS


@pytest.mark.parametrize("layout", ["csc", "coo", "csr array"])
def test_indices_on_a_gpu(gpu, layout):
    from tests.matrices import GPU_FORMS

    matrix = GPU_FORMS[layout](gpu, COUNTS)
    (matrix.row if layout == "coo" else matrix.indices)[7] = 2**32 if "array" in layout else 10**9
    with pytest.raises(gn.InputError, match="indices are out of range"):
        gn.size_factors(matrix, device=gpu)


def test_a_store_whose_indices_are_all_zero_is_sound(tmp_path):
    anndata = pytest.importorskip("anndata")
    anndata.AnnData(sp.csr_matrix(COUNTS[:, :1])).write_zarr(tmp_path / "one.zarr")
    np.testing.assert_array_equal(dense(gn.read(tmp_path / "one.zarr").X), COUNTS[:, :1])


if __name__ == "__main__":
    for what, function, given, right in trials(Path(sys.argv[1])):
        print(what, end=": ", flush=True)
        try:
            np.testing.assert_allclose(dense(function(given)), right, rtol=1e-5)
        except gn.InputError:
            print("refused")
