"""`gpunorm normalize`."""

import argparse
import pickle
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from gpunorm import pp
from gpunorm.base.errors import InputError, warn
from gpunorm.cli.input import batch_column
from gpunorm.cli.output import LOG_LAYER, Job, rewriting
from gpunorm.cli.stages import announce
from gpunorm.device import resolve_device
from gpunorm.io.spike_table import read_spike_table
from gpunorm.methods.registry import METHODS, method_named
from gpunorm.pp._normalize import check_target_sum
from gpunorm.pp.by_type import Choice
from gpunorm.pp.options import gene_option
from gpunorm.pp.reading import OpenedLayer
from gpunorm.pp.writing import record

#: What to cite for the method that `auto` chose.
SOURCES = {"pooled": " (Lun, Bach and Marioni 2016)", "refined": " (gpunorm's own method)"}
NO_METHOD = {"none": "not divided", "copied": "no counts, so copied as they are"}
MOST_NAMES_HELD = 2_000_000


def run(arguments: argparse.Namespace) -> int:
    device, options = resolve_device(arguments.device), method_options(arguments, arguments.qc)
    with rewriting(arguments, device) as job:
        layer = without_excluded_genes(job.adata, job.layer, arguments.exclude_genes)
        add_normalized_layer(job, layer, arguments, with_batch(options, arguments, job.adata))
    return 0


def method_options(arguments: argparse.Namespace, has_other_stages: bool) -> dict[str, Any]:
    """The method's options, which are checked before the input is read, as that can take minutes.

    Other stages have a use for batches and a seed even where the method has none.
    """
    takes = Choice.of(arguments.method, {}).takes
    is_batch_spare = has_other_stages or arguments.batch == "none"
    given = {
        "clusters": arguments.clusters,
        "batch": None if is_batch_spare and not takes("batch") else arguments.batch,
        "min_mean": arguments.min_mean,
        "standard_errors": arguments.standard_errors or None,
        "rng": None if has_other_stages and not takes("rng") else arguments.seed,
        "conditions": arguments.conditions,
        "spike_ins": arguments.spike_ins,
        "spike_concentration": concentrations(arguments),
    }
    options = {name: value for name, value in given.items() if value is not None}
    if arguments.clusters == "none":
        options["clusters"] = None
    for name, value in arguments.option:
        if name in options:
            raise InputError(f"The option `{name}` is given twice.")
        options[name] = value
    check_target_sum(arguments.target_sum, Choice.of(arguments.method, options).of_genes)
    others = {
        "--no-log": arguments.no_log,
        "--key-added": arguments.key_added != "normalized",
        "--results-only": arguments.results_only,
    }
    for flag in filter(others.get, others) if arguments.log_in_x else ():
        raise InputError(f"--log-in-x writes the log values to X, which {flag} rules out.")
    return options


def with_batch(options: dict[str, Any], arguments: argparse.Namespace, adata: AnnData) -> dict:
    """The options with the command's batches. False keeps a study's samples from standing in."""
    if "batch" in dict(arguments.option) or not Choice.of(arguments.method, {}).takes("batch"):
        return options
    column = batch_column(arguments, adata)
    return options | {"batch": False if column is None else column}


def without_excluded_genes(adata: AnnData, layer: OpenedLayer, given: list[str]) -> OpenedLayer:
    """The counts, in which the genes of these columns of `var` or patterns do not count."""
    if not given:
        return layer
    excluded = np.zeros(adata.n_vars, bool)
    for each in given:
        found = gene_option(adata, each) if each in adata.var else _named_like(adata, each)
        if not found.any():
            warn(f"--exclude-genes {each!r} matches no gene, as a column of var or a pattern.")
        excluded |= found
    if not (layer.counts.genes & ~excluded).any():
        raise InputError("--exclude-genes leaves no gene.")
    print(f"  {excluded.sum():,} genes are left out of all estimates by --exclude-genes")
    record(adata, "exclude_genes", {}, given=np.array(given, object))
    return replace(layer, counts=layer.counts.restricted_to(~excluded))


def _named_like(adata: AnnData, pattern: str) -> np.ndarray:
    """CELLxGENE's files have ids as names, and the symbols in a column."""
    try:
        matches = re.compile(pattern).match
    except re.error as error:
        raise InputError(
            f"--exclude-genes {pattern!r} is neither a column of var nor a regular expression: "
            f"{error}."
        ) from None
    names = zip(adata.var_names, adata.var.get("feature_name", adata.var_names), strict=True)
    return np.array([any(matches(str(name)) for name in both) for both in names])


def add_normalized_layer(
    job: Job, layer: OpenedLayer, arguments: argparse.Namespace, options: dict[str, Any]
) -> None:
    adata, started, device = job.adata, time.perf_counter(), layer.counts.device
    form = {"log": not arguments.no_log, "target_sum": arguments.target_sum}
    form["key_added"] = LOG_LAYER if arguments.log_in_x else arguments.key_added
    with nullcontext() if "background" in options else _names_put_away(job):  # dsb matches them
        pp.normalize(adata, method=arguments.method, layer=layer, device=device, **form, **options)
    notes = adata.uns["gpunorm"]
    method = (made := notes["normalize"])["params"]["method"]
    divides = method in METHODS and method_named(method).divides
    announce(f"Normalized by {method}{' size factors' * divides} on {device.describe()}", started)
    if "reason" in made:
        print(f"  auto chose {method}{SOURCES.get(method, '')}: {made['reason']}")
    if "factors" in made:
        _describe_factors(adata, made["factors"])
    types = made.get("types", {})
    for kind, each in types.items():
        how = NO_METHOD.get(each["method"], f"by {each['method']}")
        print(f"  {each['n_features']:,} {kind.replace('others', 'controls and others')}: {how}")
    for fit in (each["fit"] for each in (made, *types.values()) if "fit" in each):
        for path in notes["fits"][fit].get("keys", ()):
            print('  {}["{}"]'.format(*path.split("/")))
    values = "count / factor" if divides else "normalized value"
    values = values if arguments.no_log else f"log(1 + {values})"
    values = "Pearson residuals" if method == "sctransform" and not arguments.no_log else values
    values = "deviations above the empty droplets" if method == "dsb" else values
    target = f", for a mean total of {arguments.target_sum:g}" if arguments.target_sum else ""
    if not arguments.results_only:
        place = "X" if arguments.log_in_x else f'layers["{arguments.key_added}"]'
        print(f"  {place}: {values}{target}")


@contextmanager
def _names_put_away(job: Job) -> Iterator[None]:
    """Pooling needs the most memory of all stages, and as Python's strings, the cells' names take
    five times the room of their pickle. After filters or with --raw, other tables hold them too."""
    source, obs = job.source, job.adata.obs
    is_whole = job.adata is source.adata and source.barcodes is None and not source.filtered
    if len(obs) <= MOST_NAMES_HELD or not (is_whole and source.is_partial):
        yield
        return
    names, obs.index = pickle.dumps(obs.index), pd.RangeIndex(len(obs))
    yield
    job.adata.obs.index = pickle.loads(names)


def _describe_factors(adata: AnnData, column: str) -> None:
    factors, stem = adata.obs[column], column.removesuffix("s")
    print(f'  obs["{column}"]: {factors.min():.3g} to {factors.max():.3g}')
    if f"{stem}_status" in adata.obs:
        statuses = adata.obs[f"{stem}_status"].value_counts().items()
        print(f'  obs["{stem}_status"]: ' + ", ".join(f"{n:,} {name}" for name, n in statuses))
    if f"{stem}_se" in adata.obs:
        print(f'  obs["{stem}_se"]: median {adata.obs[f"{stem}_se"].median():.3g}')


def concentrations(arguments: argparse.Namespace) -> dict[str, float] | None:
    if arguments.spike_table is not None:
        return read_spike_table(arguments.spike_table, mix=arguments.spike_mix or 1)
    if arguments.spike_mix is not None:
        raise InputError("--spike-mix chooses a column of --spike-table, which was not given.")
    return None
