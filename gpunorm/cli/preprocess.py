"""`gpunorm preprocess`."""

import argparse
from inspect import signature

from anndata import AnnData

from gpunorm import pp
from gpunorm.cli.normalize import add_normalized_layer, check_options
from gpunorm.cli.rewriting import rewriting
from gpunorm.cli.timing import stage
from gpunorm.device import Device, resolve_device
from gpunorm.errors import InputError
from gpunorm.methods import EMBEDDINGS, with_defaults

NAMES = {"residual_pca": "residual PCA", "glm_pca": "GLM-PCA"}


def run(arguments: argparse.Namespace) -> int:
    device = resolve_device(arguments.device)
    # The later stages have a use for batches even where the size factors have none.
    for_factors = argparse.Namespace(**vars(arguments))
    if "batch" not in with_defaults(arguments.method, {}):
        for_factors.batch = None
    check_options(for_factors)
    with rewriting(arguments, device) as (adata, layer):
        add_normalized_layer(adata, layer, device, for_factors)
        _mark_genes(adata, layer, device, arguments)
        _embed(adata, layer, device, arguments)
    return 0


def _mark_genes(
    adata: AnnData, layer: str | None, device: Device, arguments: argparse.Namespace
) -> None:
    with stage("Ranked the genes by deviance"):
        pp.highly_deviant_genes(
            adata,
            n_top_genes=arguments.n_top_genes,
            batch=arguments.batch,
            layer=layer,
            device=device,
        )
    print(f'  var["highly_variable"]: {adata.var["highly_variable"].sum():,} genes')


def _embed(
    adata: AnnData, layer: str | None, device: Device, arguments: argparse.Namespace
) -> None:
    function = arguments.embedding.replace("-", "_")
    embed, key = getattr(pp, function), EMBEDDINGS[function]
    # The default gives way to a small gene panel, or to few cells.
    most = min(adata.n_obs, int(adata.var["highly_variable"].sum())) - 1
    if most < 1:
        raise InputError(
            "An embedding needs at least two cells, and two marked genes that vary between them. "
            "`gpunorm normalize` has no such need."
        )
    n_comps = arguments.n_comps or min(signature(embed).parameters["n_comps"].default, most)
    with stage(f"Embedded the cells by {NAMES[function]}"):
        embed(adata, n_comps, batch=arguments.batch, layer=layer, device=device)
    print(f'  obsm["{key}"]: {adata.obsm[key].shape[1]} components')
