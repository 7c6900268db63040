"""`gpunorm normalize`."""

import argparse
import re
import time
from dataclasses import replace
from typing import Any

import numpy as np
from anndata import AnnData

from gpunorm import pp
from gpunorm.base.errors import InputError, warn
from gpunorm.cli.input import batch_column
from gpunorm.cli.output import LOG_LAYER, rewriting
from gpunorm.cli.stages import announce
from gpunorm.device import Device, resolve_device
from gpunorm.io.spike_table import read_spike_table
from gpunorm.methods.registry import METHODS, method_named
from gpunorm.pp._normalize import check_target_sum
from gpunorm.pp.by_type import Choice
from gpunorm.pp.options import gene_option
from gpunorm.pp.reading import Layer, OpenedLayer
from gpunorm.pp.writing import record

#: What to cite for the method that `auto` chose.
SOURCES = {"pooled": " (Lun, Bach and Marioni 2016)", "refined": " (gpunorm's own method)"}
NO_METHOD = {"none": "not divided", "copied": "no counts, so copied as they are"}


def run(arguments: argparse.Namespace) -> int:
    device = resolve_device(arguments.device)
    check_options(for_factors := without_unused(arguments) if arguments.qc else arguments)
    with rewriting(arguments, device) as job:
        layer = without_excluded_genes(job.adata, job.layer, arguments.exclude_genes)
        add_normalized_layer(job.adata, layer, device, with_batch(for_factors, job.adata))
    return 0


def check_options(arguments: argparse.Namespace) -> None:
    """Checks the options before the input is read, which can take minutes."""
    choice = Choice.of(arguments.method, method_options(arguments))
    check_target_sum(arguments.target_sum, choice.of_genes)
    others = {
        "--no-log": arguments.no_log,
        "--key-added": arguments.key_added != "normalized",
        "--results-only": arguments.results_only,
    }
    for flag in filter(others.get, others) if arguments.log_in_x else ():
        raise InputError(f"--log-in-x writes the log values to X, which {flag} rules out.")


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


def takes(arguments: argparse.Namespace, option: str) -> bool:
    return Choice.of(arguments.method, {}).takes(option)


def without_unused(arguments: argparse.Namespace) -> argparse.Namespace:
    """Other stages have a use for batches and a seed even where the size factors have none."""
    shared = {"batch": "batch", "seed": "rng"}
    unused = {flag: None for flag, name in shared.items() if not takes(arguments, name)}
    return argparse.Namespace(**vars(arguments) | unused)


def with_batch(arguments: argparse.Namespace, adata: AnnData) -> argparse.Namespace:
    """The arguments for the size factors, whose method may have no use for the default batch."""
    is_wanted = takes(arguments, "batch") and "batch" not in dict(arguments.option)
    batch = batch_column(arguments, adata) if is_wanted else None
    return argparse.Namespace(**vars(arguments) | {"batch": batch})


def add_normalized_layer(
    adata: AnnData, layer: Layer, device: Device, arguments: argparse.Namespace
) -> None:
    started = time.perf_counter()
    pp.normalize(
        adata,
        method=arguments.method,
        log=not arguments.no_log,
        target_sum=arguments.target_sum,
        layer=layer,
        key_added=LOG_LAYER if arguments.log_in_x else arguments.key_added,
        device=device,
        **method_options(arguments),
    )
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


def _describe_factors(adata: AnnData, column: str) -> None:
    factors, stem = adata.obs[column], column.removesuffix("s")
    print(f'  obs["{column}"]: {factors.min():.3g} to {factors.max():.3g}')
    if f"{stem}_status" in adata.obs:
        statuses = adata.obs[f"{stem}_status"].value_counts().items()
        print(f'  obs["{stem}_status"]: ' + ", ".join(f"{n:,} {name}" for name, n in statuses))
    if f"{stem}_se" in adata.obs:
        print(f'  obs["{stem}_se"]: median {adata.obs[f"{stem}_se"].median():.3g}')


def method_options(arguments: argparse.Namespace) -> dict[str, Any]:
    given = {
        "clusters": arguments.clusters,
        "batch": arguments.batch
        if takes(arguments, "batch") or arguments.batch != "none"
        else None,
        "min_mean": arguments.min_mean,
        "standard_errors": arguments.standard_errors or None,
        "rng": arguments.seed,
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
    # The command has settled on its batches, so a study's samples are not taken in their place.
    return {"batch": False} | options if takes(arguments, "batch") else options


def concentrations(arguments: argparse.Namespace) -> dict[str, float] | None:
    if arguments.spike_table is not None:
        return read_spike_table(arguments.spike_table, mix=arguments.spike_mix or 1)
    if arguments.spike_mix is not None:
        raise InputError("--spike-mix chooses a column of --spike-table, which was not given.")
    return None
