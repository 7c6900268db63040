"""AnnData's own formats, which are read as they were saved."""

import warnings
from collections.abc import Callable
from pathlib import Path

import anndata
import h5py
import hdf5plugin  # noqa: F401  (it registers zstd, Blosc and other filters with h5py)
import pandas as pd
import zarr

from gpunorm.io.readers.assembly import Reading
from gpunorm.matrix.disk.structure import check_all_stored


def is_zarr_store(path: Path) -> bool:
    return any((path / name).is_file() for name in ("zarr.json", ".zgroup"))


def read_h5ad(path: Path) -> Reading:
    with h5py.File(path) as file:
        check_all_stored(file)
    return _read(anndata.read_h5ad, path, "h5ad")


def read_zarr(path: Path) -> Reading:
    check_all_stored(zarr.open_group(path, mode="r", use_consolidated=False))
    return _read(anndata.read_zarr, path, "zarr")


def _read(reader: Callable[[Path], anndata.AnnData], path: Path, name: str) -> Reading:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", anndata.OldFormatWarning)
        warnings.simplefilter("ignore", FutureWarning)
        return Reading(with_names(reader(path)), [name])


def with_names(adata: anndata.AnnData) -> anndata.AnnData:
    """SeuratDisk does not mark every table as one, so anndata takes the names for a column."""
    for table in [adata.obs, adata.var] + ([] if adata.raw is None else [adata.raw.var]):
        if "_index" in table:
            table.index = pd.Index(table.pop("_index").astype(str).to_numpy())
    return adata
