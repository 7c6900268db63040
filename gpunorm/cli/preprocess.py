"""`gpunorm preprocess`."""

import argparse
from typing import Any

from anndata import AnnData

from gpunorm import pp
from gpunorm.base.errors import InputError
from gpunorm.cli.input import batch_column
from gpunorm.cli.normalize import (
    add_normalized_layer,
    check_options,
    method_options,
    takes,
    with_batch,
)
from gpunorm.cli.output import rewriting
from gpunorm.cli.stages import stage
from gpunorm.device import Device, resolve_device
from gpunorm.methods.registry import EMBEDDINGS, method_named
from gpunorm.pp.reading import Layer
from gpunorm.stats.deviance import N_TOP_GENES

#: By the value of --embedding: the function of `pp`, and its name in a sentence.
FUNCTIONS = {
    "default": ("embed", "depth-free PCA"),
    "log-pca": ("log_pca", "PCA of the log values"),
    "residual-pca": ("residual_pca", "residual PCA"),
    "glm-pca": ("glm_pca", "GLM-PCA"),
}
#: The flags that serve several stages, and the options that they set.
SHARED = {"batch": "batch", "seed": "rng"}


def run(arguments: argparse.Namespace) -> int:
    device = resolve_device(arguments.device)
    # The later stages have a use for batches and a seed even where the size factors have none.
    unused = {flag: None for flag, name in SHARED.items() if not takes(arguments, name)}
    for_factors = argparse.Namespace(**vars(arguments) | unused)
    check_options(for_factors)
    with rewriting(arguments, device) as job:
        adata, layer = job.adata, job.layer
        for_factors = with_batch(for_factors, adata)
        arguments.batch = batch_column(arguments, adata)
        add_normalized_layer(adata, layer, device, for_factors)
        job.write_ahead(arguments.key_added)
        if arguments.embedding == "sctransform":
            _sctransform(adata, layer, device, arguments)
        else:
            _mark_genes(adata, layer, device, arguments)
            _embed(adata, layer, device, arguments, for_factors)
    return 0


def _mark_genes(
    adata: AnnData, layer: Layer, device: Device, arguments: argparse.Namespace
) -> None:
    with stage("Ranked the genes by deviance"):
        pp.highly_deviant_genes(
            adata,
            n_top_genes=arguments.n_top_genes or N_TOP_GENES,
            batch=arguments.batch,
            layer=layer,
            device=device,
        )
    _announce_genes(adata)


def _announce_components(adata: AnnData, key: str) -> None:
    print(f'  obsm["{key}"]: {adata.obsm[key].shape[1]} components')


def _announce_genes(adata: AnnData) -> None:
    print(f'  var["highly_variable"]: {adata.var["highly_variable"].sum():,} genes')


def _sctransform(
    adata: AnnData, layer: Layer, device: Device, arguments: argparse.Namespace
) -> None:
    """Embeds the cells by sctransform, which chooses its own genes."""
    options = {name: getattr(arguments, name) for name in ("n_top_genes", "n_comps", "batch")}
    given = {name: value for name, value in options.items() if value is not None}
    with stage("Chose the genes and embedded the cells by sctransform"):
        pp.sctransform(adata, rng=arguments.seed or 0, layer=layer, device=device, **given)
    _announce_genes(adata)
    _announce_components(adata, "X_pca")


def _of_the_layer(arguments: argparse.Namespace) -> dict[str, Any]:
    """The options by which `log_pca` takes the log values of the method that ran."""
    if method_named(arguments.method).divides:
        return {"size_factors": "size_factors", "target_sum": arguments.target_sum}
    return {"method": arguments.method, **method_options(arguments)}


def _embed(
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
    # A model for each batch also removes real differences in the batches' mix of cell types.
    options = {} if function == "embed" else {"batch": arguments.batch}
    if function == "log_pca":
        options = _of_the_layer(for_factors)
    options = {"rng": arguments.seed or 0} | options
    with stage(f"Embedded the cells by {name}"):
        getattr(pp, function)(adata, arguments.n_comps, layer=layer, device=device, **options)
    _announce_components(adata, EMBEDDINGS.get(function, "X_pca"))
