"""Tells genes from the other features of a matrix: spike-ins, antibodies, peaks and controls."""

import numpy as np
import pandas as pd
from anndata import AnnData

from gpunorm.pp.columns import gene_column, known_spike_ins, named_like

#: CELLxGENE keeps biotypes, such as "lncRNA" and "spike-in", under the last two names.
TYPE_COLUMNS = ("feature_types", "feature_type", "feature_biotype")
GENE_TYPES = r"gene[ _]expression|gex"
OTHER_TYPES = (
    r".*(antibod|antigen|capture|codeword|control|crispr|guide|hashtag|multiplex|peak|spike).*"
    r"|adt|atac|blank|cmo|hto|s?grna|protein([ _]expression)?"
)
#: As Xenium, MERSCOPE, CosMx, Cell Ranger ARC, BioLegend and BD name them.
OTHER_NAMES = (
    r"(NegControlProbe|NegControlCodeword|UnassignedCodeword|DeprecatedCodeword)[-_]"
    r"|(BLANK|Blank)[-_]\d+$|(NegPrb|Negative|SystemControl|FalseCode)\d+$"
    r"|chr\w+[:_-]\d+[_-]\d+$|.+[-_]TotalSeq[ABC]$|.+\|pAbO$"
)


def own_genes(adata: AnnData) -> np.ndarray:
    """The mask of the features that count as the cells' own genes."""
    return ~(known_spike_ins(adata) | other_features(adata))


def other_features(adata: AnnData) -> np.ndarray:
    """Those that `var` marks as not genes or, without such a column, that are named so.

    A matrix without any gene, such as one of antibodies alone, is taken as it is.
    """
    present = [name for name in TYPE_COLUMNS if name in adata.var]
    marks = [_not_genes(gene_column(adata, name, name)) for name in present]
    others = np.any(marks, axis=0) if marks else named_like(adata, OTHER_NAMES)
    return others & ~others.all()


def _not_genes(column: pd.Series) -> np.ndarray:
    codes, kinds = pd.factorize(column)
    kinds = pd.Index(kinds).astype(str).str.strip().str.lower()
    is_gene = kinds.str.fullmatch(GENE_TYPES)
    # Where genes are marked as such, every other type is something else.
    is_other = ~is_gene if is_gene.any() else kinds.str.fullmatch(OTHER_TYPES)
    # A missing type has the code -1.
    return np.append(is_other & ~kinds.isin(["", "nan"]), False)[codes]
