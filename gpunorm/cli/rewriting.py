"""The frame of a command that reads counts and writes them back with its results."""

import argparse
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, nullcontext

import anndata
import numpy as np

from gpunorm.base.errors import InputError
from gpunorm.cli.cluster import counts_as_dask, joined
from gpunorm.cli.filtering import opened_and_filtered
from gpunorm.cli.input import raw_of, with_settings
from gpunorm.cli.timing import stage
from gpunorm.device import Device
from gpunorm.io.writers.changes import TABLES, Snapshot
from gpunorm.io.writers.output import check_output, replacing
from gpunorm.io.writers.saving import save
from gpunorm.matrix import View
from gpunorm.pp.columns import known_spike_ins
from gpunorm.pp.reading import OpenedLayer, counts_of

RAW_LAYER = "raw.X"

# Lets a layer wait in an AnnData, to be computed as it is written.
anndata.abc.CSRDataset.register(View)


@contextmanager
def rewriting(
    arguments: argparse.Namespace, device: Device
) -> Iterator[tuple[anndata.AnnData, OpenedLayer]]:
    """Yields the input and its layer of counts, and then writes it, as changed, to the output."""
    output = arguments.output
    _check_output(arguments)
    with with_settings(arguments), ExitStack() as stack:
        on_cluster = arguments.scheduler is not None
        if on_cluster:
            stack.enter_context(joined(arguments.scheduler, arguments.input))
        with stage("Checked the counts"):
            source = stack.enter_context(opened_and_filtered(arguments, device))
            adata, layer = source.adata, RAW_LAYER if arguments.raw else arguments.layer
            if arguments.raw:
                _require_matching_raw(adata)
                adata.layers[RAW_LAYER] = adata.raw.X
            with counts_as_dask(source, layer) if on_cluster else nullcontext():
                counts = counts_of(adata, layer, device)
            _announce_other_features(adata, counts.genes)
        before = Snapshot(adata)
        yield adata, OpenedLayer(layer, counts, defers_results=counts.source.is_streamed)
        if arguments.raw:
            del adata.layers[RAW_LAYER]
        _require_free_names(adata, changed := before.changed(adata))
        replaced = [path for path in changed if path in (source.root or ())]
        with stage(f"Wrote {output}"), replacing(output, arguments.force) as partial:
            save(source, before, partial, arguments.compression)
        if replaced:
            print(f"  with new values for the input's {', '.join(replaced)}")


def _announce_other_features(adata: anndata.AnnData, genes: np.ndarray) -> None:
    spike_ins = known_spike_ins(adata)
    others = "other features, such as antibodies or controls,"
    for mask, kind in (spike_ins, "spike-ins"), (~genes & ~spike_ins, others):
        if mask.any():
            print(f"  {mask.sum():,} {kind} do not count as the cells' own genes")


def _check_output(arguments: argparse.Namespace) -> None:
    output, suffix = arguments.output, arguments.output.suffix.lower()
    if suffix not in (".h5ad", ".zarr"):
        raise InputError(f"The output's name, {output}, must end in .h5ad or .zarr.")
    if suffix == ".zarr" and arguments.compression:
        raise InputError("--compression is for h5ad output. A zarr store is always compressed.")
    source, target = arguments.input.resolve(), output.resolve()
    if target in source.parents or (source.suffix == ".zarr" and source in target.parents):
        raise InputError("Neither the input nor the output may lie inside the other.")
    check_output(output, arguments.force)


def _require_free_names(adata: anndata.AnnData, changed: Collection[str]) -> None:
    """A file keeps a table's index among its columns."""
    for table in TABLES:
        if f"{table}/{(name := getattr(adata, table).index.name)}" in changed:
            raise InputError(f"The index of {table} is called {name!r}, as a result is. Rename it.")


def _require_matching_raw(adata: anndata.AnnData) -> None:
    if not raw_of(adata).var_names.equals(adata.var_names):
        raise InputError(
            "raw.X has other genes than X, so its normalized values cannot be a layer of this "
            "file. Save adata.raw.to_adata() as a file of its own, and normalize that."
        )
