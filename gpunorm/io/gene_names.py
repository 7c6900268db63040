"""Matches the samples' genes: by id, or else by name, and never by position."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp
from numba.cpython.unsafe.numbers import trailing_zeros

from gpunorm.base.errors import InputError, listed
from gpunorm.device import Array
from gpunorm.device.jit import kernel
from gpunorm.io.cellranger import GENE_EXPRESSION

ID_COLUMNS = r"gene[-_. ]?ids?|ensembl([-_. ]?gene)?([-_. ]?ids?)?|feature_id|accession"
SYMBOL_COLUMNS = r"feature_name|(gene[-_. ]?)?(symbol|name)s?"
#: The group tells the species. Cell Ranger can put a genome's name in front.
STABLE_ID = re.compile(r"(?:.*_)?(ENS[A-Z]*G|FBgn|WBGene|AT(?=\dG))\d")
VERSION = re.compile(r"(?<=G\d{11})\.\d+")
#: Samples that share less of the shorter list are of other species, or name their genes otherwise.
LEAST_SHARE = 0.2


@dataclass(frozen=True)
class GeneList:
    #: What the joined table calls each gene, and what other samples may call it.
    labels: list[str]
    names: list[str]
    ids: list[str] | None
    species: str | None


@dataclass(frozen=True)
class Matching:
    #: Of all genes, in the order of the names.
    names: list[str]
    ids: list[str | None]
    #: For each sample, the place of each of its genes among those.
    columns: list[np.ndarray]
    by_id: bool


def gene_list(var: pd.DataFrame) -> GeneList:
    labels = list(var.index)
    if "original_name" in var:  # the suffix of a repeated name tells only its position
        given = zip(labels, map(str, var["original_name"]), strict=True)
        labels = [name if label.startswith(f"{name}-") else label for label, name in given]
    names, ids = labels, _column(var, ID_COLUMNS)
    if _species(labels):
        names, ids = _column(var, SYMBOL_COLUMNS) or labels, labels
    elif ids is not None and (ids == labels or 2 * len(set(ids)) <= len(ids)):
        ids = None  # a copy of the names, or a placeholder
    if "feature_types" in var:  # an antibody may have its gene's name
        kinds = (kind if kind != GENE_EXPRESSION else None for kind in var["feature_types"])
        pairs = zip(names, kinds, strict=True)
        names = [f"{name}\t{kind}" if isinstance(kind, str) else name for name, kind in pairs]
    if ids is None:
        return GeneList(labels, names, None, None)
    return GeneList(labels, names, [VERSION.sub("", each) for each in ids], _species(ids))


def _column(var: pd.DataFrame, pattern: str) -> list[str] | None:
    for name, column in var.items():
        if re.fullmatch(pattern, str(name), re.IGNORECASE):
            return ["" if pd.isna(value) else str(value) for value in column.tolist()]
    return None


def _species(ids: list[str]) -> str | None:
    """The start that most ids have."""
    some = ids[:: len(ids) // 500 + 1]
    starts = Counter(found[1] for each in some if (found := STABLE_ID.match(each)))
    if 2 * starts.total() <= len(some):
        return None
    return " and ".join(sorted(start for start, n in starts.items() if 5 * n > starts.total()))


def match(lists: Sequence[GeneList], paths: Sequence[Path]) -> Matching:
    """Samples with equal lists may share one object, which is then looked at once."""
    _require_one_species(lists, paths)
    distinct = {id(genes): genes for genes in lists}
    with_ids = [genes for genes in distinct.values() if genes.ids is not None]
    # Ids from different databases match nothing.
    by_id = bool(with_ids) and all(_overlap(with_ids[0].ids, each.ids) for each in with_ids)
    known = _ids_by_name(with_ids if by_id else [])
    labels: dict[tuple[str, str], str] = {}
    keys = {}
    for number, genes in distinct.items():
        ids = genes.ids if by_id and genes.ids else [""] * len(genes.names)
        ids = [own or known.get(name, "") for own, name in zip(ids, genes.names, strict=True)]
        keys[number] = [(i, "" if i else name) for i, name in zip(ids, genes.names, strict=True)]
        for key, label in zip(keys[number], genes.labels, strict=True):
            labels.setdefault(key, label)
    # Where only some samples name their genes by id, the others' symbols are easier to read.
    if not all(_species(genes.labels) for genes in distinct.values()):
        for number, genes in reversed(distinct.items()):
            if not _species(genes.labels):
                labels.update(zip(keys[number], genes.labels, strict=True))
    order = sorted(labels, key=lambda key: (labels[key], key))
    places = {key: place for place, key in enumerate(order)}
    columns = {n: np.array([places[key] for key in own], np.int32) for n, own in keys.items()}
    names, each = [labels[key] for key in order], [columns[id(genes)] for genes in lists]
    _require_overlap(each, names, lists, paths)
    return Matching(names, [key[0] or None for key in order], each, by_id)


def places_among(var: pd.DataFrame, others: pd.DataFrame) -> np.ndarray:
    """For each gene of one table, its row in the other, or -1. By name, or else by id."""
    if var.index.equals(others.index):
        return np.arange(len(var))
    own, other = gene_list(var), gene_list(others)
    pairs = [(var.index, others.index), (own.ids, other.ids), (own.names, other.names)]
    found = [_places(*pair) for pair in pairs if all(each is not None for each in pair)]
    return max(found, key=lambda each: (each >= 0).sum())


def _places(names: Any, among: Any) -> np.ndarray:
    """A repeated name has no place."""
    names, places = pd.Index(names), pd.Series(np.arange(len(among)), among)
    found = places[~places.index.duplicated(keep=False)].reindex(names, fill_value=-1)
    return np.where(names.duplicated(keep=False), -1, found)


def _overlap(first: list[str] | None, second: list[str] | None) -> bool:
    """Whether a fair part of the shorter list is in the other."""
    one, other = set(first or ()), set(second or ())
    return len(one & other) >= LEAST_SHARE * min(len(one), len(other))


def _ids_by_name(lists: Sequence[GeneList]) -> dict[str, str]:
    """A name that several ids have leads to none."""
    ids: dict[str, str] = {}
    for genes in lists:
        for name, own in zip(genes.names, genes.ids or (), strict=True):
            if own and ids.setdefault(name, own) != own:
                ids[name] = ""
    return ids


def _require_one_species(lists: Sequence[GeneList], paths: Sequence[Path]) -> None:
    kinds = Counter(genes.species for genes in lists if genes.species)
    if len(kinds) > 1:
        (usual, _), *_, (odd, _) = kinds.most_common()
        species = [genes.species for genes in lists]
        raise InputError(
            f"{paths[species.index(odd)]} is of another species than {paths[species.index(usual)]}"
            f": its genes' ids start with {odd}, not {usual}. Give each species a run of its own."
        )


def _require_overlap(
    columns: list[np.ndarray], names: list[str], lists: Sequence[GeneList], paths: Sequence[Path]
) -> None:
    """With the sample whose genes are the most usual ones. Any species may have spike-ins."""
    is_gene = np.array([not name.startswith("ERCC-") for name in names])
    own = [np.unique(each[is_gene[each]]) for each in columns]
    n_samples = np.bincount(np.concatenate(own), minlength=len(names))
    usual = int(np.argmax([n_samples[each].sum() / max(len(each), 1) for each in own]))
    for number, each in enumerate(own):
        n_shared = np.isin(each, own[usual]).sum()
        if n_shared < LEAST_SHARE * min(len(each), len(own[usual])):
            first, second = (listed(lists[n].labels, 3) for n in (number, usual))
            raise InputError(
                f"{paths[number]} shares {n_shared:,} of its {len(each):,} genes with "
                f"{paths[usual]}, so it is of another species, or names its genes in another way: "
                f"{first} against {second}"
            )


# Moves the columns of a CSR matrix to the places that their genes have in another list.


def renumbered(matrix: sp.csr_matrix, places: np.ndarray, width: int) -> sp.csr_matrix:
    """Columns with the same place are added up, and those with -1 are left out."""
    values, genes = np.empty(matrix.nnz, matrix.dtype), np.empty(matrix.nnz, np.int32)
    offsets = np.zeros(matrix.shape[0] + 1, np.int64)
    given = matrix.data, matrix.indices, matrix.indptr
    _renumber(*given, places.astype(np.int32), width, values, genes, offsets)
    arrays = values[: offsets[-1]], genes[: offsets[-1]], offsets
    return sp.csr_matrix(arrays, (matrix.shape[0], width))


@kernel
def _renumber(
    values: Array,
    genes: Array,
    offsets: Array,
    places: Array,
    width: int,
    new_values: Array,
    new_genes: Array,
    new_offsets: Array,
) -> None:
    """A bit for each place puts a row in order, several times faster than sorting it."""
    sums, marks = np.zeros(width, values.dtype), np.zeros(width // 64 + 1, np.int64)
    filled = 0
    for row in range(len(offsets) - 1):
        for entry in range(offsets[row], offsets[row + 1]):
            place = places[genes[entry]]
            if place >= 0:
                sums[place] += values[entry]
                marks[place >> 6] |= 1 << (place & 63)
        for word in range(len(marks)):
            bits, marks[word] = marks[word], 0
            while bits:
                place = 64 * word + trailing_zeros(bits)
                new_values[filled], new_genes[filled] = sums[place], place
                sums[place], filled, bits = 0, filled + 1, bits & (bits - 1)
        new_offsets[row + 1] = filled
