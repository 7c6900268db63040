"""`gpunorm project`."""

import argparse
from typing import Any

from anndata import AnnData

from gpunorm import pp
from gpunorm.base.errors import InputError
from gpunorm.base.options import as_number
from gpunorm.cli.input import batch_column
from gpunorm.cli.output import rewriting
from gpunorm.cli.stages import stage
from gpunorm.device import resolve_device
from gpunorm.embeddings.store import load_fit
from gpunorm.io.h5ad import read_embeddings
from gpunorm.io.read import format_of
from gpunorm.pp._project import check_reference

UNSURE = 0.5


def run(arguments: argparse.Namespace) -> int:
    device = resolve_device(arguments.device)
    as_number(arguments.max_novelty, "--max-novelty")
    reference = _read_reference(arguments)
    names = "key", "labels", "n_neighbors", "max_novelty", "batch", "key_added"
    options = {name: getattr(arguments, name) for name in names}
    with rewriting(arguments, device) as job:
        if arguments.batch is not None and batch_column(arguments, job.adata) is None:
            options["batch"] = False
        with stage(f"Placed the cells in {arguments.reference}"):
            pp.project(job.adata, reference, layer=job.layer, device=device, **options)
        _describe(job.adata, arguments.labels)
    return 0


def _read_reference(arguments: argparse.Namespace) -> Any:
    """Reads the reference before the query, which can take minutes."""
    path, output = arguments.reference, arguments.output.resolve()
    if output in (path.resolve(), *path.resolve().parents) or path.resolve() in output.parents:
        raise InputError(f"{arguments.output} would change the reference. Choose another name.")
    if path.suffix.lower() in (".h5ad", ".h5mu", ".zarr") or path.is_dir():
        if format_of(path) not in ("h5ad", "zarr"):
            raise InputError(f"The reference, {path}, is neither an h5ad file nor a zarr store.")
        reference = read_embeddings(path)
    else:
        reference = load_fit(path)
    check_reference(reference, arguments.key, arguments.labels)
    return reference


def _describe(adata: AnnData, labels: str | None) -> None:
    used = adata.uns["gpunorm"]["project"]["params"]
    print(f"  by {used['n_shared']:,} of the {used['n_genes']:,} genes of its embedding")
    novelty = adata.obs["novelty"]
    is_novel = novelty > used["max_novelty"]
    if novelty.isna().all():
        print('  obs["novelty"]: missing, as the cells are empty or the fit is of version 0.3.0')
    else:
        print(f'  obs["novelty"]: above {used["max_novelty"]:g} in {is_novel.sum():,} cells')
    if labels is not None:
        found = adata.obs[column := f"predicted_{labels}"].value_counts().loc[lambda n: n > 0]
        commonest = ", ".join(f"{name} ({n:,} cells)" for name, n in found.head(5).items())
        print(f'  obs["{column}"]: {commonest}{", ..." * (len(found) > 5)}')
        n_unsure = (adata.obs[f"{column}_confidence"][~is_novel] <= UNSURE).sum()
        print(f'  obs["{column}_confidence"]: {UNSURE} or less in {n_unsure:,} of the others')
