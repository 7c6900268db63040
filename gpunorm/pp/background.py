"""Finds the empty droplets and the isotypes for dsb: in the AnnData, or in a second matrix."""

from dataclasses import replace
from os import PathLike
from typing import Any

import numpy as np
from anndata import AnnData

from gpunorm.base.errors import InputError, listed
from gpunorm.base.options import on_host
from gpunorm.io.gene_names import places_among
from gpunorm.io.inputs import as_path
from gpunorm.io.read import format_of
from gpunorm.io.samples import study_in
from gpunorm.matrix import Counts, as_counts
from gpunorm.matrix.checks.counts import check_signs
from gpunorm.methods.dsb import Background
from gpunorm.pp._read import read
from gpunorm.pp.options import cell_option, loaded, named_like, names_of
from gpunorm.pp.reading import counts_of
from gpunorm.pp.writing import for_all_genes, record
from gpunorm.quality.cells import call_cells
from gpunorm.stats.moments import as_batches

ISOTYPE_NAME = r"(?i).*(isotype|control|ctrl)"
MOMENTS = "background_mean", "background_deviation"
#: Barcodes with under this share of a typical empty droplet's antibodies are errors of sequencing.
LEAST_SHARE = 0.1
NEEDS = (
    "dsb needs the antibodies of empty droplets. Run gpunorm.pp.call_cells on the raw matrix, and "
    "then keep its cells. Or give `background`: the raw matrix or its path (--option "
    "background=PATH on the command line), a matrix of empty droplets, or their mask in this one."
)


def with_background(adata: AnnData, counts: Counts, options: dict[str, Any]) -> dict[str, Any]:
    """The options of dsb, with a `Background`, its batches, and the default isotypes."""
    given, batch, isotypes = (options[name] for name in ("background", "batch", "isotypes"))
    if isotypes is None:
        marks = loaded(adata.var).get("isotype", np.empty(0))
        isotypes = np.asarray(marks) if marks.dtype == bool else named_like(adata, ISOTYPE_NAME)
        isotypes = np.flatnonzero(isotypes & counts.genes)
    stored = adata.uns.get("gpunorm", {}).get("background")
    if isinstance(given, str) and given in adata.obs:
        given = cell_option(adata, given, "background")
    empties = _no_cells(adata)
    is_stored = counts.feature_type == "antibodies" and all(n in adata.varm for n in MOMENTS)
    if given is None and stored and is_stored:
        means, deviations = (np.asarray(adata.varm[name]).T for name in MOMENTS)
        found = Background(np.asarray(stored["samples"], str), means, deviations)
        batch = stored["params"].get("batch", batch if len(means) > 1 else None)
    elif given is None and empties is not None:
        found = _of_droplets(counts, empties, cell_option(adata, batch, "batch"))
    elif isinstance(given, str | PathLike | AnnData) or np.ndim(given) == 2:
        found, batch = _of_second_matrix(adata, counts, given, batch)
    else:
        empties = on_host(cell_option(adata, given, "background"))
        if empties.dtype != bool or empties.shape != (adata.n_obs,):
            raise InputError(NEEDS)
        found = Background.of(counts, empties, cell_option(adata, batch, "batch"))
    found = replace(found, empties=empties)
    return options | {"background": found, "batch": batch, "isotypes": isotypes}


def store_background(adata: AnnData, counts: Counts, batch: Any) -> None:
    """Keeps the antibodies' moments in `varm`, where they outlast the empty droplets."""
    antibodies, empties = counts.column_types == "antibodies", _no_cells(adata)
    if empties is None or not np.any(antibodies) or counts.has_negatives:
        return
    labels = cell_option(adata, batch, "batch")
    found = _of_droplets(counts.summed_over(antibodies), empties, labels)
    if len(found.samples):
        adata.varm[MOMENTS[0]], adata.varm[MOMENTS[1]] = found.means.T, found.deviations.T
        column = batch if isinstance(batch, str) else None
        record(adata, "background", {"batch": column}, samples=found.samples.astype(object))


def called_cells(adata: AnnData) -> np.ndarray | None:
    """`obs["is_cell"]`, unless some barcodes have no call, as after joining uncalled samples."""
    if "is_cell" not in adata.obs:
        return None
    calls = cell_option(adata, "is_cell", "is_cell")
    return calls.to_numpy(bool) if set(calls.unique()) <= {False, True} else None


def _no_cells(adata: AnnData) -> np.ndarray | None:
    return None if (is_cell := called_cells(adata)) is None or is_cell.all() else ~is_cell


def _of_droplets(counts: Counts, empties: np.ndarray, batch: Any) -> Background:
    """The background of a raw matrix, most of whose barcodes never were droplets."""
    codes, totals = as_batches(batch, counts.n_cells).codes, counts.totals
    # The typical total is that of a molecule's droplet. A few clumps must not outweigh the rest.
    of_cells = totals[~empties & (totals > 0)]
    weights = empties * np.minimum(totals, np.median(of_cells) if len(of_cells) else np.inf)
    sizes = np.maximum(np.bincount(codes, weights), 1)
    logs = np.bincount(codes, weights * np.log1p(totals)) / sizes
    return Background.of(counts, empties & (totals > LEAST_SHARE * np.expm1(logs)[codes]), batch)


def _of_second_matrix(
    adata: AnnData, counts: Counts, given: Any, batch: Any
) -> tuple[Background, Any]:
    """Its background for the features of `adata`; and the batches, if it has them too."""
    if isinstance(given, str | PathLike):
        is_h5ad = study_in(given) is None and format_of(as_path(given)) in ("h5ad", "zarr")
        given = read(given, feature_types=None if is_h5ad else "all")
    own, var = np.flatnonzero(counts.genes), loaded(adata.var)
    if not isinstance(given, AnnData):
        if np.shape(given)[1] not in (len(own), len(var)):
            raise InputError(f"`background` needs a column for each of {len(own)} antibodies.")
        given = AnnData(given, var=var if np.shape(given)[1] == len(var) else var.iloc[own])
    places = places_among(var.iloc[own], loaded(given.var))
    if (places < 0).any():
        raise InputError(f"`background` lacks the antibodies {listed(var.index[own[places < 0]])}.")
    antibodies = np.isin(np.arange(given.n_vars), places)
    theirs = as_counts(given.X, counts.device, check_signs, antibodies)
    batch = batch if isinstance(batch, str) and batch in given.obs else None
    labels, empties = cell_option(given, batch, "batch"), _no_cells(given)
    barcodes = names_of(adata.obs)
    if empties is None and not barcodes[0].isdecimal() and barcodes.isin(given.obs_names).any():
        empties = ~call_cells(counts_of(given, None, counts.device), batch=labels).is_cell
    found = _of_droplets(theirs, np.ones(given.n_obs, bool) if empties is None else empties, labels)
    moments = (for_all_genes(m.T[places], own, len(var)).T for m in (found.means, found.deviations))
    return Background(found.samples, *moments), batch
