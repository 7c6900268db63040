"""`gn.read`: one file, or the samples of a study, each of which is checked for counts."""

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import scipy.sparse as sp
from anndata import AnnData

from gpunorm.base.errors import InputError, NotCountsError, warn
from gpunorm.base.options import as_switch
from gpunorm.io.inputs import as_names, as_path
from gpunorm.io.read import explaining_failure, format_of, read_with_notes
from gpunorm.io.samples import study_in
from gpunorm.io.study import RAW, SampleFile, Study, element_named, joined, matrix_of
from gpunorm.matrix import as_counts
from gpunorm.matrix.checks.counts import check_counts
from gpunorm.pp.modalities import import_mudata, mudata_of
from gpunorm.pp.reading import counts_of, own_genes

PathLike: TypeAlias = str | os.PathLike[str]


def read(
    path: PathLike | Iterable[PathLike] | Mapping[str, PathLike],
    *,
    genome: str | None = None,
    feature_types: str | Sequence[str] | None = None,
    cells_in_rows: bool | None = None,
    annotation: str | Sequence[str] | None = None,
    layer: str | None = None,
    use_raw: bool = False,
    all_genes: bool = False,
    as_mudata: bool = False,
) -> Any:
    """Read counts into memory, as cells x genes.

    Parameters
    ----------
    path
        An h5ad or h5mu file, a zarr store, a Cell Ranger h5 file, an mtx file, a pipeline's output
        folder, a loom file, or a table of delimited text. Mtx and text files may be compressed.
        Or several samples, in any mix of these formats: a list of paths, a mapping from names to
        paths, a folder of samples, or a sample sheet. An option applies to those that take it.
    genome
        For Cell Ranger h5 and mtx with several genomes: the one to read, or `"all"`.
    feature_types
        For Cell Ranger h5 and mtx: the types to keep, or `"all"`. By default, Gene Expression,
        with a warning if that leaves out antibodies, peaks or guides.
    cells_in_rows
        For text and mtx: whether the file is cells x genes, or else genes x cells. By default its
        names, headings or shape tell; a table that leaves it in doubt is an error.
    annotation
        For text: the headings of the columns that hold numbers but no counts. By default they are
        known by their headings, and a doubtful one is an error. `[]` says that there are none.
    layer, use_raw
        For h5ad, zarr and loom: the counts are in this layer, or in `raw.X`. They become `X`.
    all_genes
        For several samples: keep every gene of any sample, with zeros where one did not measure it.
        Only the shared genes, `var["measured_in_all"]`, enter the estimates of `gpunorm.pp`.
    as_mudata
        Read all types of feature, as the modalities of a MuData. An h5mu file always gives one.

    Returns
    -------
    For h5ad and zarr, what was saved. For the others, `X` is CSR and names are unique. Several
    samples are joined in the order of their names, which `obs["sample"]` holds. Their genes are
    matched by id, or else by name, and sorted. Those that some sample lacks are left out, with a
    warning that says which sample cost how many.

    Examples
    --------
    >>> import gpunorm as gn
    >>> gn.simulate(n_cells=200, n_genes=500).write_h5ad("simulated.h5ad")
    >>> gn.read("simulated.h5ad").shape
    (200, 500)
    """
    if not isinstance(genome, str | None):
        raise InputError(f"`genome` must be one name or 'all', not {genome!r}.")
    if not isinstance(cells_in_rows, bool | np.bool_ | None):
        raise InputError(f"`cells_in_rows` must be True, False or None, not {cells_in_rows!r}.")
    options: dict[str, Any] = {
        "genome": genome,
        "feature_types": as_names(feature_types, "feature_types"),
        "cells_in_rows": None if cells_in_rows is None else bool(cells_in_rows),
        "annotation": as_names(annotation, "annotation"),
    }
    element = element_named(layer, as_switch(use_raw, "use_raw"))
    if as_switch(as_mudata, "as_mudata") and feature_types is None:
        options["feature_types"] = False
    if (found := study_in(path)) is not None:
        all_genes, join = as_switch(all_genes, "all_genes"), partial(_stacked, options)
        study, (adata, notes) = joined(found, options, element, all_genes, join)
        for note in filter(None, [study.difference, *study.losses, *notes]):
            warn(note)
    elif format_of(file := as_path(path)) == "h5mu" and element == "X" and not feature_types:
        with explaining_failure(file, "h5mu"):
            return import_mudata().read_h5mu(file)
    else:
        adata = read_with_notes(file, **options).adata
    if found is None and element != "X":
        matrix = matrix_of(adata, element)[0]
        adata = adata.raw.to_adata() if use_raw else adata
        adata.X = matrix if use_raw else matrix.copy()
        adata.uns.pop("log1p", None)  # which described the former X
    return mudata_of(adata) if as_mudata else adata


def _stacked(options: Mapping[str, Any], study: Study) -> tuple[AnnData, list[str]]:
    """The study in memory, with the layers and `raw` of all samples, and notes on the rest."""
    element = study.element
    adata = AnnData(None, study.obs, study.var, study.uns, obsm=study.obsm, varm=study.varm)
    left_out, faults = [], []
    for name, is_joinable in ({element: element != "X" or study.has_x} | study.others).items():
        is_layer = name.startswith("layers/") and element != RAW
        if not (is_joinable and (name in (element, RAW) or is_layer)):
            left_out.append(name)
            continue
        is_other_raw = name == RAW != element
        own = Study(study.found, options, RAW, study.all_genes) if is_other_raw else study
        try:
            matrix = _matrix(own, name, must_be_counts=name == element != "X")
        except NotCountsError as error:
            faults.append(error)
            continue
        if name == element:
            adata.X = matrix
        elif is_layer:
            adata.layers[name.removeprefix("layers/")] = matrix
        else:
            adata.raw = AnnData(matrix, study.obs[[]], own.var)
            study.sketches = study.sketches or own.sketches
    if adata.X is None and (element != "X" or not (any(adata.layers) or adata.raw)):
        hint = "Not every sample has X. Say where the counts are, with layer= or use_raw=True."
        raise faults[0] if faults else InputError(hint)
    notes = [f"left out a matrix that holds counts in only some samples. {each}" for each in faults]
    notes += [f"left out of the joined samples: {', '.join(left_out)}"] * bool(left_out)
    return adata, notes


def _matrix(study: Study, element: str, must_be_counts: bool) -> sp.csr_matrix:
    """One matrix of all samples. It may hold other values than counts, but not in some only."""
    faults, check_one = [], partial(check_sample, {})

    def check(*sample: Any) -> None:
        try:
            check_one(*sample)
        except NotCountsError as error:
            faults.append(str(error))

    matrix = sp.vstack(list(study.blocks(element, check)), format="csr")
    if faults and (must_be_counts or len(faults) < len(study.samples)):
        raise NotCountsError(faults[0])
    return matrix


def check_sample(
    masks: dict[int, np.ndarray], file: SampleFile, place: str, matrix: sp.csr_matrix
) -> None:
    """Checks one sample. Among the joined cells, a normalized one could pass.

    `masks` gathers the own genes of each of a study's tables, which many samples share.
    """
    check = partial(check_counts, marked_as_logs=file.is_logged and place == "X")
    # Telling genes from other features would take longer than reading a plate's single cells.
    if len(file.obs) > 1 and id(file.var) not in masks:
        masks[id(file.var)] = own_genes(AnnData(var=file.var))
    genes = masks[id(file.var)] if len(file.obs) > 1 else None
    try:
        as_counts(matrix, "cpu", check, genes)
    except NotCountsError:  # the whole file can say where the counts are
        with file.opened() as source:
            adata = AnnData(matrix, var=file.var) if place == RAW else source.adata
            counts_of(adata, None if place in ("X", RAW) else place.removeprefix("layers/"), "cpu")
