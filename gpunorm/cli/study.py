"""Many inputs: joins them into one temporary file, which the command then streams."""

import argparse
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from anndata import AnnData

from gpunorm.base.errors import InputError, NotCountsError, warn
from gpunorm.base.settings import settings
from gpunorm.io.opening import Input, opened_anndata
from gpunorm.io.study.joining import Study
from gpunorm.io.study.loading import RAW, matrix_of
from gpunorm.io.study.samples import SAMPLE, Found
from gpunorm.io.study.storing import write_study
from gpunorm.matrix.disk.budget import Budget
from gpunorm.matrix.disk.scratch import scratch_folder, writing_scratch
from gpunorm.matrix.droplets import describe_empty_droplets
from gpunorm.pp.reading import counts_of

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
