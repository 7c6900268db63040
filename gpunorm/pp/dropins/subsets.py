"""Drops cells or genes from an AnnData, in place."""

import numpy as np
from anndata import AnnData

from gpunorm.base.errors import InputError
from gpunorm.device import DeviceLike


def keep_genes(adata: AnnData, genes: np.ndarray, device: DeviceLike) -> None:
    if adata.isbacked:
        raise InputError("`subset` would change a backed file. Leave it out, and subset a copy.")
    adata._inplace_subset_var(genes)  # anndata has no public way
