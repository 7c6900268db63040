"""Opens the input of a command: one file or a study, here or on a Dask cluster."""

import argparse
import os
import tempfile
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

from gpunorm.base.errors import DeviceError, InputError, NotCountsError, warn
from gpunorm.base.settings import NAMES, settings
from gpunorm.io.h5ad import Input, opened_anndata
from gpunorm.io.read import format_of, read_with_notes
from gpunorm.io.samples import SAMPLE, Found, study_of
from gpunorm.io.study import RAW, Study, matrix_of, write_study
from gpunorm.matrix.checks.droplets import describe_empty_droplets
from gpunorm.matrix.disk.budget import Budget, scratch_folder, writing_scratch
from gpunorm.matrix.disk.files import check_all_stored, is_on_disk, is_sparse_on_disk
from gpunorm.pp.reading import counts_of

READING_OPTIONS = ("genome", "feature_types", "cells_in_rows", "annotation")


# Opens the input of a command.


def inputs_in_words(arguments: argparse.Namespace) -> str:
    first, *others = arguments.inputs
    return (first.name or str(first)) + f" and {len(others):,} more" * bool(others)


def announce(source: Input, paths: list[Path]) -> None:
    origin = (
        f"{source.n_samples:,} sample{'s' * (source.n_samples > 1)}"
        if source.n_samples
        else paths[0]
    )
    print(f"Read {source.adata.n_obs:,} cells x {source.adata.n_vars:,} genes from {origin}")
    for note in source.notes:
        print(f"  {note}")


def with_settings(arguments: argparse.Namespace) -> AbstractContextManager[None]:
    options = {name: getattr(arguments, name) for name in NAMES if name != "scratch"}
    # The output's disk is the one that is known to be meant for data of this size.
    scratch = arguments.scratch or settings.scratch or arguments.output.resolve().parent
    given = {name: value for name, value in options.items() if value is not None}
    return settings.override(scratch=Path(scratch).absolute(), **given)


@contextmanager
def opened(arguments: argparse.Namespace) -> Iterator[Input]:
    options = {name: getattr(arguments, name) for name in READING_OPTIONS}
    if (study := study_of(arguments.inputs, arguments.output)) is not None:
        with opened_study(study, arguments, options) as found:
            yield found
        return
    kind = format_of(path := arguments.inputs[0])
    # With an option, the reader says that it does not apply.
    if kind not in ("h5ad", "zarr") or any(
        value not in (None, False) for value in options.values()
    ):
        reading = read_with_notes(path, **options)
        yield Input(reading.adata, notes=reading.notes)
        return
    with opened_anndata(path, kind) as found:
        counts = f"layers/{arguments.layer}" if arguments.layer else "X"
        check_all_stored(found.root, read_later=["raw/X" if arguments.raw else counts])
        yield found


def counts_in(source: Input, arguments: argparse.Namespace) -> tuple[str | None, bool]:
    """The layer with the counts, and whether they are in raw.X. Joining has put them in X."""
    return (None, False) if source.n_samples else (arguments.layer, arguments.raw)


def raw_of(adata: anndata.AnnData) -> Any:
    if adata.raw is None:
        raise InputError("--raw was given, but the file has no raw.X.")
    return adata.raw


def raw_as_counts(adata: anndata.AnnData) -> anndata.AnnData:
    return anndata.AnnData(raw_of(adata).X, obs=adata.obs, var=adata.raw.var)


# Many inputs: joins them into one temporary file, which the command then streams.


MOST_BYTES = 10**9


@contextmanager
def opened_study(
    found: Found, arguments: argparse.Namespace, options: Mapping[str, Any]
) -> Iterator[Input]:
    """In the output's format, so that the file can become the output."""
    for sample in found.samples:
        own = sample.path.resolve()
        for output in filter(None, [arguments.output, getattr(arguments, "tsv", None)]):
            if output.resolve() in (own, *own.parents):
                raise InputError(
                    f"{output} would replace the sample {sample.path}. Choose another name."
                )
    kind = "zarr" if arguments.output.suffix.lower() == ".zarr" else "h5ad"
    with tempfile.TemporaryDirectory(prefix=".gpunorm-", dir=scratch_folder()) as folder:
        notes = _join(found, arguments, options, path := Path(folder, f"joined.{kind}"))
        with opened_anndata(path, kind) as source:
            yield replace(source, notes=notes, n_samples=len(found.samples), is_temporary=True)


def _join(
    found: Found, arguments: argparse.Namespace, options: Mapping[str, Any], path: Path
) -> list[str]:
    element = RAW if arguments.raw else f"layers/{arguments.layer}" if arguments.layer else "X"
    study = Study(found, options, element)
    with writing_scratch():
        is_filtered = bool(arguments.min_counts or arguments.min_genes)
        write_study(study, path, partial(_check, is_filtered))
    notes = [f"genes matched by {study.uns['gpunorm']['study']['matched_by']}", study.difference]
    if study.others:
        notes.append(f"left in the samples' own files: {', '.join(study.others)}")
    return list(filter(None, [*notes, *study.notes]))


def _check(is_filtered: bool, path: Path, adata: AnnData, element: str, matrix: Any) -> None:
    """Among the joined cells, one normalized or unfiltered sample could pass unnoticed."""
    logged: dict[str, Any] = {"log1p": {}} if element == "X" and "log1p" in adata.uns else {}
    try:
        counts = counts_of(
            AnnData(matrix, var=matrix_of(adata, element)[1], uns=logged), None, "cpu"
        )
    except NotCountsError:
        if element != RAW:  # the whole file can say where the counts are
            counts_of(adata, None if element == "X" else element.removeprefix("layers/"), "cpu")
        raise
    if not is_filtered and (description := describe_empty_droplets(counts)):
        warn(f"In {path}: {description}")


def study_budget(source: Input) -> AbstractContextManager[Any]:
    """For opening the counts. A study's tables need room, and its joined file is quick to read."""
    if not source.n_samples or settings.memory is not None:
        return nullcontext()
    return settings.override(memory=min(Budget.current().total, MOST_BYTES))


def batch_column(arguments: argparse.Namespace, adata: AnnData) -> str | None:
    """The samples of a study are its batches, unless the user names others or none."""
    if arguments.batch is not None:
        return None if arguments.batch == "none" and "none" not in adata.obs else arguments.batch
    return SAMPLE if is_study(adata) else None


def is_study(adata: AnnData) -> bool:
    return "study" in adata.uns.get("gpunorm", {}) and SAMPLE in adata.obs


# `--scheduler`: joins a Dask cluster, and hands the counts to its workers.


ENTRIES_PER_BLOCK = 10_000_000
LEAST_BLOCKS = 16


@contextmanager
def joined(address: str, paths: list[Path]) -> Iterator[None]:
    """Makes the cluster Dask's current scheduler. `paths` are the inputs."""
    if find_spec("distributed") is None:
        raise InputError('--scheduler needs Dask. Install gpunorm with `pip install ".[dask]"`.')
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
    """While the counts are opened. Afterwards the input is as it was, to be copied as it is."""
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

        file = str(
            source.root.store.root if hasattr(source.root, "store") else source.root.filename
        )
        lack = "cannot see the joined samples. Give --scratch a folder that all workers share"
        _require_of_workers(get_client(), lack, os.path.exists, file)
    _place(adata, layer, _as_dask(matrix))
    try:
        yield
    except (InputError, DeviceError, MemoryError):
        raise
    except Exception as error:  # each codec has exceptions of its own
        raise InputError(
            f"The workers could not read the counts ({error}). Check that the file is not damaged."
        ) from error
    _place(adata, layer, matrix)


def _place(adata: anndata.AnnData, layer: str | None, matrix: Any) -> None:
    if layer is None:
        adata.X = matrix
    else:
        adata.layers[layer] = matrix


def _as_dask(matrix: Any) -> Any:
    import dask.array as da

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
