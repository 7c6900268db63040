"""h5ad files that today's anndata did not write."""

import h5py
import numpy as np
import pytest
import scipy.sparse as sp

import gpunorm as gn
from tests.matrices import dense, small_counts

anndata = pytest.importorskip("anndata")
X = small_counts(n_cells=30, n_genes=20, depth=3)[0].astype(np.float64)
TEXT = h5py.string_dtype()


def write_table(group, length, columns, marked=True):
    group["_index"] = np.array([f"n{number}" for number in range(length)], TEXT)
    group.attrs["_index"] = "_index"
    if marked:
        group.attrs.update({"encoding-type": "dataframe", "encoding-version": "0.1.0"})
        group.attrs["column-order"] = np.array(list(columns), TEXT)
    for name, values in columns.items():
        group[name] = values


def write_matrix(group):
    matrix = sp.csr_matrix(X)
    group.update(data=matrix.data, indices=matrix.indices, indptr=matrix.indptr)
    group.attrs.update(
        {"encoding-type": "csr_matrix", "encoding-version": "0.1.0", "shape": X.shape}
    )


def write_old(path, *, raw, column):
    """As anndata 0.7 and SeuratDisk lay it out. The latter leaves raw's table unmarked."""
    with h5py.File(path, "w") as file:
        write_table(
            file.create_group("obs"), 30, {column: np.arange(30), "donor": np.arange(30) % 2}
        )
        file["obs/__categories/donor"] = np.array(["a", "b"], TEXT)
        file["obs/__categories/donor"].attrs["ordered"] = False
        file["obs/donor"].attrs["categories"] = file["obs/__categories/donor"].ref
        write_table(file.create_group("var"), 20, {})
        write_matrix(file.create_group("X"))
        if raw:
            write_matrix(file.create_group("raw/X"))
            write_table(file.create_group("raw/var"), 20, {}, marked=False)


@pytest.mark.parametrize("output", ["out.h5ad", "out.zarr"])
@pytest.mark.parametrize(
    ("raw", "column", "options"),
    [
        (True, "n", ()),
        (True, "n", ("--raw",)),
        (False, "G2/M", ()),
        (True, "a/b", ("--min-cells=1",)),
    ],
)
def test_old_layouts(run, raw, column, options, output):
    write_old("in.h5ad", raw=raw, column=column)
    status, _, err = run("normalize", "in.h5ad", "-o", output, "--batch=donor", *options)
    assert status == 0, err
    for adata in gn.read("in.h5ad"), gn.read(output):
        np.testing.assert_array_equal(dense(adata.X), X)
        np.testing.assert_array_equal(adata.obs.iloc[:, 0], np.arange(30))
        assert list(adata.obs["donor"][:2]) == ["a", "b"]
        assert not raw or list(adata.raw.var_names) == list(adata.var_names)


@pytest.mark.parametrize("name", ["zstd", "blosc", "lz4"])
def test_filters_of_hdf5plugin(tmp_path, name):
    import subprocess
    import sys

    import hdf5plugin

    path = tmp_path / "in.h5ad"
    anndata.AnnData(sp.csr_matrix(np.tile(X, (9, 9)))).write_h5ad(path)
    with h5py.File(path, "r+") as file:  # only numbers: writing text through Blosc kills Python
        for part in "X/data", "X/indices":
            values = file[part][()]
            del file[part]
            file.create_dataset(part, data=values, compression=hdf5plugin.FILTERS[name])
    assert gn.read(path).shape == (270, 180)
    if name == "zstd":  # in a process that has not imported the plugin
        command = [sys.executable, "-m", "gpunorm", "normalize", path, "-o", tmp_path / "out.h5ad"]
        subprocess.run(command, check=True)
