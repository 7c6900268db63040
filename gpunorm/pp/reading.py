"""Finds the counts in an AnnData, or says where they might be."""

from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

from anndata import AnnData

from gpunorm.base.errors import InputError, NotCountsError, listed
from gpunorm.device import DeviceLike
from gpunorm.matrix import Counts, Matrix, as_counts
from gpunorm.matrix.validation import Check, check_counts
from gpunorm.pp.features import own_genes


@dataclass(frozen=True)
class OpenedLayer:
    """In place of a layer's name: its counts, opened and checked once for several steps."""

    name: str | None
    counts: Counts
    #: Whether a matrix result is left as a view, for a caller who writes it to a file.
    defers_results: bool = False


Layer: TypeAlias = str | OpenedLayer | None


def counts_of(
    adata: AnnData,
    layer: Layer,
    device: DeviceLike,
    check: Check | None = None,
) -> Counts:
    """The counts, in which only the cell's own genes count: not spike-ins or antibodies."""
    if not isinstance(adata, AnnData):
        raise InputError(
            f"The functions of gpunorm.pp take an AnnData, not {type(adata).__name__}. Those at "
            "the top of gpunorm take matrices."
        )
    if isinstance(layer, OpenedLayer):
        return layer.counts
    refuse_backed_view(adata)
    if layer is not None and layer not in _layers(adata):
        raise InputError(f"There is no layer {layer!r}. The layers are: {listed(_layers(adata))}.")
    matrix = adata.X if layer is None else adata.layers[layer]
    if matrix is None:
        raise NotCountsError(f"X is empty. {_other_counts(adata, layer, device)}")
    logged = layer is None and "log1p" in adata.uns
    check = check or partial(check_counts, marked_as_logs=logged)
    try:
        return as_counts(matrix, device, check, own_genes(adata))
    except NotCountsError as error:
        where = "X" if layer is None else f"Layer {layer!r}"
        raise NotCountsError(
            f"{where} does not hold counts. {error} {_other_counts(adata, layer, device)}"
        ) from None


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
