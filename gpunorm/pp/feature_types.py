"""Tells genes from antibodies, peaks and other features, by a column of `var` or by their names."""

import re
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from gpunorm.base.errors import InputError, listed
from gpunorm.io.gene_names import PEAK_NAME
from gpunorm.pp.options import gene_column, gene_names

#: CELLxGENE keeps biotypes, such as "lncRNA" and "spike-in", under the last two names. Joining
#: samples puts each one's key after the name.
TYPE_COLUMNS = r"(feature_types|feature_type|feature_biotype)(-.+)?"
MARKED_AS_GENES = r"gene[ _]expression|gex"
MISSING = ("", "nan", "na", "<na>", "none")
#: How such a column spells each type, in lower case. The first that fits counts.
SPELLINGS = {
    "genes": rf"genes|{MARKED_AS_GENES}|m?rna",
    "peaks": r".*peak.*|atac",
    "hashtags": r".*(hashtag|multiplex).*|cmo|hto",
    "antibodies": r".*antibod.*|ab|abseq|adt|prot|protein([ _]expression)?",
    "guides": r".*(crispr|guide).*|s?grna",
    "spike-ins": r".*spike.*",
    "others": r"others|.*(antigen|capture|codeword|control).*|blank",
}
#: How Cell Ranger ARC, BioLegend, BD, Xenium, MERSCOPE and CosMx name features that are no genes.
NAMES = {
    "peaks": PEAK_NAME.pattern,
    "antibodies": r".+[-_]TotalSeq[ABC]$|.+\|pAbO$",
    "others": r"(NegControlProbe|NegControlCodeword|UnassignedCodeword|DeprecatedCodeword)[-_]"
    r"|(BLANK|Blank)[-_]\d+$|(NegPrb|Negative|SystemControl|FalseCode)\d+$",
}
#: A gene may be named like this too, so most features must be.
ANY_INTERVAL = r"[\w.]+[_-]\d+[_-]\d{3,}$"
#: Cell Ranger lists these among the antibodies.
HASHTAG_NAMES = r"(?i)(.*[^a-z])?(hashtag|hash|hto)([^a-z]|$)"
#: A matrix without genes is taken to be of the next of these that it has.
EMBEDDED = ("genes", "peaks", "antibodies")


def feature_types_of(adata: AnnData) -> np.ndarray:
    """Each feature's type, as a key of `SPELLINGS`. Without any sign of another, it is "genes"."""
    types = np.full(adata.n_vars, "", "U10")
    for name in adata.var.columns:
        if re.fullmatch(TYPE_COLUMNS, str(name)):
            marked = _marked(gene_column(adata, name, name))
            types = np.where(np.isin(types, ["", "genes"]) & (marked != ""), marked, types)
    names = gene_names(adata).astype(str)

    def named_like(pattern: str, places: np.ndarray) -> np.ndarray:
        return places[np.asarray(names[places].str.match(pattern, na=False), bool)]

    # Most names fit no pattern, and are read only once.
    odd = named_like("|".join([*NAMES.values(), ANY_INTERVAL]), np.flatnonzero(types == ""))
    for kind, pattern in NAMES.items():
        types[named_like(pattern, odd[types[odd] == ""])] = kind
    intervals = odd[types[odd] == ""]
    if len(intervals) + np.count_nonzero(types == "peaks") > len(types) / 2:
        types[intervals] = "peaks"
    types[named_like(HASHTAG_NAMES, np.flatnonzero(types == "antibodies"))] = "hashtags"
    return np.where(types == "", "genes", types)


def _marked(column: pd.Series) -> np.ndarray:
    """The types that a column gives, and "" where it gives none."""
    codes, labels = pd.factorize(column)
    labels = pd.Index(labels).astype(str).str.strip().str.lower()
    # Where genes are marked as such, an unknown type is something else. Otherwise it is a biotype.
    unknown = "others" if labels.str.fullmatch(MARKED_AS_GENES).any() else "genes"
    types = ["" if label in MISSING else type_spelt(label) or unknown for label in labels]
    return np.array([*types, ""])[codes]  # a missing type has the code -1


def type_spelt(label: str) -> str | None:
    label = label.strip().lower()
    return next((kind for kind, each in SPELLINGS.items() if re.fullmatch(each, label)), None)


def type_to_embed(adata: AnnData, given: Any = None, preferred: str | None = None) -> str:
    """The type that the option `feature_types` names, in any spelling; or else the matrix's own.

    That is the `preferred` one, if the matrix has it.
    """
    types = feature_types_of(adata)
    present = [kind for kind in EMBEDDED if kind in types] or ["genes"]
    if given is None:
        return preferred if preferred in present else present[0]
    given = given[0] if isinstance(given, list | tuple) and len(given) == 1 else given
    if (kind := isinstance(given, str) and type_spelt(given)) not in present:
        raise InputError(
            f"The features to embed, {given!r}, must be one type that the matrix has: "
            f'{listed(present)}. Types are known from var["feature_types"], and peaks also from '
            'names such as "chr1:100-600".'
        )
    return str(kind)
