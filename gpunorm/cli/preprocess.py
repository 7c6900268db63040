"""`gpunorm preprocess`."""

import argparse
from typing import Any

import numpy as np
from anndata import AnnData
from anndata.io import read_elem

from gpunorm import pp
from gpunorm.base.errors import InputError
from gpunorm.cli import normalize
from gpunorm.cli.input import batch_column
from gpunorm.cli.output import rewriting
from gpunorm.cli.stages import stage
from gpunorm.device import resolve_device
from gpunorm.io.h5ad import Input
from gpunorm.methods.registry import EMBEDDINGS, method_named
from gpunorm.pp._embed import batch_columns
from gpunorm.pp.feature_types import type_to_embed
from gpunorm.pp.reading import OpenedLayer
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
    of_method = normalize.method_options(arguments, has_other_stages=True)
    with rewriting(arguments, device) as job:
        adata = job.adata
        layer = normalize.without_excluded_genes(adata, job.layer, arguments.exclude_genes)
        of_method = normalize.with_batch(of_method, arguments, adata)
        arguments.batch = batch_column(arguments, adata)
        batch_columns(adata, arguments.integrate or [], "--integrate")  # a mistake shows early
        kind = type_to_embed(adata, arguments.embed_type)
        if arguments.embedding != "default" and kind != type_to_embed(adata):
            raise InputError("--embed-type needs the default --embedding.")
        _load_other_types(job.source, kind, bool(arguments.integrate))
        normalize.add_normalized_layer(job, layer, arguments, of_method)
        job.write_ahead(arguments.key_added)

        shared: dict[str, Any] = {"n_comps": arguments.n_comps, "rng": arguments.seed or 0}
        shared |= {"layer": layer, "device": device}
        n_top_genes = arguments.n_top_genes or (N_TOP_GENES if kind == "genes" else None)
        of_default: dict[str, Any] = shared | {"n_top_genes": n_top_genes, "feature_types": kind}
        if arguments.embedding == "sctransform":
            _sctransform(adata, arguments, shared)
        elif arguments.embedding == "default":
            _embed(adata, layer, arguments, of_default | {"batch": arguments.batch or False})
        else:
            _rank_by_deviance(adata, layer, arguments)
            _embed_deviant_genes(adata, arguments, shared, of_method)
        if arguments.integrate:
            with stage(f"Integrated the batches of {', '.join(arguments.integrate)}"):
                pp.integrate(adata, arguments.integrate, **of_default)
            print(f'  varm["batch_factors"]: {adata.varm["batch_factors"].shape[1]:,} batches')
            _announce_components(adata, "X_integrated")
    return 0


def _load_other_types(source: Input, kind: str, integrates: bool) -> None:
    """Loads the input's embeddings of other features, so that they are set aside, not replaced."""
    stored = source.root.get("obsm", ()) if source.root is not None else ()
    for key in ["X_pca"] + ["X_integrated"] * integrates:
        is_unread = key in stored and key not in source.adata.obsm
        if is_unread and embedded_type(source.adata, key) != kind:
            source.adata.obsm[key] = read_elem(source.root["obsm"][key])


def _rank_by_deviance(adata: AnnData, layer: OpenedLayer, arguments: argparse.Namespace) -> None:
    given: dict[str, Any] = {"n_top_genes": arguments.n_top_genes or N_TOP_GENES, "layer": layer}
    given |= {"batch": arguments.batch or False, "device": layer.counts.device}
    with stage("Ranked the genes by deviance"):
        pp.highly_deviant_genes(adata, **given)


def _embed(adata: AnnData, layer: OpenedLayer, arguments: argparse.Namespace, given: dict) -> None:
    """Runs the default embedding, and marks the genes that it has chosen."""
    if (kind := given["feature_types"]) != "genes":
        with stage(f"Embedded the cells by depth-free PCA of the {kind}"):
            pp.embed(adata, **given)
    else:
        _rank_by_deviance(adata, layer, arguments)
        with stage("Chose the genes and embedded the cells by depth-free PCA"):
            pp.embed(adata, **given)
        fit = adata.uns["gpunorm"]["models"]["X_pca"]
        write_top_genes(adata, layer.counts, fit["genes"][np.argsort(fit["gene_ranks"])])
        adata.uns["pca"]["params"] |= {"use_highly_variable": True, "mask_var": "highly_variable"}
        _announce_genes(adata, adata.uns["gpunorm"]["embed"]["genes_from"])
    _announce_components(adata, "X_pca")


def _sctransform(adata: AnnData, arguments: argparse.Namespace, shared: dict[str, Any]) -> None:
    """Embeds the cells by sctransform, which chooses its own genes."""
    given = {"n_top_genes": arguments.n_top_genes} if arguments.n_top_genes else {}
    with stage("Chose the genes and embedded the cells by sctransform"):
        pp.sctransform(adata, batch=arguments.batch, **given, **shared)
    _announce_genes(adata, "of highest residual variance")
    _announce_components(adata, "X_pca")


def _embed_deviant_genes(
    adata: AnnData, arguments: argparse.Namespace, shared: dict[str, Any], of_method: dict[str, Any]
) -> None:
    _announce_genes(adata, "the most deviant")
    function, name = FUNCTIONS[arguments.embedding]
    if min(adata.n_obs, adata.var["highly_variable"].sum()) < 2:
        raise InputError(
            "An embedding needs at least two cells, and two marked genes that vary between them. "
            "`gpunorm normalize` has no such need."
        )
    made = adata.uns["gpunorm"]["normalize"]  # `log_pca` takes the log values of that method
    if function != "log_pca":
        given = {"batch": arguments.batch}
    elif "requested" in made or (method := method_named(made["params"]["method"])).divides:
        given = {"size_factors": made["factors"], "target_sum": arguments.target_sum}
    else:
        known = method.with_defaults({})
        given = {"method": method.name} | {n: v for n, v in of_method.items() if n in known}
    with stage(f"Embedded the cells by {name}"):
        getattr(pp, function)(adata, **shared | given)
    _announce_components(adata, EMBEDDINGS.get(function, "X_pca"))


def _announce_components(adata: AnnData, key: str) -> None:
    print(f'  obsm["{key}"]: {adata.obsm[key].shape[1]} components')


def _announce_genes(adata: AnnData, origin: str) -> None:
    print(f'  var["highly_variable"]: {adata.var["highly_variable"].sum():,} genes, {origin}')
