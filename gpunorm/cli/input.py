"""Opens the input of a command."""

import argparse
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import anndata

from gpunorm.base.errors import InputError
from gpunorm.base.settings import settings
from gpunorm.cli.study import opened_study
from gpunorm.io.opening import Input, opened_anndata
from gpunorm.io.readers import format_of, read_with_notes
from gpunorm.io.study.finding import study_of
from gpunorm.matrix.disk.structure import check_all_stored

READING_OPTIONS = ("genome", "feature_types", "cells_in_rows", "annotation")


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
    options = {name: getattr(arguments, name) for name in ("memory", "gpu_memory", "assume_counts")}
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
