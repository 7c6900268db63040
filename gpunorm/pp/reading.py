"""Finds the counts that a function works on, in `X` or a layer, and the AnnData to change."""

from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from anndata import AnnData

from gpunorm.base.errors import InputError, NotCountsError, listed, warn
from gpunorm.device import DeviceLike
from gpunorm.io.slots import RAW_LAYER, from_slots, slots_of
from gpunorm.io.study import MEASURED
from gpunorm.matrix import Counts, Matrix, as_counts
from gpunorm.matrix.checks.counts import Check, check_counts
from gpunorm.matrix.disk.files import is_on_disk
from gpunorm.pp.feature_types import feature_types_of
from gpunorm.pp.options import batch_or_samples, cell_option, gene_option, known_spike_ins


@dataclass(frozen=True)
class OpenedLayer:
    """Stands in for a layer's name, with its counts opened and checked once for several steps."""

    name: str | None
    counts: Counts
    #: Whether a matrix result is left as a view, for a caller who writes it to a file.
    defers_results: bool = False


Layer: TypeAlias = str | OpenedLayer | None


def counts_of(
    adata: AnnData, layer: Layer, device: DeviceLike, check: Check | None = None
) -> Counts:
    """The counts, in which only the cell's own genes count."""
    require_anndata(adata)
    if isinstance(layer, OpenedLayer):
        return layer.counts
    genes = own_genes(adata, types := feature_types_of(adata))
    refuse_backed_view(adata)
    if layer is not None and layer not in _layers(adata):
        raise InputError(f"There is no layer {layer!r}. The layers are: {listed(_layers(adata))}.")
    matrix = adata.X if layer is None else adata.layers[layer]
    if matrix is None:
        raise NotCountsError(f"X is empty. {_other_counts(adata, layer, device)}")
    logged = layer is None and "log1p" in adata.uns
    check = check or partial(check_counts, marked_as_logs=logged)
    try:
        counts = as_counts(matrix, device, check, genes)
    except NotCountsError as error:
        if layer == RAW_LAYER:
            raise NotCountsError(f"{RAW_LAYER} does not hold counts. {error}") from None
        where = "X" if layer is None else f"Layer {layer!r}"
        raise NotCountsError(
            f"{where} does not hold counts. {error} {_other_counts(adata, layer, device)}"
        ) from None
    samples = cell_option(adata, batch_or_samples(adata, None), "batch")
    return replace(counts, samples=None if samples is None else samples.array, column_types=types)


def require_anndata(adata: Any) -> None:
    if not isinstance(adata, AnnData):
        hint = "Pass one modality of a MuData. Functions at the top of gpunorm take matrices."
        raise InputError(f"This function takes an AnnData, not {type(adata).__name__}. {hint}")


def refuse_backed_view(adata: AnnData) -> None:
    if adata.is_view and adata.isbacked:
        raise InputError(
            "A view of a backed AnnData cannot hold results. Load it with `.to_memory()`, or save "
            'it with `.copy("subset.h5ad")`.'
        )


def _layers(adata: AnnData) -> list[str]:
    return [name for name in adata.layers if name is not None]  # anndata 0.13 lists X as None


def _other_counts(adata: AnnData, tried: str | None, device: DeviceLike) -> str:
    genes = own_genes(adata)
    layers = [
        name
        for name in _layers(adata)
        if name != tried and _is_counts(adata.layers[name], device, genes)
    ]
    if layers:
        return (
            f"Layers that look like counts: {listed(layers)}; choose one with layer= (--layer on "
            "the command line)."
        )
    if tried is not None and _is_counts(adata.X, device, genes):
        return "X looks like counts; leave out the layer."
    if adata.raw is not None and _is_counts(adata.raw.X, device):
        return "raw.X looks like counts; choose it with use_raw=True (--raw on the command line)."
    return "No layer looks like counts."


def _is_counts(matrix: Matrix, device: DeviceLike, genes: Any = None) -> bool:
    try:
        as_counts(matrix, device, genes=genes)
    except InputError:
        return False
    return True


def own_genes(adata: AnnData, types: np.ndarray | None = None) -> np.ndarray:
    """The mask of the features that count as the cells' own genes."""
    return ~(known_spike_ins(adata) | other_features(adata, types) | unshared_genes(adata))


def unshared_genes(adata: AnnData) -> np.ndarray:
    """The mask of the genes that some joined samples did not measure, whose zeros are no counts."""
    if MEASURED not in adata.var:
        return np.zeros(adata.n_vars, bool)
    return ~gene_option(adata, MEASURED)


def other_features(adata: AnnData, types: np.ndarray | None = None) -> np.ndarray:
    """The features that `var` marks as not genes or, without a type, that are named so.

    A matrix without any gene, such as one of antibodies alone, is taken as it is.
    """
    others = (feature_types_of(adata) if types is None else types) != "genes"
    return others & ~others.all()


def to_change(adata: AnnData, *, inplace: bool = True, copy: bool = False) -> AnnData:
    """The AnnData that gets the results: a copy, or else the given one, no longer a view."""
    if copy and not inplace:
        raise InputError("`copy=True` cannot be used with `out=True` or `inplace=False`.")
    if not inplace or not isinstance(adata, AnnData):
        return adata
    refuse_backed_view(adata)
    if copy:
        on_disk = any(map(is_on_disk, [adata.X, *adata.layers.values()]))
        return from_slots(_copied(slots_of(adata))) if on_disk else adata.copy()
    if adata.is_view:
        warn("The AnnData was a view, and is now a copy.")
        adata.uns = deepcopy(dict(adata.uns))  # setting an attribute detaches a view
    return adata


def _copied(part: Any) -> Any:
    """A deep copy that shares what is on disk, since that is never written to."""
    if isinstance(part, dict):
        return {key: _copied(each) for key, each in part.items()}
    return part if is_on_disk(part) else deepcopy(part)
