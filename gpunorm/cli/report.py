"""`--report`: the page that shows a run."""

import argparse
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import numpy as np
import pandas as pd
from anndata import AnnData

from gpunorm.base.errors import InputError
from gpunorm.cli.input import inputs_in_words
from gpunorm.cli.study import batch_column, is_study
from gpunorm.cli.timing import stage
from gpunorm.io.opening import Input
from gpunorm.io.study.samples import SAMPLE
from gpunorm.io.writers.output import check_output, replacing


def check_report(arguments: argparse.Namespace) -> None:
    if (path := arguments.report) is None:
        return
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"The report's name, {path}, must end in .html.")
    if arguments.output.resolve() in path.resolve().parents:
        raise InputError("The report may not lie inside the output.")
    check_output(path, arguments.force)


@contextmanager
def reporting(
    arguments: argparse.Namespace,
    source: Input,
    adata: AnnData,
    totals: np.ndarray,
    results: Collection[str],
) -> Iterator[None]:
    """The page is drawn first, and appears only if the block succeeds."""
    if arguments.report is None:
        yield
        return
    from gpunorm.pl.run import Run, run_report  # matplotlib takes a second to load

    column = SAMPLE if is_study(adata) else batch_column(arguments, adata)
    dropped = source.dropped
    tables = [adata.obs, *([] if dropped is None else [dropped.obs])]
    samples = [
        table[column].astype(str) if column in table else pd.Series("all cells", table.index)
        for table in tables
    ]
    cells = pd.DataFrame({"sample": pd.Categorical(np.concatenate(samples))})
    cells["total"] = np.concatenate([totals, *([] if dropped is None else [dropped.totals])])
    cells["kept"] = np.arange(len(cells)) < adata.n_obs
    embedding = next((path[5:] for path in results if path.startswith("obsm/X_")), None)
    run = Run(adata, cells, 0 if dropped is None else dropped.n_genes, embedding, source.notes)
    with stage("Drew the report"):
        page = run_report(run, f"gpunorm {arguments.command} on {inputs_in_words(arguments)}")
    yield
    with replacing(arguments.report, arguments.force) as partial:
        partial.write_text(page, encoding="utf-8", errors="replace")
    print(f"Wrote {arguments.report}")
