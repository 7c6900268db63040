"""The output of a command: the input with its results, a report, and the closing lines."""

import argparse
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
from anndata import AnnData

from gpunorm.base.anndata_internals import admit_as_matrix
from gpunorm.base.errors import InputError
from gpunorm.cli.filtering import opened_and_filtered
from gpunorm.cli.input import (
    batch_column,
    counts_as_dask,
    counts_in,
    inputs_in_words,
    is_study,
    joined,
    raw_of,
    study_budget,
    with_settings,
)
from gpunorm.cli.raw import RAW_LAYER, carry_back, on_raw_genes, places_in_x
from gpunorm.cli.stages import stage
from gpunorm.device import Device
from gpunorm.io.copying import Duplicate, duplicating
from gpunorm.io.h5ad import Input
from gpunorm.io.output import check_output, replacing
from gpunorm.io.samples import SAMPLE
from gpunorm.io.write import TABLES, Arrangement, Snapshot, in_other_genes, save, save_results
from gpunorm.matrix import View
from gpunorm.pp.options import known_spike_ins
from gpunorm.pp.reading import OpenedLayer, counts_of, other_features

# The frame of a command that reads counts and writes them back with its results.


# Lets a layer wait in an AnnData, to be computed as it is written.
admit_as_matrix(View)


@contextmanager
def rewriting(
    arguments: argparse.Namespace, device: Device
) -> Iterator[tuple[anndata.AnnData, OpenedLayer, Callable[[str], None]]]:
    """Yields the input and its layer of counts, and then writes it, as changed, to the output.

    The third item takes the name of a layer that is finished, and may begin to write it.
    """
    _check_output(arguments)
    check_report(arguments)
    with with_settings(arguments), ExitStack() as stack:
        if on_cluster := arguments.scheduler is not None:
            stack.enter_context(joined(arguments.scheduler, arguments.inputs))
        with stage("Checked the counts"):
            source = stack.enter_context(opened_and_filtered(arguments, device))
            adata, (layer, in_raw), places = source.adata, counts_in(source, arguments), None
            if in_raw:
                if not raw_of(adata).var_names.equals(adata.var_names):
                    places = None if arguments.results_only else places_in_x(adata)
                    adata = on_raw_genes(adata)
                adata.layers[layer := RAW_LAYER] = source.adata.raw.X
            with (
                counts_as_dask(replace(source, adata=adata), layer)
                if on_cluster
                else nullcontext(),
                study_budget(source),
            ):
                counts = counts_of(adata, layer, device)
            _announce_other_features(adata)
        before, duplicate = Snapshot(adata), None
        if not arguments.results_only:
            copying = duplicating(source, arguments.output, arguments.compression)
            duplicate = stack.enter_context(copying)

        def write_ahead(name: str) -> None:
            if duplicate is not None and places is None and not arguments.log_in_x:
                duplicate.add(f"layers/{name}", adata.layers[name])

        opened = OpenedLayer(layer, counts, defers_results=counts.source.is_streamed)
        yield adata, opened, write_ahead
        if in_raw:
            del adata.layers[RAW_LAYER]
        counts_path = "raw/X" if in_raw else "X" if layer is None else f"layers/{layer}"
        results = list(before.changed(adata))
        with reporting(arguments, source, adata, counts.totals, results):
            if arguments.results_only:
                _write_results(arguments, adata, before)
                results = [path for path in results if not path.startswith("layers/")]
            else:
                _write(arguments, source, adata, before, counts_path, places, duplicate)
        say_what_is_next(
            arguments, adata if arguments.results_only else source.adata, results, counts_path
        )


def _write_results(arguments: argparse.Namespace, adata: anndata.AnnData, before: Snapshot) -> None:
    _require_free_names(adata, before.changed(adata))
    output = arguments.output
    with stage(f"Wrote {output}"), replacing(output, arguments.force) as partial:
        save_results(adata, before, partial, arguments.compression)


def _write(
    arguments: argparse.Namespace,
    source: Input,
    work: anndata.AnnData,
    before: Snapshot,
    counts_path: str,
    places: np.ndarray | None,
    duplicate: Duplicate | None,
) -> None:
    """With `places`, the work was on raw's genes, which lie there among those of X."""
    adata, output, layout = source.adata, arguments.output, Arrangement()
    if places is not None:
        of_work, before = before, Snapshot(adata)
        layout.added = carry_back(work, of_work, adata, places)
    if arguments.log_in_x:
        raw = adata.raw.X if counts_path == "raw/X" else None
        raw = raw if places is None else in_other_genes(raw, places, adata.n_vars)
        put_logs_in_x(source, counts_path, raw, layout)
    _require_free_names(adata, changed := before.changed(adata) | layout.added)
    existing = () if source.n_samples else source.root or ()
    replaced = [path for path in changed if path in existing and path not in layout.moved]
    with stage(f"Wrote {output}"), replacing(output, arguments.force) as partial:
        save(source, before, layout, partial, arguments.compression, duplicate)
    if replaced:
        print(f"  with new values for the input's {', '.join(replaced)}")
    for old, new in layout.moved.items():
        if old != counts_path:
            print(f"  with the input's {in_python(old)} in {in_python(new)}")


def _announce_other_features(adata: anndata.AnnData) -> None:
    spike_ins = known_spike_ins(adata)
    others = "other features, such as antibodies or controls,"
    for mask, kind in (spike_ins, "spike-ins"), (other_features(adata) & ~spike_ins, others):
        if mask.any():
            print(f"  {mask.sum():,} {kind} do not count as the cells' own genes")


def _check_output(arguments: argparse.Namespace) -> None:
    output, suffix = arguments.output, arguments.output.suffix.lower()
    if suffix not in (".h5ad", ".zarr"):
        raise InputError(f"The output's name, {output}, must end in .h5ad or .zarr.")
    if suffix == ".zarr" and arguments.compression:
        raise InputError("--compression is for h5ad output. A zarr store is always compressed.")
    target = output.resolve()
    for source in map(Path.resolve, arguments.inputs):
        if target in source.parents or (source.suffix == ".zarr" and source in target.parents):
            raise InputError("Neither the input nor the output may lie inside the other.")
        if target == source and arguments.results_only:
            raise InputError("With --results-only, replacing the input would lose its counts.")
    check_output(output, arguments.force)


def _require_free_names(adata: anndata.AnnData, changed: Collection[str]) -> None:
    """A file keeps a table's index among its columns."""
    for table in TABLES:
        if f"{table}/{(name := getattr(adata, table).index.name)}" in changed:
            raise InputError(f"The index of {table} is called {name!r}, as a result is. Rename it.")


# Where the results go in the output, and the last lines, which say so.


#: With --log-in-x, the layer in which the log values wait to be written.
LOG_LAYER = "X"
COUNTS = "layers/counts"


def put_logs_in_x(source: Input, counts: str, raw_counts: object, layout: Arrangement) -> None:
    """As scanpy expects them. `counts` is their path. What is in the way gets another name."""
    adata = source.adata
    taken = {f"layers/{name}" for name in adata.layers}

    def set_aside(path: str) -> None:
        new = f"layers/original_{path.removeprefix('layers/')}"
        while new in taken:
            new += "_"
        layout.moved[path] = new

    logs = f"layers/{LOG_LAYER}"
    layout.added["X"] = (
        layout.added.pop(logs) if logs in layout.added else adata.layers.pop(LOG_LAYER)
    )
    adata.uns["log1p"] = {"base": None}
    if counts != COUNTS:
        if COUNTS in taken:
            set_aside(COUNTS)
        if raw_counts is None:
            layout.moved[counts] = COUNTS
        else:
            layout.added[COUNTS] = raw_counts
    if counts != "X" and adata.X is not None:
        set_aside("X")


def in_python(path: str) -> str:
    place, _, name = path.partition("/")
    return "raw.X" if path == "raw/X" else f'{place}["{name}"]' if name else place


def say_what_is_next(
    arguments: argparse.Namespace, adata: AnnData, written: Collection[str], counts: str
) -> None:
    """`written` are the paths of the results, and `counts` that of the counts."""
    values = next((path for path in written if path.startswith("layers/") and path != COUNTS), None)
    # A method's own results can be in obsm too, but `project` writes nothing else there.
    prefix = "obsm/" if arguments.command == "project" else "obsm/X_"
    embedding = next((path for path in written if path.startswith(prefix)), None)
    places = {
        "the counts": None if arguments.results_only else COUNTS if arguments.log_in_x else counts,
        "the normalized values": "X" if arguments.log_in_x else values,
        "the size factors": "obs/size_factors" * ("size_factors" in adata.obs),
        "the chosen genes": "var/highly_variable" * (arguments.command == "preprocess"),
        "the embedding": embedding,
    }
    print(f"{arguments.output} holds")
    for what, path in places.items():
        if path:
            print(f"  {what} in {in_python(path)}")
    print("Next, in Python:\n  import gpunorm as gn, scanpy as sc")
    print(f"  adata = gn.read({str(arguments.output)!r})")
    if embedding is not None:
        remark = '  # or first integrate the samples, by obs["sample"]' * is_study(adata)
        print(f'  sc.pp.neighbors(adata, use_rep="{embedding.removeprefix("obsm/")}"){remark}')
    elif not arguments.results_only:
        path = places["the counts"] or ""
        layer = f", layer={path.removeprefix('layers/')!r}" * path.startswith("layers/")
        print(f"  gn.pp.embed(adata{', use_raw=True' if path == 'raw/X' else layer})")
        print("  sc.pp.neighbors(adata)")
    if embedding is None and arguments.results_only:
        print("  # adata.obs and adata.var have the names of the cells and genes, for joining")
        return
    print('  sc.tl.leiden(adata, flavor="igraph")')
    if (values or arguments.log_in_x) and not getattr(arguments, "no_log", False):
        layer = "" if arguments.log_in_x else f", layer={str(values).removeprefix('layers/')!r}"
        # scanpy would take raw where there is one.
        raw = ", use_raw=False" * (adata.raw is not None)
        print(f'  sc.tl.rank_genes_groups(adata, "leiden"{layer}{raw})')


# `--report`: the page that shows a run.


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
    from gpunorm.pl.pages import (
        Run,  # matplotlib takes a second to load
        run_report,
    )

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
