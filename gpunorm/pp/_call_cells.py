"""Tells cells from empty droplets."""

from typing import Any

import numpy as np
from anndata import AnnData

from gpunorm.base.errors import warn
from gpunorm.base.options import Seed
from gpunorm.device import DeviceLike, on_gpu_of_data
from gpunorm.matrix import Counts
from gpunorm.pp.background import store_background
from gpunorm.pp.options import batch_or_samples, cell_option
from gpunorm.pp.raw import accepts_raw
from gpunorm.pp.reading import Layer, counts_of
from gpunorm.pp.writing import record, remove_key
from gpunorm.quality import cells


@on_gpu_of_data
@accepts_raw
def call_cells(
    adata: AnnData,
    *,
    fdr: float = 0.001,
    batch: Any = None,
    ambient_total: int | None = None,
    layer: Layer = None,
    use_raw: bool = False,
    rng: Seed = 0,
    device: DeviceLike = "auto",
) -> None:
    """Tell cells from empty droplets in each sample, by EmptyDrops (Lun et al. 2019).

    Writes `obs["is_cell"]`, the adjusted p-values to `obs["cell_fdr"]`, the genes' shares of the
    ambient RNA to `var["ambient"]`, and a table of the samples to `uns["gpunorm"]["call_cells"]`.
    Nothing is dropped. In a sample that is already filtered, every barcode with counts is a cell.

    Parameters
    ----------
    adata
        Holds raw counts, such as Cell Ranger's raw matrix.
    fdr
        The share of empty droplets to accept among the cells.
    batch
        A column of `obs`, or one label a barcode. By default, the samples of a study.
    ambient_total
        Barcodes with at most this total are empty, even in a sample that looks filtered. By
        default it is 100, or more where the empty droplets hold more.
    layer
        The layer with the counts. By default they are in `X`.
    use_raw
        The counts are in `raw.X`, which may have more genes than `X`.
    rng
        The seed of the simulated droplets.
    device
        `"auto"`, `"cpu"` or `"cuda"`.

    Examples
    --------
    >>> import anndata, numpy as np, gpunorm as gn
    >>> cells = gn.simulate(n_cells=100, n_genes=500).X.toarray()
    >>> empties = np.random.default_rng(0).poisson(cells.mean(axis=0) / 50, (2000, 500))
    >>> adata = anndata.AnnData(np.vstack([cells, empties]))
    >>> gn.pp.call_cells(adata)
    >>> print(adata.obs["is_cell"].sum())
    100
    """
    counts = counts_of(adata, layer, device)
    batch = batch_or_samples(adata, batch)
    options: dict[str, Any] = {"fdr": fdr, "ambient_total": ambient_total, "rng": rng}
    calls = cells.call_cells(counts, batch=cell_option(adata, batch, "batch"), **options)
    store_cell_calls(adata, counts, calls, options | {"batch": batch, "layer": layer})
    if calls.ambient is None:
        warn("The matrix is already filtered, so every barcode with counts is taken as a cell.")


def store_cell_calls(
    adata: AnnData, counts: Counts, calls: cells.CellCalls, parameters: dict[str, Any]
) -> None:
    record(adata, "call_cells", parameters, samples=calls.samples)
    adata.obs["is_cell"], adata.obs["cell_fdr"] = calls.is_cell, calls.fdr
    store_background(adata, counts, parameters["batch"])
    remove_key(adata, "varm/ambient")
    if calls.ambient is None:
        adata.var["ambient"] = np.full(adata.n_vars, np.nan)
        return
    adata.var["ambient"] = calls.ambient[~calls.samples["filtered"]].mean(axis=0)
    if len(calls.ambient) > 1:
        adata.varm["ambient"] = calls.ambient.T
