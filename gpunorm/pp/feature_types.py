"""Tells genes from antibodies, peaks and other features, and finds the mitochondrial ones."""

import re
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from gpunorm.base.errors import InputError, listed
from gpunorm.base.options import as_gene_mask
from gpunorm.io.gene_names import PEAK_NAME
from gpunorm.pp.options import gene_column, gene_names, gene_option, loaded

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
