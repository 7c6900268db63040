"""Leaves out of a command's input what `--qc` and the filters drop, and keeps a record of it."""

import argparse
from dataclasses import replace
from typing import Any, cast

import numpy as np
import pandas as pd
from anndata import AnnData

from gpunorm import pp
from gpunorm.base.errors import InputError, listed, warn
from gpunorm.base.settings import settings
from gpunorm.cli.input import counted, opened_counts, sample_column
from gpunorm.cli.stages import stage
from gpunorm.device import Device
from gpunorm.io.h5ad import Input, with_all_that_follows_axes
from gpunorm.io.samples import SAMPLE
from gpunorm.io.slots import MAPPINGS, TABLES, Snapshot, elements_of, subset_of
from gpunorm.matrix.disk.source import decompress_once
from gpunorm.pp._qc import by_sample
from gpunorm.pp.feature_types import mitochondrial_genes
from gpunorm.pp.options import known_spike_ins, samples_of
from gpunorm.pp.raw import carry_back, places_of
from gpunorm.pp.reading import Layer, OpenedLayer, counts_of, other_features, own_genes
from gpunorm.pp.writing import record
from gpunorm.quality.outliers import mito_shares
from gpunorm.stats.tallies import CellLimits, Request, tally

#: The limits on cells, in the order of `CellLimits.missed_by`; and then that on genes.
LIMITS = ("min_counts", "min_genes", "max_mito", "min_cells")
#: What is kept of a removed barcode. The last two come from `--qc` alone.
METRICS = ("total_counts", "n_genes_by_counts", "pct_counts_mt", "cell_fdr", "doublet_score")


def filtered(source: Input, arguments: argparse.Namespace, device: Device) -> Input:
    """The input without what is dropped. Matrices on disk stay there, and are cut when read."""
    limits = {name: value for name in LIMITS if (value := getattr(arguments, name))}
    if not (limits or arguments.qc):
        return source
    work, name = counted(source, arguments)
    decompress_once(work.X if name is None else work.layers.get(name))
    layer, column = cast(Layer, name), sample_column(arguments, work)
    barcodes = pd.DataFrame({"reason": "pass"}, work.obs_names, dtype="category")
    if arguments.qc:
        layer = OpenedLayer(name, opened_counts(source, work, name, arguments, device))
        barcodes = _judged(source.adata, work, layer, column, arguments)
    genes = np.ones(work.n_vars, bool)
    if limits and (barcodes["reason"] == "pass").any():
        genes = _apply(limits, barcodes, work, layer, arguments.mito, device)
    cells = (barcodes["reason"] == "pass").to_numpy()
    barcodes.insert(0, "sample", samples_of(work.obs, column))
    _account_for(barcodes, genes, source.adata, {"qc": arguments.qc} | limits)
    _name_emptied_samples(work.obs, cells, column, getattr(arguments, "batch", None))
    source, adata = replace(source, barcodes=barcodes), source.adata
    if cells.all() and genes.all() and not arguments.qc:
        return source
    in_x = genes if work.var_names.equals(adata.var_names) else np.ones(adata.n_vars, bool)
    in_raw = None if work is adata else genes
    return cut(source, cells, in_x, in_raw, is_copied=not getattr(arguments, "results_only", True))


def cut(source: Input, *masks: Any, is_copied: bool = True) -> Input:
    """The input with the masked cells, genes, and genes of raw."""
    is_copied &= source.is_partial and not source.filtered
    adata = with_all_that_follows_axes(source) if is_copied else source.adata
    adata = subset_of(adata, *masks, lazily=True)
    elements = {
        path: value.copy(deep=False) if path in TABLES else value  # they are about to get results
        for path, value in elements_of(adata).items()
        if path not in ("raw", "raw/varm", *MAPPINGS, "uns/gpunorm", "uns/log1p")
    }
    return replace(source, adata=adata, filtered=elements, kept=masks)


def _judged(
    adata: AnnData, work: AnnData, layer: OpenedLayer, column: Any, arguments: argparse.Namespace
) -> pd.DataFrame:
    """Runs `pp.qc` on the `counted` part of `adata`. Returns each barcode's reason and metrics."""
    before, device = None if work is adata else Snapshot(work), layer.counts.device
    options = {name: getattr(arguments, name) for name in ("doublet_rate", "mito")}
    options |= {"call_cells": not settings.assume_cells, "doublets": not arguments.keep_doublets}
    with stage("Judged the cells"):
        pp.qc(work, batch=column, layer=layer, rng=arguments.seed or 0, device=device, **options)
    if before is not None:
        carry_back(work, before, adata, places_of(adata.var, work.var), device)
    return work.obs.filter(["qc_reason", *METRICS]).rename(columns={"qc_reason": "reason"})


def _apply(
    limits: dict[str, Any], barcodes: Any, adata: AnnData, layer: Layer, mito: Any, device: Device
) -> np.ndarray:
    """Enters in `barcodes` their metrics, and a missed limit as the reason. Returns the mask of the
    genes that are kept. Other features neither count nor go."""
    own, passed = own_genes(adata), (barcodes["reason"] == "pass").to_numpy()
    if not (mito := mitochondrial_genes(adata, mito) & own).any() and "max_mito" in limits:
        raise InputError(
            "--max-mito finds no mitochondrial gene, such as MT-CO1, that all samples have. Mark "
            "those genes in a boolean column of var, and name it with --mito."
        )
    if isinstance(layer, OpenedLayer):
        matrix = layer.counts
    elif (matrix := adata.X if layer is None else adata.layers.get(layer)) is None:
        counts_of(adata, layer, device)  # which says where the counts may be
    of_cells = CellLimits(own, *(limits.get(name, 0) for name in LIMITS[:3]))
    request = Request(cell_totals=True, cell_detections=True, gene_detections=True, sets=mito[None])
    found = tally(matrix, request, device, of_cells, passed)
    metrics = np.column_stack([found.cell_totals, found.cell_detections, found.set_totals[0]])
    missed, genes = of_cells.missed_by(metrics), found.gene_detections >= limits.get("min_cells", 0)
    is_hopeless = missed[:, passed].any(axis=0).all() or not genes[own].any()
    if is_hopeless or not ((metrics[:, 0] >= 0) & np.isfinite(metrics[:, 0])).all():
        counts_of(adata, layer, device)  # values that are not counts would be the real cause
    metrics[:, 2] = 100 * mito_shares(metrics)
    for name, metric, values, misses in zip(LIMITS, METRICS, metrics.T, missed, strict=False):
        if misses[passed].all():
            _refuse("cell", name, limits[name], values[passed])
        barcodes[metric] = barcodes.get(metric, values)  # those of --qc count unshared genes too
        if name in limits:
            reasons = barcodes["reason"].cat.add_categories(name)
            barcodes["reason"], passed = reasons.mask(passed & misses, name), passed & ~misses
    if "min_cells" in limits and not genes[own].any():
        _refuse("gene", "min_cells", limits["min_cells"], found.gene_detections[own])
    return genes | known_spike_ins(adata) | other_features(adata)


def _refuse(subject: str, name: str, limit: float, values: np.ndarray) -> None:
    flag, most = f"--{name.replace('_', '-')} {limit}", values.max(initial=0)
    best = f"least is {values.min():.3g}%" if name == "max_mito" else f"most is {most:,.0f}"
    raise InputError(f"No {subject} reaches {flag}. The {best}.")


def _account_for(barcodes: pd.DataFrame, genes: np.ndarray, adata: AnnData, given: dict) -> None:
    """Prints and records how many barcodes each sample has lost, and records which."""
    table = barcodes.groupby(["sample", "reason"], observed=False).size().unstack()
    table = table.set_axis(list(table.index)).set_axis(list(table), axis=1)  # as plain text
    if given["qc"]:
        failures = by_sample(adata, "qc", "failure")
        lines = table.to_string(formatters=[" {:,}".format] * table.shape[1]).splitlines()
        for line, name in zip(lines, [None, *table.index], strict=True):
            print(f"  {line}  FAILED: {failures[name]}" if name in failures else f"  {line}")
    if not (n_kept := table["pass"].sum()):
        raise InputError("No cell passes --qc.")
    n_cells, n_genes = len(barcodes), len(genes)
    print(f"  kept {n_kept:,} of {n_cells:,} cells, and {genes.sum():,} of {n_genes:,} genes")
    # Most of a raw matrix's millions of barcodes have no counts, and are only in that table.
    removed = barcodes[(barcodes["reason"] != "pass") & (barcodes["total_counts"] > 0)]
    removed = removed.astype(dict.fromkeys(removed.columns[2:], np.float32)).rename_axis(None)
    record(adata, "filter", given, samples=table, removed=removed, n_genes=n_genes)


def _name_emptied_samples(obs: Any, kept: np.ndarray, *columns: str | None) -> None:
    for column in (name for name in dict.fromkeys([SAMPLE, *columns]) if name in obs):
        if emptied := sorted(map(str, set(obs[column].dropna()) - set(obs[column][kept]))):
            warn(f'The filters leave no cell of {listed(emptied)}, in obs["{column}"].')
