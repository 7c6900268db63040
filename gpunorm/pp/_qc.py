"""`qc` and its steps: `call_cells`, `find_outliers` and `find_doublets`."""

from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from gpunorm.base.errors import listed, warn
from gpunorm.base.options import Seed, as_generator, as_share, as_switch, require_choice
from gpunorm.device import DeviceLike
from gpunorm.matrix import Counts
from gpunorm.matrix.checks.droplets import as_samples, refuse_empty_droplets
from gpunorm.pp.by_type import called_cells, store_background
from gpunorm.pp.feature_types import mitochondrial_genes
from gpunorm.pp.options import batch_or_samples, cell_option, holds_batches, known_spike_ins
from gpunorm.pp.raw import takes_counts
from gpunorm.pp.reading import Layer, counts_of, other_features
from gpunorm.pp.writing import record, remove_key
from gpunorm.quality import cells, outliers
from gpunorm.quality.doublets import rate_and_threshold
from gpunorm.quality.samples import MOST_LOST, Task, failures, measure

METHODS = "neighbours", "mad"
METRICS = "total_counts", "n_genes_by_counts", "total_counts_mt"
REASONS = "pass", "empty_droplet", *outliers.REASONS, "doublet"
#: Where `anndata.concat` and Seurat usually leave the names of the samples.
SAMPLE_COLUMNS = "sample", "sample_id", "batch", "orig.ident"


@takes_counts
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
    dropped. A warning names the samples that seem to have failed. In a matrix that looks filtered,
    an earlier `obs["is_cell"]` stands.

    Parameters
    ----------
    call_cells, doublets
        Whether to take these steps. Plates and spatial data have no droplets, and need neither.
    adata, fdr, method, mito, doublet_rate, batch, layer, use_raw, rng, device
        As in the three steps.

    Examples
    --------
    >>> gn.pp.qc(adata, mito=False)
    >>> good = adata[adata.obs["qc_pass"]].copy()
    """
    counts, batch = counts_of(adata, layer, device), batch_or_samples(adata, batch)
    require_choice(method, METHODS, "method")
    rate = None if doublet_rate is None else as_share(doublet_rate, "doublet_rate")
    doublets, doubtful = as_switch(doublets, "doublets"), np.array(False)
    options = {"batch": batch, "layer": layer, "rng": rng}
    if as_switch(call_cells, "call_cells"):
        calls = cells.call_cells(counts, batch=cell_option(adata, batch, "batch"), fdr=fdr, rng=rng)
        # Earlier calls were made with more to go by, such as the droplets that are now gone.
        if calls.ambient is not None or called_cells(adata) is None:
            _store_calls(adata, calls, options | {"fdr": fdr})
            doubtful = calls.samples["doubtful"]
    store_background(adata, counts, batch)
    found = _Samples(adata, counts, options | {"method": method, "mito": mito}, doublets)
    first_flag = _store_outliers(adata, found)
    tests = [~found.is_cell, *(first_flag == each for each in range(len(outliers.REASONS)))]
    tests += [_store_doublets(adata, found, rate)] if doublets else []
    codes = np.select(tests, list(range(1, len(tests) + 1)))
    adata.obs["qc_pass"] = codes == 0
    adata.obs["qc_reason"] = pd.Categorical.from_codes(codes, pd.Index(REASONS))

    tally = {f"n_{why}": found.samples.number_in(codes == n) for n, why in enumerate(REASONS)}
    table = {"sample": found.names, "n_barcodes": sum(tally.values()), **tally}
    table |= failures(found.metrics, found.cells, first_flag >= 0, doubtful)
    record(adata, "qc", options | {"call_cells": call_cells, "doublets": doublets}, samples=table)
    if failed := [f"{name}: {why}" for name, why in by_sample(adata, "qc", "failure").items()]:
        warn(f"Samples that seem to have failed: {listed(failed, 5)}.")


@takes_counts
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
    rng
        The seed of the simulated droplets.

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
    counts, batch = counts_of(adata, layer, device), batch_or_samples(adata, batch)
    options: dict[str, Any] = {"fdr": fdr, "ambient_total": ambient_total, "rng": rng}
    calls = cells.call_cells(counts, batch=cell_option(adata, batch, "batch"), **options)
    _store_calls(adata, calls, options | {"batch": batch, "layer": layer})
    store_background(adata, counts, batch)
    if calls.ambient is None:
        warn("The matrix is already filtered, so every barcode with counts is taken as a cell.")


@takes_counts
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
    method
        `"neighbours"` compares a cell with those most like it, so that small types and those rich
        in mitochondria are kept. `"mad"` is scuttle's `perCellQCFilters`, with one limit a sample.
    mito
        The mitochondrial genes: a boolean column of `var`, names or a mask; or False for none. By
        default those that `var["mt"]` marks, or that have the symbols or Ensembl ids of such.
    batch
        A column of `obs`, or one label a barcode. By default, the samples of a study.

    Examples
    --------
    >>> gn.pp.find_outliers(adata, mito=adata.var_names[:13])
    >>> sound = adata[~adata.obs["outlier"]].copy()
    """
    require_choice(method, METHODS, "method")
    counts, batch = counts_of(adata, layer, device), batch_or_samples(adata, batch)
    options = {"method": method, "mito": mito, "batch": batch, "layer": layer}
    _store_outliers(adata, _Samples(adata, counts, options, doublets=False))


@takes_counts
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
    doublet_rate
        The expected share of doublets, and so the most that are called. By default that of a 10x
        well: 0.008 for each 1,000 cells, up to 0.08.
    batch
        A column of `obs`, or one label a cell: its well. By default, the samples of a study.
    rng
        The seed of the simulated pairs of cells.

    Examples
    --------
    >>> gn.pp.find_doublets(adata)
    >>> singlets = adata[~adata.obs["predicted_doublet"]].copy()
    """
    rate = None if doublet_rate is None else as_share(doublet_rate, "doublet_rate")
    counts, batch = counts_of(adata, layer, device), batch_or_samples(adata, batch)
    options = {"batch": batch, "layer": layer, "rng": rng}
    _store_doublets(adata, _Samples(adata, counts, options, doublets=True), rate)


class _Samples:
    """The samples of an AnnData, with each one's `cells`, and what `measure` finds for them."""

    def __init__(self, adata: AnnData, counts: Counts, options: dict[str, Any], doublets: bool):
        batch, method = cell_option(adata, options["batch"], "batch"), options.get("method")
        if (calls := called_cells(adata)) is None and (method != "mad" or doublets):
            refuse_empty_droplets(counts, batch)
        self.is_cell = np.ones(counts.n_cells, bool) if calls is None else calls
        self.samples, self.options = as_samples(batch, counts.n_cells), options
        self.names = self.samples.names.astype(str).astype(object)
        self.cells = self.samples.members(self.is_cell)
        # A sample is judged by itself, so its genes count even if other samples lack them.
        genes = ~(known_spike_ins(adata) | other_features(adata))
        self.mito = mitochondrial_genes(adata, options.get("mito")) & genes
        seed = int(as_generator(options.get("rng", 0)).integers(1 << 62))
        task = Task(genes, self.mito, method == "neighbours", doublets, seed)
        self.metrics, self.usual, self.doublet_scores = measure(counts, self.cells, task)


def _store_calls(adata: AnnData, calls: cells.CellCalls, parameters: dict[str, Any]) -> None:
    record(adata, "call_cells", parameters, samples=calls.samples)
    adata.obs["is_cell"], adata.obs["cell_fdr"] = calls.is_cell, calls.fdr
    adata.var["ambient"] = np.full(adata.n_vars, np.nan)
    remove_key(adata, "varm/ambient")
    if calls.ambient is not None:
        adata.var["ambient"] = calls.ambient[~calls.samples["filtered"]].mean(axis=0)
        if len(calls.ambient) > 1:
            adata.varm["ambient"] = calls.ambient.T


def _store_outliers(adata: AnnData, found: _Samples) -> np.ndarray:
    """Returns the number of each barcode's first reason, or -1."""
    metrics, options = found.metrics, found.options
    flags, limits = np.zeros((len(metrics), 3), bool), np.full((len(found.names), 3), np.nan)
    rule = outliers.by_mad if options["method"] == "mad" else outliers.among_neighbours
    for sample, own in enumerate(found.cells):
        if len(own):
            flags[own], limits[sample] = rule(metrics[own], found.usual[own])
    flags[:, 1] |= found.is_cell & (metrics[:, 0] == 0)
    table = {"sample": found.names, "min_counts": limits[:, 0], "min_genes": limits[:, 1]}
    table["max_pct_mt"] = 100 * limits[:, 2]
    record(adata, "find_outliers", options, samples=table)
    columns = metrics[:, 0], metrics[:, 1].astype(np.int32), metrics[:, 2]
    for name, values in zip(METRICS, columns, strict=True):
        adata.obs[name], adata.obs[f"log1p_{name}"] = values, np.log1p(values)
    adata.obs["pct_counts_mt"] = 100 * outliers.mito_shares(metrics)
    adata.obs["outlier"] = is_outlier = np.asarray(flags.any(axis=1))
    if options["batch"] is None:
        _warn_of_joined_samples(adata, found.is_cell, is_outlier)
    if metrics[:, 2].any():
        adata.var["mt"] = found.mito
    elif options["mito"] is not False:
        warn(
            "No mitochondrial genes with counts were found, so cells are judged by their totals "
            "and genes alone. Name those genes with `mito`, or pass mito=False (--mito none)."
        )
    return np.where(is_outlier, flags.argmax(axis=1), -1)


def _warn_of_joined_samples(adata: AnnData, is_cell: np.ndarray, is_outlier: np.ndarray) -> None:
    """Beside deeper samples, a shallow one looks like so many damaged cells."""
    for name in (name for name in SAMPLE_COLUMNS if holds_batches(adata, name)):
        samples = as_samples(cell_option(adata, name, name), adata.n_obs)
        losing = samples.number_in(is_outlier) > samples.number_in(is_cell) * MOST_LOST
        if len(samples.names) > 1 and losing.any():
            warn(
                f"Many cells of {listed(samples.names[losing].tolist(), 5)} in obs[{name!r}] are "
                "outliers beside the others. If these are samples, judge each by itself with "
                f"batch={name!r} (--batch {name})."
            )


def _store_doublets(adata: AnnData, found: _Samples, rate: float | None) -> np.ndarray:
    scores = np.where(found.is_cell, np.nan_to_num(found.doublet_scores), np.nan)
    rates, thresholds = np.array([rate_and_threshold(scores[c], rate) for c in found.cells]).T
    table = {"sample": found.names, "expected_rate": rates, "threshold": thresholds}
    record(adata, "find_doublets", {"doublet_rate": rate} | found.options, samples=table)
    adata.obs["doublet_score"] = scores
    adata.obs["predicted_doublet"] = is_doublet = scores > thresholds[found.samples.codes]
    return is_doublet


def by_sample(adata: AnnData, step: str, column: str) -> dict[str, Any]:
    """The entries that are not blank in a column of a step's table, such as `qc`'s failures."""
    table = adata.uns["gpunorm"].get(step, {}).get("samples", {"sample": (), column: ()})
    return {name: each for name, each in zip(table["sample"], table[column], strict=True) if each}
