"""`gpunorm preprocess`."""

import argparse
from typing import Any

import numpy as np
from anndata import AnnData
from anndata.io import read_elem

from gpunorm import pp
from gpunorm.base.errors import InputError
from gpunorm.cli.input import batch_column
from gpunorm.cli.normalize import (
    add_normalized_layer,
    check_options,
    method_options,
    with_batch,
    without_excluded_genes,
    without_unused,
)
from gpunorm.cli.output import rewriting
from gpunorm.cli.stages import stage
from gpunorm.device import Device, resolve_device
from gpunorm.io.h5ad import Input
from gpunorm.methods.registry import EMBEDDINGS, method_named
from gpunorm.pp._integrate import batch_columns
from gpunorm.pp.feature_types import type_to_embed
from gpunorm.pp.reading import Layer, OpenedLayer
from gpunorm.pp.writing import embedded_type, write_top_genes
from gpunorm.stats.deviance import N_TOP_GENES

#: For each --embedding of the most deviant genes: the function of `pp`, and its name in a sentence.
FUNCTIONS = {
    "log-pca": ("log_pca", "PCA of the log values"),
    "residual-pca": ("residual_pca", "residual PCA"),
    "glm-pca": ("glm_pca", "GLM-PCA"),
}


def run(arguments: argparse.Namespace) -> int:
    device = resolve_device(arguments.device)
    check_options(for_factors := without_unused(arguments))
    with rewriting(arguments, device) as job:
        adata = job.adata
        layer = without_excluded_genes(adata, job.layer, arguments.exclude_genes)
        for_factors = with_batch(for_factors, adata)
        arguments.batch = batch_column(arguments, adata)
        batch_columns(adata, arguments.integrate or [], "--integrate")  # a mistake shows early
        arguments.embed_type = kind = type_to_embed(adata, arguments.embed_type)
        if arguments.embedding != "default" and kind != type_to_embed(adata):
            raise InputError("--embed-type needs the default --embedding.")
        _load_other_types(job.source, kind, bool(arguments.integrate))
        add_normalized_layer(adata, layer, device, for_factors)
        job.write_ahead(arguments.key_added)
        if arguments.embedding == "sctransform":
            _sctransform(adata, layer, device, arguments)
        elif arguments.embedding == "default" and kind != "genes":
            with stage(f"Embedded the cells by depth-free PCA of the {kind}"):
                pp.embed(adata, layer=layer, device=device, **_options_of_default(arguments))
            _announce_components(adata, "X_pca")
        elif arguments.embedding == "default":
            _rank_by_deviance(adata, layer, device, arguments)
            _embed(adata, layer, device, arguments)
        else:
            _rank_by_deviance(adata, layer, device, arguments)
            _announce_genes(adata, "the most deviant")
            _embed_deviant_genes(adata, layer, device, arguments, for_factors)
        if arguments.integrate:
            _integrate(adata, layer, device, arguments)
    return 0


def _load_other_types(source: Input, kind: str, integrates: bool) -> None:
    """Loads the input's embeddings of other features, so that they are set aside, not replaced."""
    stored = source.root.get("obsm", ()) if source.root is not None else ()
    for key in ["X_pca"] + ["X_integrated"] * integrates:
        is_unread = key in stored and key not in source.adata.obsm
        if is_unread and embedded_type(source.adata, key) != kind:
            source.adata.obsm[key] = read_elem(source.root["obsm"][key])


def _rank_by_deviance(
    adata: AnnData, layer: Layer, device: Device, arguments: argparse.Namespace
) -> None:
    with stage("Ranked the genes by deviance"):
        pp.highly_deviant_genes(
            adata,
            n_top_genes=arguments.n_top_genes or N_TOP_GENES,
            batch=arguments.batch or False,
            layer=layer,
            device=device,
        )


def _embed(
    adata: AnnData, layer: OpenedLayer, device: Device, arguments: argparse.Namespace
) -> None:
    """Runs the default embedding, and marks the genes that it has chosen."""
    with stage("Chose the genes and embedded the cells by depth-free PCA"):
        pp.embed(adata, layer=layer, device=device, **_options_of_default(arguments))
    fit = adata.uns["gpunorm"]["models"]["X_pca"]
    write_top_genes(adata, layer.counts, fit["genes"][np.argsort(fit["gene_ranks"])])
    adata.uns["pca"]["params"] |= {"use_highly_variable": True, "mask_var": "highly_variable"}
    _announce_genes(adata, adata.uns["gpunorm"]["embed"]["genes_from"])
    _announce_components(adata, "X_pca")


def _integrate(adata: AnnData, layer: Layer, device: Device, arguments: argparse.Namespace) -> None:
    options = _options_of_default(arguments) | {"batch": arguments.integrate}
    with stage(f"Integrated the batches of {', '.join(arguments.integrate)}"):
        pp.integrate(adata, layer=layer, device=device, **options)
    print(f'  varm["batch_factors"]: {adata.varm["batch_factors"].shape[1]:,} batches')
    _announce_components(adata, "X_integrated")


def _options_of_default(arguments: argparse.Namespace) -> dict[str, Any]:
    kind = arguments.embed_type
    n_top_genes = arguments.n_top_genes or (N_TOP_GENES if kind == "genes" else None)
    options = {"n_comps": arguments.n_comps, "n_top_genes": n_top_genes, "feature_types": kind}
    return options | {"batch": arguments.batch or False, "rng": arguments.seed or 0}


def _announce_components(adata: AnnData, key: str) -> None:
    print(f'  obsm["{key}"]: {adata.obsm[key].shape[1]} components')


def _announce_genes(adata: AnnData, origin: str) -> None:
    print(f'  var["highly_variable"]: {adata.var["highly_variable"].sum():,} genes, {origin}')


def _sctransform(
    adata: AnnData, layer: Layer, device: Device, arguments: argparse.Namespace
) -> None:
    """Embeds the cells by sctransform, which chooses its own genes."""
    options = {name: getattr(arguments, name) for name in ("n_top_genes", "n_comps", "batch")}
    given = {name: value for name, value in options.items() if value is not None}
    with stage("Chose the genes and embedded the cells by sctransform"):
        pp.sctransform(adata, rng=arguments.seed or 0, layer=layer, device=device, **given)
    _announce_genes(adata, "of highest residual variance")
    _announce_components(adata, "X_pca")


def _of_the_layer(adata: AnnData, arguments: argparse.Namespace) -> dict[str, Any]:
    """The options by which `log_pca` takes the log values of the method that ran."""
    made = adata.uns["gpunorm"]["normalize"]
    if "requested" in made or (method := method_named(made["params"]["method"])).divides:
        return {"size_factors": made["factors"], "target_sum": arguments.target_sum}
    known = method.with_defaults({})
    return {"method": method.name} | {
        n: v for n, v in method_options(arguments).items() if n in known
    }


def _embed_deviant_genes(
    adata: AnnData,
    layer: Layer,
    device: Device,
    arguments: argparse.Namespace,
    for_factors: argparse.Namespace,
) -> None:
    function, name = FUNCTIONS[arguments.embedding]
    if min(adata.n_obs, adata.var["highly_variable"].sum()) < 2:
        raise InputError(
            "An embedding needs at least two cells, and two marked genes that vary between them. "
            "`gpunorm normalize` has no such need."
        )
    options = (
        _of_the_layer(adata, for_factors) if function == "log_pca" else {"batch": arguments.batch}
    )
    options = {"rng": arguments.seed or 0} | options
    with stage(f"Embedded the cells by {name}"):
        getattr(pp, function)(adata, arguments.n_comps, layer=layer, device=device, **options)
    _announce_components(adata, EMBEDDINGS.get(function, "X_pca"))
