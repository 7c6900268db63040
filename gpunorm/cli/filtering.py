"""`--min-counts`, `--min-genes` and `--min-cells`: the input without its poor cells and genes."""

import argparse
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from anndata import AnnData
from anndata.io import read_elem

from gpunorm.base.errors import InputError, warn
from gpunorm.cli.input import announce, counts_in, opened, raw_as_counts, study_budget
from gpunorm.device import Device
from gpunorm.io.h5ad import Dropped, Input, opened_anndata
from gpunorm.io.write import Subset, write_subset
from gpunorm.matrix import Counts
from gpunorm.matrix.disk.budget import scratch_folder, writing_scratch
from gpunorm.matrix.disk.files import reading
from gpunorm.pp.options import known_spike_ins
from gpunorm.pp.reading import counts_of, other_features
from gpunorm.pp.writing import record
from gpunorm.stats.tallies import cells_per_gene, genes_per_cell

LIMITS = ("min_counts", "min_genes", "min_cells")
#: The arrays in `uns["glmpca"]` that follow its `genes`, and the axis along which they do.
GLMPCA_AXES = {"intercepts": 0, "batch_effects": 1, "coefficients": 0, "theta": 0}


@contextmanager
def opened_and_filtered(arguments: argparse.Namespace, device: Device) -> Iterator[Input]:
    """Says what was read and kept. A streamed input is filtered into a temporary file."""
    limits = {name: getattr(arguments, name) for name in LIMITS}
    with opened(arguments) as source:
        announce(source, arguments.inputs)
        if not any(limits.values()):
            yield source
            return
        subset, dropped = _subset(source, arguments, device)
        with _only(subset, source) as filtered:
            record(filtered.adata, "filter", limits)
            yield replace(filtered, notes=source.notes, n_samples=source.n_samples, dropped=dropped)


def _subset(source: Input, arguments: argparse.Namespace, device: Device) -> tuple[Subset, Dropped]:
    adata, (layer, in_raw) = source.adata, counts_in(source, arguments)
    counted = raw_as_counts(adata) if in_raw else adata
    with study_budget(source):
        counts = counts_of(counted, layer, device)
    cells = _good_cells(counts, arguments.min_counts, arguments.min_genes)
    genes = _good_genes(counted, counts, cells, arguments.min_cells)
    print(
        f"  kept {cells.sum():,} of {len(cells):,} cells, and {genes.sum():,} of {len(genes):,} "
        "genes"
    )
    in_x = genes if counted.var_names.equals(adata.var_names) else np.ones(adata.n_vars, bool)
    dropped = Dropped(adata.obs[~cells], counts.totals[~cells], int((~genes).sum()))
    return Subset(cells, in_x, genes if in_raw else None), dropped


def _good_cells(counts: Counts, min_counts: int | None, min_genes: int | None) -> np.ndarray:
    cells = counts.totals >= (min_counts or 0)
    if not cells.any():
        raise InputError(
            f"No cell reaches --min-counts {min_counts}. The most is {counts.totals.max():,.0f}."
        )
    if min_genes:
        n_genes = genes_per_cell(counts)
        if (most := n_genes[cells].max()) < min_genes:
            raise InputError(f"No cell reaches --min-genes {min_genes}. The most is {most:,.0f}.")
        cells &= n_genes >= min_genes
    return cells


def _good_genes(
    adata: AnnData, counts: Counts, cells: np.ndarray, min_cells: int | None
) -> np.ndarray:
    """Spike-ins and other features that are not genes always stay."""
    if not min_cells:
        return np.ones(counts.n_genes, bool)
    n_cells = cells_per_gene(counts, cells)
    if (most := n_cells[counts.genes].max()) < min_cells:
        raise InputError(f"No gene reaches --min-cells {min_cells}. The most is {most:,.0f}.")
    return (n_cells >= min_cells) | known_spike_ins(adata) | other_features(adata)


@contextmanager
def _only(subset: Subset, source: Input) -> Iterator[Input]:
    if not source.is_partial:
        adata = source.adata[subset.cells, subset.genes].to_memory(copy=True)
        if subset.raw_genes is not None:
            adata.raw = adata.raw[:, subset.raw_genes].to_adata()
        adata.uns.update(_renumbered(adata.uns.get("glmpca"), subset.genes))
        yield replace(source, adata=adata)
        return
    kind = "zarr" if hasattr(source.root, "store") else "h5ad"
    with reading():
        fit = read_elem(source.root["uns/glmpca"]) if "uns/glmpca" in source.root else None
    replaced = {f"uns/{key}": value for key, value in _renumbered(fit, subset.genes).items()}
    with tempfile.TemporaryDirectory(prefix=".gpunorm-", dir=scratch_folder()) as folder:
        path = Path(folder, f"filtered.{kind}")
        with writing_scratch():
            write_subset(source.root, subset, path, replaced)
        with opened_anndata(path, kind) as filtered:
            yield replace(filtered, is_temporary=True)


def _renumbered(fit: Any, kept: np.ndarray) -> dict[str, Any]:
    """The change to `uns`, where a GLM-PCA names its genes by their column numbers."""
    genes = np.asarray(fit.get("genes") if isinstance(fit, Mapping) else None)
    if kept.all() or genes.dtype.kind not in "iu":
        return {}
    if (genes >= len(kept)).any():
        warn('uns["glmpca"] was fitted to other genes than the input has, and is left as it is.')
        return {}
    stays = kept[genes]
    arrays = {
        name: np.compress(stays, fit[name], axis)
        for name, axis in GLMPCA_AXES.items()
        if name in fit
    }
    return {"glmpca": {**fit, **arrays, "genes": (np.cumsum(kept) - 1)[genes[stays]]}}
