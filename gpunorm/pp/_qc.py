"""`qc`, and its steps `find_outliers` and `find_doublets`, which share one reading of a sample."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from gpunorm.base.errors import InputError, listed, warn
from gpunorm.base.options import Seed, as_generator, as_number, as_switch, require_choice
from gpunorm.device import DeviceLike, on_gpu_of_data
from gpunorm.matrix import Counts
from gpunorm.matrix.checks.droplets import as_samples, barcodes_of, refuse_empty_droplets
from gpunorm.pp._call_cells import store_cell_calls
from gpunorm.pp.mitochondria import mitochondrial_genes
from gpunorm.pp.options import batch_or_samples, cell_option, known_spike_ins
from gpunorm.pp.raw import accepts_raw
from gpunorm.pp.reading import Layer, counts_of, other_features
from gpunorm.pp.writing import record
from gpunorm.quality import cells as calling
from gpunorm.quality import outliers
from gpunorm.quality.doublets import doublet_threshold, expected_rate
from gpunorm.quality.samples import Measures, Task, failures, measure

METHODS = "neighbours", "mad"
REASONS = "pass", "empty_droplet", *outliers.REASONS, "doublet"


@on_gpu_of_data
@accepts_raw
def qc(
    adata: AnnData,
    *,
    call_cells: bool = True,
    doublets: bool = True,
    fdr: float = 0.001,
    method: str = "neighbours",
    mito: Any = None,
    doublet_rate: float | None = None,
    batch: Any = None,
    layer: Layer = None,
    use_raw: bool = False,
    rng: Seed = 0,
    device: DeviceLike = "auto",
) -> None:
    """Mark the good cells of each sample, by `call_cells`, `find_outliers` and `find_doublets`.

    Writes what those three write, `obs["qc_pass"]`, the first test that a barcode failed to
    `obs["qc_reason"]`, and a table of the samples to `uns["gpunorm"]["qc"]["samples"]`. Nothing is
    dropped. A warning names the samples that seem to have failed.

    Parameters
    ----------
    adata
        Holds raw counts, with or without empty droplets.
    call_cells, doublets
        Whether to take these steps. Plates and spatial data have no droplets, and need neither.
    fdr
        As in `call_cells`.
    method, mito
        As in `find_outliers`.
    doublet_rate, batch, rng
        As in `find_doublets`.
    layer
        The layer with the counts. By default they are in `X`.
    use_raw
        The counts are in `raw.X`, which may have more genes than `X`.
    device
        `"auto"`, `"cpu"` or `"cuda"`.

    Examples
    --------
    >>> import gpunorm as gn
    >>> adata = gn.simulate(n_cells=200, n_genes=500)
    >>> gn.pp.qc(adata, mito=False)
    >>> good = adata[adata.obs["qc_pass"]].copy()
    """
    counts, batch = counts_of(adata, layer, device), batch_or_samples(adata, batch)
    require_choice(method, METHODS, "method")
    rate, doublets = _as_rate(doublet_rate), as_switch(doublets, "doublets")
    mask, shared = mitochondrial_genes(adata, mito), {"batch": batch, "layer": layer, "rng": rng}
    if as_switch(call_cells, "call_cells"):
        calls = calling.call_cells(
            counts, batch=cell_option(adata, batch, "batch"), fdr=fdr, rng=rng
        )
        store_cell_calls(adata, calls, {"fdr": fdr} | shared)
    found = _Samples.of(adata, counts, shared, mask, method != "mad", doublets)
    first_flag = _store_outliers(adata, found, {"method": method, "mito": mito})
    tests = [~found.is_cell, *(first_flag == each for each in range(len(outliers.REASONS)))]
    tests += [_store_doublets(adata, found, rate)] if doublets else []
    codes = np.select(tests, list(range(1, len(tests) + 1)))
    adata.obs["qc_pass"] = codes == 0
    adata.obs["qc_reason"] = pd.Categorical.from_codes(codes, pd.Index(REASONS))

    tally = np.zeros((len(found.names), len(REASONS)), np.int64)
    np.add.at(tally, (found.codes, codes), 1)
    table = {"sample": found.names, "n_barcodes": tally.sum(axis=1)}
    table |= {f"n_{reason}": column for reason, column in zip(REASONS, tally.T, strict=True)}
    table |= failures(found.measures.metrics, found.cells, first_flag >= 0)
    parameters = {"call_cells": call_cells, "doublets": doublets, "method": method}
    record(adata, "qc", parameters | shared, samples=table)
    if (failed := table["failed"]).any():
        pairs = zip(found.names[failed], table["failure"][failed], strict=True)
        warn(f"Samples that seem to have failed: {listed((f'{a}: {b}' for a, b in pairs), 5)}.")


@on_gpu_of_data
@accepts_raw
def find_outliers(
    adata: AnnData,
    *,
    method: str = "neighbours",
    mito: Any = None,
    batch: Any = None,
    layer: Layer = None,
    use_raw: bool = False,
    device: DeviceLike = "auto",
) -> None:
    """Mark each sample's cells that have low totals, few genes or a high mitochondrial share.

    Writes `obs["outlier"]`, scanpy's `total_counts`, `n_genes_by_counts`, `total_counts_mt` and
    `pct_counts_mt`, `var["mt"]`, and the samples' limits to `uns["gpunorm"]["find_outliers"]`.
    After `call_cells`, only the called cells are judged.

    Parameters
    ----------
    adata
        Holds raw counts.
    method
        `"neighbours"` compares a cell with those most like it, so that small types and those rich
        in mitochondria are kept. `"mad"` is scuttle's `perCellQCFilters`, with one limit a sample.
    mito
        The mitochondrial genes: a boolean column of `var`, names or a mask; or False for none. By
        default `var["mt"]`, or else they are found by their symbols or Ensembl ids.
    batch
        A column of `obs`, or one label a cell. By default, the samples of a study.
    layer
        The layer with the counts. By default they are in `X`.
    use_raw
        The counts are in `raw.X`, which may have more genes than `X`.
    device
        `"auto"`, `"cpu"` or `"cuda"`.

    Examples
    --------
    >>> import gpunorm as gn
    >>> adata = gn.simulate(n_cells=200, n_genes=500)
    >>> gn.pp.find_outliers(adata, mito=adata.var_names[:13])
    >>> sound = adata[~adata.obs["outlier"]].copy()
    """
    require_choice(method, METHODS, "method")
    counts, mask = counts_of(adata, layer, device), mitochondrial_genes(adata, mito)
    shared = {"batch": batch_or_samples(adata, batch), "layer": layer}
    found = _Samples.of(adata, counts, shared, mask, method != "mad", False)
    _store_outliers(adata, found, {"method": method, "mito": mito})


@on_gpu_of_data
@accepts_raw
def find_doublets(
    adata: AnnData,
    *,
    doublet_rate: float | None = None,
    batch: Any = None,
    layer: Layer = None,
    use_raw: bool = False,
    rng: Seed = 0,
    device: DeviceLike = "auto",
) -> None:
    """Mark the droplets that look like two cells of their sample.

    Writes `obs["doublet_score"]`, from 0 to 1, `obs["predicted_doublet"]`, and the samples'
    thresholds to `uns["gpunorm"]["find_doublets"]`. After `call_cells`, only cells are scored.

    Parameters
    ----------
    adata
        Holds raw counts.
    doublet_rate
        The expected share of doublets, and so the most that are called. By default that of a 10x
        well: 0.008 for each 1,000 cells, up to 0.08.
    batch
        A column of `obs`, or one label a cell: its well. By default, the samples of a study.
    layer
        The layer with the counts. By default they are in `X`.
    use_raw
        The counts are in `raw.X`, which may have more genes than `X`.
    rng
        The seed of the random draws.
    device
        `"auto"`, `"cpu"` or `"cuda"`.

    Examples
    --------
    >>> import gpunorm as gn
    >>> adata = gn.simulate(n_cells=200, n_genes=500)
    >>> gn.pp.find_doublets(adata)
    >>> singlets = adata[~adata.obs["predicted_doublet"]].copy()
    """
    counts, rate = counts_of(adata, layer, device), _as_rate(doublet_rate)
    shared = {"batch": batch_or_samples(adata, batch), "layer": layer, "rng": rng}
    found = _Samples.of(adata, counts, shared, mitochondrial_genes(adata), False, True)
    _store_doublets(adata, found, rate)


@dataclass(frozen=True)
class _Samples:
    names: np.ndarray
    #: For each barcode, its sample and whether it is a cell; and each sample's cells.
    codes: np.ndarray
    is_cell: np.ndarray
    cells: list[np.ndarray]
    mito: np.ndarray
    measures: Measures
    parameters: dict[str, Any]

    @classmethod
    def of(
        cls,
        adata: AnnData,
        counts: Counts,
        parameters: dict[str, Any],
        mito: np.ndarray,
        neighbours: bool,
        doublets: bool,
    ) -> "_Samples":
        batch = cell_option(adata, parameters["batch"], "batch")
        samples, is_cell = as_samples(batch, counts.n_cells), np.ones(counts.n_cells, bool)
        if "is_cell" in adata.obs and (calls := cell_option(adata, "is_cell", "")).dtype == bool:
            is_cell = calls.to_numpy()
        elif neighbours or doublets:
            refuse_empty_droplets(counts, batch)
        # A sample is judged by itself, so its genes count even if other samples lack them.
        genes = ~(known_spike_ins(adata) | other_features(adata))
        seed = int(as_generator(parameters.get("rng", 0)).integers(1 << 62))
        cells, mito = barcodes_of(samples, is_cell), mito & genes
        measures = measure(counts, cells, Task(genes, mito, neighbours, doublets, seed))
        names = samples.names.astype(str).astype(object)
        return cls(names, samples.codes, is_cell, cells, mito, measures, parameters)


def _store_outliers(adata: AnnData, found: _Samples, options: dict[str, Any]) -> np.ndarray:
    """Returns the number of each barcode's first reason, or -1."""
    metrics, usual, method = found.measures.metrics, found.measures.usual, options["method"]
    flags, limits = np.zeros((len(metrics), 3), bool), np.full((len(found.names), 3), np.nan)
    for sample, cells in enumerate(found.cells):
        if len(cells):
            flags[cells], limits[sample] = (
                outliers.outliers_by_mad(metrics[cells])
                if method == "mad"
                else outliers.outliers_among_neighbours(metrics[cells], usual[cells])
            )
    table = {"sample": found.names, "min_counts": limits[:, 0], "min_genes": limits[:, 1]}
    table["max_pct_mt"] = 100 * limits[:, 2]
    record(adata, "find_outliers", options | found.parameters, samples=table)
    adata.var["mt"] = found.mito
    adata.obs["n_genes_by_counts"] = metrics[:, 1].astype(np.int32)
    adata.obs["total_counts"], adata.obs["total_counts_mt"] = metrics[:, 0], metrics[:, 2]
    adata.obs["pct_counts_mt"] = 100 * outliers.mito_shares(metrics)
    for name in "n_genes_by_counts", "total_counts", "total_counts_mt":
        adata.obs[f"log1p_{name}"] = np.log1p(cell_option(adata, name, name))
    adata.obs["outlier"] = is_outlier = flags.any(axis=1)
    if options["mito"] is not False and not metrics[:, 2].any():
        warn(
            "No mitochondrial genes with counts were found, so cells are judged by their totals "
            "and genes alone. Name those genes with `mito`, or pass mito=False."
        )
    return np.where(is_outlier, flags.argmax(axis=1), -1)


def _store_doublets(adata: AnnData, found: _Samples, rate: float | None) -> np.ndarray:
    scores = np.where(found.is_cell, np.nan_to_num(found.measures.doublet_scores), np.nan)
    rates = np.array([expected_rate(len(each)) if rate is None else rate for each in found.cells])
    thresholds = np.array(list(map(doublet_threshold, (scores[c] for c in found.cells), rates)))
    table = {"sample": found.names, "expected_rate": rates, "threshold": thresholds}
    record(adata, "find_doublets", {"doublet_rate": rate} | found.parameters, samples=table)
    adata.obs["doublet_score"] = scores
    adata.obs["predicted_doublet"] = is_doublet = scores > thresholds[found.codes]
    return is_doublet


def _as_rate(rate: float | None) -> float | None:
    if rate is not None and as_number(rate, "doublet_rate") >= 1:
        raise InputError(f"`doublet_rate` is a share, such as 0.05 for 5%; not {rate!r}.")
    return rate
