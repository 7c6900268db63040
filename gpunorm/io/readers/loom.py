"""Loom files, which hold genes x cells densely."""

import re
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pandas as pd
import scipy.sparse as sp

from gpunorm.io.readers.assembly import BLOCK_ENTRIES, Reading, assemble, hdf5_values, sparse_rows

#: The attributes that hold the names, best first.
CELL_NAMES = ["CellID", "obs_names", "cell_id", "cell_names", "Barcode"]
GENE_NAMES = ["Gene", "var_names", "gene_name", "gene_names", "Accession"]


def read_loom(path: Path) -> Reading:
    with h5py.File(path, "r") as file:
        X = _cells_by_genes(file["matrix"])
        obs, obsm = _attributes(file.get("col_attrs", {}), X.shape[0], CELL_NAMES)
        var, varm = _attributes(file.get("row_attrs", {}), X.shape[1], GENE_NAMES)
        reading = assemble(X, obs, var, ["loom"])
        for name, layer in file.get("layers", {}).items():
            reading.adata.layers[name] = _cells_by_genes(layer)
    reading.adata.obsm.update(obsm)
    reading.adata.varm.update(varm)
    return reading


def _cells_by_genes(matrix: h5py.Dataset) -> sp.csr_matrix:
    n_genes, n_cells = matrix.shape
    step = max(BLOCK_ENTRIES // max(n_genes, 1), 1)
    if matrix.chunks is not None and step > matrix.chunks[1]:
        step -= step % matrix.chunks[1]  # or chunks on a border would be decompressed twice
    return sparse_rows(matrix[:, start : start + step].T for start in range(0, n_cells, step))


def _attributes(
    group: Any, length: int, names: list[str]
) -> tuple[pd.DataFrame, dict[str, np.ndarray]]:
    """The attributes with one value an item as a table, and the others."""
    values = {name: _unescaped(hdf5_values(dataset)) for name, dataset in group.items()}

    columns = {name: a for name, a in values.items() if a.ndim == 1 and a.dtype.names is None}
    table = pd.DataFrame(columns, index=pd.RangeIndex(length))
    index = next((name for name in names if name in table), None)
    others = {name: array for name, array in values.items() if name not in columns}
    return table if index is None else table.set_index(index), others


def _unescaped(values: np.ndarray) -> np.ndarray:
    """loompy writes what is not ASCII as XML's references, such as &#946;."""
    if values.dtype != object:
        return values
    return np.frompyfunc(lambda text: re.sub(r"&#(\d+);", _character, text), 1, 1)(values)


def _character(reference: re.Match[str]) -> str:
    return chr(int(reference[1]))
