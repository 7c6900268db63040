"""Finds the genes of the mitochondrial genome."""

import re
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from gpunorm.base.options import as_gene_mask
from gpunorm.pp.options import gene_option, loaded

#: Ensembl's numbers of the 13 proteins, 2 rRNAs and 22 tRNAs.
HUMAN_IDS = (
    "198(695|712|727|763|786|804|840|886|888|899|938)|209082|211459|212907|228253|210(049|077|082"
    "|100|107|112|117|127|135|140|144|151|154|156|164|174|176|184|191|194|195|196)"
)
MOUSE_IDS = r"643(3[6-9]|[45]\d|6[013-9]|7[0-2])|65947"
#: R turns the dash into a point, flies have a colon, and a genome's name may stand in front.
MITO_NAME = rf"(.*[-_.])?(mt[-_.:][a-z]\S*|(ENSG00000({HUMAN_IDS})|ENSMUSG000000({MOUSE_IDS}))\b.*)"
#: As in NCBI's annotations. Some are also aliases of other genes, so they count only as a set.
BARE_NAME, FEWEST_BARE = r"(.*_)?(mt)?(nd[1-6]|nd4l|cox?[1-3]|atp[68]|cyt?b)", 6
CHROMOSOME_COLUMNS, CHROMOSOME = r"chr(om(osome)?)?([-_. ]?name)?|seqnames?", r"(chr)?mt?"


def mitochondrial_genes(adata: AnnData, mito: Any = None) -> np.ndarray:
    """The mask of the genes that `mito` gives, or none for False. By default, those that
    `var["mt"]` marks, and those that the names or any column of `var` show to be so."""
    if mito is False:
        return np.zeros(adata.n_vars, bool)
    if mito is not None:
        return as_gene_mask(gene_option(adata, mito, "mito"), adata.n_vars, "mito")
    var, (found, bare) = loaded(adata.var), np.zeros((2, adata.n_vars), bool)
    for name, column in [("", var.index), *var.items()]:
        if name == "mt" and pd.api.types.is_bool_dtype(column):
            found |= column.to_numpy(bool, na_value=False)
        elif not pd.api.types.is_numeric_dtype(column):
            is_place = re.fullmatch(CHROMOSOME_COLUMNS, str(name), re.IGNORECASE)
            found |= _matches(column, CHROMOSOME if is_place else MITO_NAME)
            bare |= _matches(column, BARE_NAME)
    return found | bare if bare.sum() >= FEWEST_BARE else found


def _matches(column: Any, pattern: str) -> np.ndarray:
    return np.asarray(column.astype(str).str.fullmatch(pattern, case=False, na=False), bool)
