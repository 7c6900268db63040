"""Tells genes from the other features of a matrix: spike-ins, antibodies, peaks and controls."""

import re

import numpy as np
import pandas as pd
from anndata import AnnData

from gpunorm.io.study.tables import MEASURED
from gpunorm.pp.columns import gene_column, gene_option, known_spike_ins, named_like

#: CELLxGENE keeps biotypes, such as "lncRNA" and "spike-in", under the last two names. Joining
#: samples puts each one's key after the name.
TYPE_COLUMNS = r"(feature_types|feature_type|feature_biotype)(-.+)?"
GENE_TYPES = r"gene[ _]expression|gex"
#: These also occur among biotypes, beside other kinds of genes.
RNA_TYPES = r"m?rna"
MISSING_TYPES = ("", "nan", "na", "<na>", "none")
OTHER_TYPES = (
    r".*(antibod|antigen|capture|codeword|control|crispr|guide|hashtag|multiplex|peak|spike).*"
    r"|ab|abseq|adt|atac|blank|cmo|hto|s?grna|prot|protein([ _]expression)?"
)
#: As Xenium, MERSCOPE, CosMx, Cell Ranger ARC, BioLegend and BD name them.
OTHER_NAMES = (
    r"(NegControlProbe|NegControlCodeword|UnassignedCodeword|DeprecatedCodeword)[-_]"
    r"|(BLANK|Blank)[-_]\d+$|(NegPrb|Negative|SystemControl|FalseCode)\d+$"
    r"|chr\w+[:_-]\d+[_-]\d+$|.+[-_]TotalSeq[ABC]$|.+\|pAbO$"
)


def own_genes(adata: AnnData) -> np.ndarray:
    """The mask of the features that count as the cells' own genes."""
    return ~(known_spike_ins(adata) | other_features(adata) | unshared_genes(adata))


def unshared_genes(adata: AnnData) -> np.ndarray:
    """Those that some of the joined samples did not measure, so that their zeros are no counts."""
    if MEASURED not in adata.var:
        return np.zeros(adata.n_vars, bool)
    return ~gene_option(adata, MEASURED)


def other_features(adata: AnnData) -> np.ndarray:
    """Those that `var` marks as not genes or, where it gives them no type, that are named so.

    A matrix without any gene, such as one of antibodies alone, is taken as it is.
    """
    typed, others = np.zeros((2, adata.n_vars), bool)
    for name in adata.var.columns:
        if re.fullmatch(TYPE_COLUMNS, str(name)):
            has_type, is_other = _types(gene_column(adata, name, name))
            typed |= has_type
            others |= is_other
    if not typed.all():
        others |= ~typed & named_like(adata, OTHER_NAMES)
    return others & ~others.all()


def _types(column: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """Which features have a type, and which have one that is not a gene's."""
    codes, kinds = pd.factorize(column)
    kinds = pd.Index(kinds).astype(str).str.strip().str.lower()
    given = ~kinds.isin(MISSING_TYPES)
    # Where genes are marked as such, every other type is something else.
    if kinds.str.fullmatch(GENE_TYPES).any():
        is_other = ~kinds.str.fullmatch(f"{GENE_TYPES}|{RNA_TYPES}")
    else:
        is_other = kinds.str.fullmatch(OTHER_TYPES)
    # A missing type has the code -1.
    return np.append(given, False)[codes], np.append(given & is_other, False)[codes]
