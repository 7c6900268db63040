"""The output of a command: the input with its results, a report, and the closing lines."""

import argparse
import ctypes
import platform
import shlex
import sys
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas as pd
from anndata import AnnData

from gpunorm.base.errors import InputError, listed
from gpunorm.cli.filters import filtered
from gpunorm.cli.input import (
    batch_column,
    counted,
    counts_path,
    inputs_in_words,
    on_cluster,
    opened,
    opened_counts,
    sample_column,
    with_settings,
)
from gpunorm.cli.stages import stage
from gpunorm.device import Device
from gpunorm.io.copying import Duplicate, duplicating
from gpunorm.io.h5ad import Input
from gpunorm.io.output import check_output, replacing
from gpunorm.io.slots import TABLES, Snapshot
from gpunorm.io.write import Arrangement, save, save_results
from gpunorm.pp.options import batch_or_samples, known_spike_ins, samples_of
from gpunorm.pp.raw import OF_DROPLETS, carry_back, in_genes_of_x, places_in_raw
from gpunorm.pp.reading import OpenedLayer, other_features
from gpunorm.pp.writing import record
from gpunorm.stats.neighbours import LOW_MIXING, mixing_by_batch

#: With --log-in-x, the layer in which the log values wait to be written.
LOG_LAYER = "X"
COUNTS = "layers/counts"
INTEGRATED = "X_integrated"
LIBRARIES = ("anndata", "h5py", "numba", "numpy", "pandas", "scipy", "zarr")


@contextmanager
def rewriting(arguments: argparse.Namespace, device: Device) -> Iterator["Job"]:
    """The frame of a command: opens the input, and after the block writes it with its results."""
    check_outputs(arguments)
    with with_settings(arguments), ExitStack() as stack:
        if arguments.scheduler is not None:
            stack.enter_context(on_cluster(arguments.scheduler, arguments.inputs))
        with stage("Checked the counts"):
            source = getattr(arguments, "modality", None)
            source = source or filtered(stack.enter_context(opened(arguments)), arguments, device)
            job = Job(arguments, source, device)
            _give_back_free_memory()
        if not (arguments.results_only or "modality" in arguments):
            copying = duplicating(job.source, arguments.output, arguments.compression)
            job.duplicate = stack.enter_context(copying)
        yield job
        job.finish()


def _give_back_free_memory() -> None:
    """glibc keeps what joining and filtering have freed, which can be hundreds of megabytes."""
    if sys.platform == "linux" and hasattr(library := ctypes.CDLL(None), "malloc_trim"):
        library.malloc_trim(0)


class Job:
    """A command's work on its input: `adata` gets the results of the counts in `layer`."""

    #: The copy of the input's files that is under way, if the output can start as one.
    duplicate: Duplicate | None = None

    def __init__(self, arguments: argparse.Namespace, source: Input, device: Device) -> None:
        self._arguments, self.source = arguments, source
        self._counts_path = counts_path(source, arguments)
        self.adata, layer = counted(source, arguments)
        if arguments.log_in_x and LOG_LAYER in source.adata.layers:
            raise InputError(
                f"--log-in-x needs the name {LOG_LAYER!r}, which a layer has. Rename it."
            )
        is_carried_back = self.adata is not source.adata and not arguments.results_only
        #: The places of the input's genes in raw, if results are to be carried back from there.
        self._places = places_in_raw(source.adata) if is_carried_back else None
        self._has_own_genes = self.adata.var_names.equals(source.adata.var_names)
        counts = opened_counts(source, self.adata, layer, arguments, device)
        self.layer = OpenedLayer(layer, counts, defers_results=counts.source.is_streamed)
        _announce_other_features(self.adata)
        self._before = Snapshot(self.adata)

    def write_ahead(self, layer: str) -> None:
        """Takes the name of a layer that is finished, and may begin to write it."""
        if self.duplicate is not None and self._has_own_genes and not self._arguments.log_in_x:
            self.duplicate.add(f"layers/{layer}", self.adata.layers[layer])

    def finish(self) -> None:
        """Writes the output and the report, and says where the results are."""
        arguments, adata = self._arguments, self.adata
        counts = self.layer.counts
        _record_command(adata, arguments.line, counts.device)
        results = self._before.changed(adata)
        mixing = list(_on_mixing(arguments, adata, results, counts.device))
        with _reporting(arguments, self.source, adata, counts.totals, results, mixing):
            if arguments.results_only:
                if arguments.qc:  # which ran before this job began
                    results |= {f"varm/{n}": adata.varm[n] for n in OF_DROPLETS if n in adata.varm}
                results = {n: each for n, each in results.items() if not n.startswith("layers/")}
                with self._writing(adata, results) as partial:
                    save_results(adata, results, partial, arguments.compression)
            else:
                self._write_all()
        written = adata if arguments.results_only else self.source.adata
        _say_what_is_next(arguments, written, results, self._counts_path, mixing)

    def _write_all(self) -> None:
        source, before, layout = self.source, self._before, Arrangement()
        if self._places is not None:
            before = Snapshot(source.adata)
            self._carry_back(self._places)
        if self._arguments.log_in_x:
            raw = None if self._places is None else in_genes_of_x(source.adata.raw.X, self._places)
            _put_logs_in_x(source.adata, self._counts_path, raw, layout)
        changed = before.changed(source.adata) | layout.added
        existing = () if source.n_samples else source.root or ()
        replaced = [path for path in changed if path in existing and path not in layout.moved]
        with self._writing(source.adata, changed) as partial:
            save(source, before, layout, partial, self._arguments.compression, self.duplicate)
        if replaced:
            print(f"  with new values for the input's {', '.join(replaced)}")
        for old, new in layout.moved.items():
            if old != self._counts_path:
                print(f"  with the input's {_in_python(old)} in {_in_python(new)}")

    def _carry_back(self, places: np.ndarray) -> None:
        adata, changed = self.source.adata, self._before.written(self.adata)
        carry_back(self.adata, self._before, adata, places, self.layer.counts.device)
        columns = {path[4:]: each for path, each in changed.items() if path.startswith("var/")}
        if columns and not self._has_own_genes:  # they hold the marked genes that X lacks
            table = pd.DataFrame(columns, self.adata.var_names.rename(None))
            adata.uns["gpunorm"] = {**adata.uns["gpunorm"], "raw_var": table}

    @contextmanager
    def _writing(self, adata: AnnData, changed: Collection[str]) -> Iterator[Path]:
        for table in TABLES:  # a file keeps a table's index among its columns
            if f"{table}/{(name := getattr(adata, table).index.name)}" in changed:
                raise InputError(
                    f"The index of {table} is called {name!r}, as a result is. Rename it."
                )
        if "modality" in self._arguments:  # whose file gets its name once all are in it
            yield self._arguments.destination
            return
        output = self._arguments.output
        with stage(f"Wrote {output}"), replacing(output, self._arguments.force) as partial:
            yield partial
            self.source.require_unchanged()


def _record_command(adata: AnnData, line: str, device: Device) -> None:
    versions = {"python": platform.python_version()} | {name: version(name) for name in LIBRARIES}
    if device.kind == "cuda":  # its packages have several names
        versions["cupy"] = getattr(device.xp, "__version__", "")
    line = line.encode(errors="backslashreplace").decode()  # a file's name may not be UTF-8
    record(adata, "command", {}, line=line, device=device.describe(), libraries=versions)


def _announce_other_features(adata: AnnData) -> None:
    spike_ins = known_spike_ins(adata)
    others = "other features, such as antibodies or controls,"
    for mask, kind in (spike_ins, "spike-ins"), (other_features(adata) & ~spike_ins, others):
        if mask.any():
            print(f"  {mask.sum():,} {kind} do not count as the cells' own genes")


def check_outputs(arguments: argparse.Namespace) -> None:
    output, suffix = arguments.output, arguments.output.suffix.lower()
    if suffix not in (formats := [".h5ad", ".zarr"] + [".h5mu"] * ("method" in arguments)):
        raise InputError(f"The output's name, {output}, must end in {' or '.join(formats)}.")
    if suffix == ".zarr" and arguments.compression:
        raise InputError("--compression is for h5ad output. A zarr store is always compressed.")
    target = output.resolve()
    for source in map(Path.resolve, arguments.inputs):
        if target in source.parents or (source.suffix == ".zarr" and source in target.parents):
            raise InputError("Neither the input nor the output may lie inside the other.")
        if target == source and arguments.results_only:
            raise InputError("With --results-only, replacing the input would lose its counts.")
    check_output(output, arguments.force)
    _check_report(arguments)


def _put_logs_in_x(adata: AnnData, counts: str, raw_counts: object, layout: Arrangement) -> None:
    """Lays the output out as scanpy expects. What is in the way gets another name."""
    taken = {f"layers/{name}" for name in adata.layers}

    def set_aside(path: str) -> None:
        new = f"layers/original_{path.removeprefix('layers/')}"
        while new in taken:
            new += "_"
        layout.moved[path] = new

    layout.added["X"] = adata.layers.pop(LOG_LAYER)
    adata.uns["log1p"] = {"base": None}
    if adata.uns["gpunorm"]["normalize"]["params"]["method"] in ("sctransform", "dsb"):
        del adata.uns["log1p"]  # scanpy would exponentiate the residuals
    if counts != COUNTS:
        if COUNTS in taken:
            set_aside(COUNTS)
        if raw_counts is None:
            layout.moved[counts] = COUNTS
        else:
            layout.added[COUNTS] = raw_counts
    if counts != "X" and adata.X is not None:
        set_aside("X")


def _in_python(path: str) -> str:
    place, _, name = path.partition("/")
    return "raw.X" if path == "raw/X" else f'{place}["{name}"]' if name else place


def _say_what_is_next(
    arguments: argparse.Namespace,
    adata: AnnData,
    written: Collection[str],
    counts: str,
    mixing: list[str],
) -> None:
    """Prints where the results are, and what to call next. `written` and `counts` are paths."""
    values = next((path for path in written if path.startswith("layers/") and path != COUNTS), None)
    embeddings = _embeddings(arguments, written)
    embedding = embeddings[-1] if embeddings else None
    made = adata.uns["gpunorm"].get("normalize", {}) if arguments.command != "project" else {}
    factors = made.get("factors", "size_factors" * ("size_factors" in adata.obs))
    places = {
        "the counts": None if arguments.results_only else COUNTS if arguments.log_in_x else counts,
        "the normalized values": "X" if arguments.log_in_x else values,
        "the size factors": factors and f"obs/{factors}",
        "the chosen genes": "var/highly_variable" * ("var/highly_variable" in written),
    }
    for what, key in zip(("the embedding", "the integrated one"), embeddings, strict=False):
        places[what] = f"obsm/{key}"
    part = f"[{arguments.destination.name!r}]" if "modality" in arguments else ""
    print(f"{arguments.output}{part} holds")
    for what, path in places.items():
        if path:
            print(f"  {what} in {_in_python(path)}")
    for sentence in mixing:
        print(sentence)
    if part and embedding is None:
        return
    print("Next, in Python:\n  import gpunorm as gn, scanpy as sc")
    print(f"  adata = gn.read({str(arguments.output)!r}){part}")
    if embedding is None and arguments.results_only:
        print("  # adata.obs and adata.var have the names of the cells and genes, for joining")
        return
    if embedding is None:
        path, embedding = places["the counts"] or "", "X_pca"
        layer = f", layer={path.removeprefix('layers/')!r}" * path.startswith("layers/")
        print(f"  gn.pp.embed(adata{', use_raw=True' if path == 'raw/X' else layer})")
    graph, logs = f'use="obsm.{embedding}"', "X" if arguments.log_in_x else str(values)
    markers = f'use="{logs.replace("/", ".")}"'
    # `use` is new in scanpy 1.13, and needs anndata's accessors.
    release = version("scanpy").split(".")[:2] if find_spec("scanpy") else (1, 13)
    if tuple(map(int, release)) < (1, 13) or not find_spec("anndata.acc"):
        layer = f', layer="{logs.removeprefix("layers/")}"' * (logs != "X")
        graph, markers = f'use_rep="{embedding}"', f"use_raw=False{layer}"
    print(f'  sc.pp.neighbors(adata, {graph})\n  sc.tl.leiden(adata, flavor="igraph")')
    if (values or arguments.log_in_x) and not getattr(arguments, "no_log", False):
        print(f'  sc.tl.rank_genes_groups(adata, "leiden", {markers})')


def _embeddings(arguments: argparse.Namespace, written: Collection[str]) -> list[str]:
    """The keys in obsm of the command's embedding, and then of any integrated one."""
    # A method's own results can be in obsm too, but `project` writes nothing else there.
    prefix = "obsm/" if arguments.command == "project" else "obsm/X_"
    keys = [path.removeprefix("obsm/") for path in written if path.startswith(prefix)]
    return [key for key in keys if key != INTEGRATED][:1] + [INTEGRATED] * (INTEGRATED in keys)


def _batch_columns(arguments: argparse.Namespace, adata: AnnData) -> list[str]:
    """The columns of obs whose batches should mix."""
    if integrated := getattr(arguments, "integrate", None):
        return list(dict.fromkeys(integrated))
    column = batch_column(arguments, adata) or batch_or_samples(adata, None)
    return [column] if column is not None and column in adata.obs else []


def _on_mixing(
    arguments: argparse.Namespace, adata: AnnData, written: Collection[str], device: Device
) -> Iterator[str]:
    """Sentences on how well the batches mix in the embeddings, and on what to do if they do not."""
    keys, apart = _embeddings(arguments, written), []
    if arguments.command != "preprocess" or not keys:
        return
    for column in _batch_columns(arguments, adata):
        codes, names = pd.factorize(adata.obs[column], sort=True)
        found = {key: mixing_by_batch(np.asarray(adata.obsm[key]), codes, device) for key in keys}
        overall, by_batch = found[keys[-1]]
        if np.isnan(overall):
            continue
        values = " and ".join(f"{mixing:.2f} in {key}" for key, (mixing, _) in found.items())
        yield f'Mixing of obs["{column}"], from 0 (apart) to 1 (alike): {values}.'
        if overall < LOW_MIXING:
            yield f"Its {len(names):,} batches lie apart, so clusters would follow them."
        elif (outlying := by_batch < LOW_MIXING / 2).any():
            yield f"Apart from the other batches: {listed(list(map(str, names[outlying])))}."
        else:
            continue
        apart.append(column)
    if apart and INTEGRATED in keys:
        yield "That is as it should be if they hold different kinds of cells."
    elif apart:
        flag = f"--integrate {shlex.quote(apart[0])}"
        yield f"If they hold the same kinds of cells, run again with {flag}."


def _check_report(arguments: argparse.Namespace) -> None:
    if (path := arguments.report) is None:
        return
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"The report's name, {path}, must end in .html.")
    if arguments.output.resolve() in path.resolve().parents:
        raise InputError("The report may not lie inside the output.")
    check_output(path, arguments.force)


@contextmanager
def _reporting(
    arguments: argparse.Namespace,
    source: Input,
    adata: AnnData,
    totals: np.ndarray,
    results: Collection[str],
    mixing: list[str],
) -> Iterator[None]:
    """Draws the page of `--report`, which is written only if the block succeeds."""
    if arguments.report is None:
        yield
        return
    from gpunorm.pl.pages import Run, run_report  # matplotlib takes a second to load

    samples = samples_of(adata.obs, sample_column(arguments, adata))
    cells = pd.DataFrame({"sample": samples, "total": totals})
    run = Run(adata, cells, source.barcodes, _embeddings(arguments, results), source.notes, mixing)
    with stage("Drew the report"):
        page = run_report(run, f"gpunorm {arguments.command} on {inputs_in_words(arguments)}")
    yield
    with replacing(arguments.report, arguments.force) as partial:
        partial.write_text(page, encoding="utf-8", errors="replace")
    print(f"Wrote {arguments.report}")
