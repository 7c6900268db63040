"""Opens the input of a command: a file or a study, and a Dask cluster for it."""

import argparse
import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import anndata
import scipy.sparse
from anndata import AnnData

from gpunorm.base.errors import DeviceError, InputError, warn
from gpunorm.base.settings import NAMES, settings
from gpunorm.device import CpuDevice, Device
from gpunorm.io.h5ad import Input, is_zarr_store, opened_anndata
from gpunorm.io.inputs import watched
from gpunorm.io.output import remove
from gpunorm.io.read import format_of, read_with_notes
from gpunorm.io.samples import Found, study_of
from gpunorm.io.study import RAW, Study, element_named, joined, write_study
from gpunorm.matrix import Counts
from gpunorm.matrix.disk.budget import temporary_folder, writing_scratch
from gpunorm.matrix.disk.files import check_all_stored, explaining, is_on_disk, is_sparse_on_disk
from gpunorm.matrix.disk.packed import PackedRows
from gpunorm.matrix.disk.source import share_packed
from gpunorm.matrix.subset import Subset
from gpunorm.methods.registry import MADE_FOR
from gpunorm.pp._read import check_sample
from gpunorm.pp.feature_types import type_spelt
from gpunorm.pp.options import batch_or_samples
from gpunorm.pp.raw import raw_counts
from gpunorm.pp.reading import counts_of

#: The counts go to a cluster in blocks of about this size, and in at least so many.
ENTRIES_PER_BLOCK, LEAST_BLOCKS = 10_000_000, 16
READING_OPTIONS = ("genome", "feature_types", "cells_in_rows", "annotation")


def inputs_in_words(arguments: argparse.Namespace) -> str:
    first, *others = arguments.inputs
    return (first.name or str(first)) + f" and {len(others):,} more" * bool(others)


def _announced(source: Input, paths: list[Path]) -> Input:
    n_samples = source.n_samples
    origin = f"{n_samples:,} sample{'s' * (n_samples > 1)}" if n_samples else paths[0]
    shape = f"{source.adata.n_obs:,} cells x {source.adata.n_vars:,} genes"
    print(f"Read {shape} from {origin}", *source.notes, sep="\n  ")
    return source


def with_settings(arguments: argparse.Namespace) -> AbstractContextManager[None]:
    options = {name: getattr(arguments, name) for name in NAMES if name != "scratch"}
    # The output's disk is the one that is known to be meant for data of this size.
    scratch = arguments.scratch or settings.scratch or arguments.output.resolve().parent
    given = {name: value for name, value in options.items() if value is not None}
    return settings.override(scratch=Path(scratch).absolute(), **given)


@contextmanager
def opened(arguments: argparse.Namespace) -> Iterator[Input]:
    """Opens the input, and says what was read."""
    options = {name: getattr(arguments, name) for name in READING_OPTIONS}
    if options["feature_types"] is None and _asks_for_other_features(arguments):
        options["feature_types"] = False  # all types, in a format that has a choice
    if (study := study_of(arguments.inputs)) is not None:
        with opened_study(study, arguments, options) as found:
            yield _announced(found, arguments.inputs)
        return
    kind = format_of(path := arguments.inputs[0])
    # With an option, the reader says that it does not apply.
    is_native = kind in ("h5ad", "zarr") or f".{kind}" == arguments.output.suffix.lower() == ".h5mu"
    if not is_native or any(value not in (None, False) for value in options.values()):
        reading = read_with_notes(path, **options)
        yield _announced(Input(reading.adata, notes=reading.notes), arguments.inputs)
        return
    require_unchanged = watched(path)
    with opened_anndata(path, kind) as found:
        check_all_stored(found.root, read_later=[element_named(arguments.layer, arguments.raw)])
        yield _announced(replace(found, require_unchanged=require_unchanged), arguments.inputs)


def _asks_for_other_features(arguments: argparse.Namespace) -> bool:
    method, embedded = (getattr(arguments, name, None) for name in ("method", "embed_type"))
    types = method if isinstance(method, Mapping) else [MADE_FOR.get(str(method))]
    return any(type_spelt(each) != "genes" for each in filter(None, [*types, embedded]))


def counts_path(source: Input, arguments: argparse.Namespace) -> str:
    """Where the counts are in the input's file. Joining has put those of a study in X."""
    return "X" if source.n_samples else element_named(arguments.layer, arguments.raw)


def counted(source: Input, arguments: argparse.Namespace) -> tuple[AnnData, str | None]:
    """The AnnData to work on, and its layer of counts. With `--raw`, it is not the input's own."""
    if (path := counts_path(source, arguments)) == RAW:
        return raw_counts(source.adata, None)
    return source.adata, None if path == "X" else arguments.layer


def opened_counts(
    source: Input, adata: AnnData, layer: str | None, arguments: argparse.Namespace, device: Device
) -> Counts:
    """The checked counts of what is `counted`, on the cluster if there is one."""
    is_local = getattr(arguments, "scheduler", None) is None
    as_dask = nullcontext() if is_local else counts_as_dask(replace(source, adata=adata), layer)
    with as_dask:
        return counts_of(adata, layer, device)


@contextmanager
def opened_study(
    found: Found, arguments: argparse.Namespace, options: Mapping[str, Any]
) -> Iterator[Input]:
    """Joins the samples into one temporary file, in the output's format, to be streamed."""
    for sample in found.samples:
        own = sample.path.resolve()
        for output in filter(None, [arguments.output, getattr(arguments, "tsv", None)]):
            is_inside = own in output.resolve().parents and is_zarr_store(own)
            if is_inside or output.resolve() in (own, *own.parents):
                raise InputError(
                    f"{output} would replace the sample {sample.path}. Choose another name."
                )
    kind = "zarr" if arguments.output.suffix.lower() == ".zarr" else "h5ad"
    with temporary_folder() as folder:
        path = folder / f"joined.{kind}"

        def write(study: Study) -> PackedRows:
            remove(path)  # which an attempt with further forms of the samples has written
            with writing_scratch():
                return write_study(study, path, partial(check_sample, {}))

        element = element_named(arguments.layer, arguments.raw)
        study, packed = joined(found, options, element, arguments.all_genes, write)
        with opened_anndata(path, kind) as source:
            share_packed(source.adata.X, packed)
            source = replace(source, notes=_notes_on(study), n_samples=len(study.samples))
            del study, packed  # each sample's tables would stay in memory
            yield source


def _notes_on(study: Study) -> list[str]:
    notes = [f"genes matched by {study.uns['gpunorm']['study']['matched_by']}"]
    (warn if study.loses_many else notes.append)(study.difference)
    if study.others:
        notes.append(f"left in the samples' own files: {', '.join(study.others)}")
    return list(filter(None, [*notes, *study.losses, *study.notes]))


def batch_column(arguments: argparse.Namespace, adata: AnnData) -> str | None:
    """The samples of a study are its batches, unless the user names others or none."""
    if arguments.batch is not None:
        return None if arguments.batch == "none" and "none" not in adata.obs else arguments.batch
    return batch_or_samples(adata, None)


def sample_column(arguments: argparse.Namespace, adata: AnnData) -> str | None:
    """The column of obs with a study's samples, or else with the batches that an option names."""
    batch = batch_column(arguments, adata) if "batch" in arguments else None
    integrated = getattr(arguments, "integrate", None) or [None]
    return batch_or_samples(adata, None) or batch or integrated[0]


@contextmanager
def on_cluster(address: str, paths: list[Path]) -> Iterator[None]:
    """Makes the cluster Dask's current scheduler. `paths` are the inputs."""
    if find_spec("distributed") is None:
        packages = '"distributed>=2025.9" "anndata[lazy]>=0.12.3"'
        raise InputError(f"--scheduler needs Dask. Run `pip install {packages}`.")
    from distributed import Client

    if not address.strip():  # for which Dask would start a cluster of its own
        raise InputError("--scheduler needs an address, such as tcp://127.0.0.1:8786.")
    try:
        client = Client(address)
    except (OSError, ValueError) as error:
        raise InputError(
            f"Could not join a Dask scheduler at {address} ({error}). Give the address that "
            "`dask scheduler` prints."
        ) from error
    with client:
        if not client.nthreads():
            print(f"Waiting for a worker to join {address}", flush=True)
            client.wait_for_workers(1)
        _require_of_workers(client, "has no gpunorm. Install it there", find_spec, "gpunorm")
        path = paths[0]
        if len(paths) == 1 and path.exists() and path.suffix.lower() in (".h5ad", ".zarr"):
            lack = f"cannot see {path.absolute()}. Put the input on a disk that all workers share"
            _require_of_workers(client, lack, os.path.exists, str(path.absolute()))
        if len(paths) > 1 or path.suffix.lower() != ".zarr":  # for the filters of compressed HDF5
            client.run(lambda: bool(import_module("hdf5plugin")))
        print(f"Joined {address}, with {len(client.nthreads())} workers")
        yield


def _require_of_workers(client: Any, lack: str, test: Any, subject: str) -> None:
    for worker, passed in client.run(lambda: bool(test(subject))).items():
        if not passed:
            raise InputError(f"The worker {worker} {lack}.")


@contextmanager
def counts_as_dask(source: Input, layer: str | None) -> Iterator[None]:
    """Makes the counts a Dask array while they are opened, and then puts the input's own back."""
    adata = source.adata
    matrix = adata.X if layer is None else adata.layers.get(layer)
    if matrix is None or 0 in adata.shape:  # which opening reports
        yield
        return
    if is_on_disk(matrix) and not source.is_partial:
        raise InputError(
            "Dask cannot read this old layout of h5ad. Save the file anew with anndata, or leave "
            "out --scheduler."
        )
    if source.n_samples:
        from distributed import get_client

        lack = "cannot see the joined samples. Give --scratch a folder that all workers share"
        _require_of_workers(get_client(), lack, os.path.exists, str(source.path))
    _place(adata, layer, _as_dask(matrix))
    remedy = "Check that the file is not damaged."
    with explaining("The workers could not read the counts", DeviceError, remedy=remedy):
        yield
    _place(adata, layer, matrix)


def _place(adata: anndata.AnnData, layer: str | None, matrix: Any) -> None:
    if layer is None:
        adata.X = matrix
    else:
        adata.layers[layer] = matrix


def _as_dask(matrix: Any) -> Any:
    import dask.array as da

    if isinstance(matrix, Subset):
        return Subset(_as_dask(matrix.whole), *matrix.choices).taken(CpuDevice(), 0)
    if is_sparse_on_disk(matrix):
        chunks = _chunks(matrix.shape, matrix.group["data"].size, matrix.format == "csc")
        return anndata.experimental.read_elem_lazy(matrix.group, chunks)
    if is_on_disk(matrix):
        return anndata.experimental.read_elem_lazy(matrix, _chunks(matrix.shape, matrix.size))
    matrix = matrix.tocsr() if scipy.sparse.issparse(matrix) else matrix
    return da.from_array(matrix, _chunks(matrix.shape, matrix.size), name=False).persist()


def _chunks(shape: tuple[int, int], n_entries: int, by_gene: bool = False) -> tuple[int, int]:
    n_blocks = max(int(n_entries) // ENTRIES_PER_BLOCK, LEAST_BLOCKS)
    length = -(-int(shape[by_gene]) // n_blocks)
    return (-1, length) if by_gene else (length, -1)
