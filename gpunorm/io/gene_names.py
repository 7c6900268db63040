"""Matches genes by id, or else by name: of a study's samples, a query and its reference, or raw."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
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
SYMBOL_COLUMNS = r"feature_name|(gene[-_. ]?)?symbols?"
#: These may hold symbols, or spell out what those stand for.
NAME_COLUMNS = r"(gene[-_. ]?)?names?"
#: The group tells the species. Cell Ranger can put a genome's name in front.
STABLE_ID = re.compile(r"(?:.*_)?(ENS[A-Z]*G|FBgn|WBGene|AT(?=\dG))\d")
VERSION = re.compile(r"(?<=G\d{11})\.\d+")
#: Samples that share less of the shorter list are of other species, or name their genes otherwise.
LEAST_SHARE = 0.2
MISSING = ("", "nan", "None", "<NA>", "NA")


@dataclass(frozen=True)
class GeneList:
    #: What the joined table calls each gene, and what other samples may call it.
    labels: list[str]
    names: list[str]
    ids: list[str] | None
    species: str | None


@dataclass(frozen=True)
class Matching:
    #: The names and ids of all the samples' genes, sorted by name.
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
    names, (ids, symbols) = labels, _ids_and_symbols(var)
    if _species(labels):
        names, ids = symbols or next(iter(_columns(var, NAME_COLUMNS)), labels), labels
    elif ids is not None and (ids == labels or 2 * len(set(ids)) <= len(ids)):
        ids = None  # a copy of the names, or a placeholder
    if symbols and names is labels and not _overlap(labels, symbols):
        names = symbols  # the labels are row numbers, or the ids of another database
    if "feature_types" in var:  # an antibody may have its gene's name
        kinds = (kind if kind != GENE_EXPRESSION else None for kind in var["feature_types"])
        pairs = zip(names, kinds, strict=True)
        names = [f"{name}\t{kind}" if isinstance(kind, str) else name for name, kind in pairs]
    if ids is None:
        return GeneList(labels, names, None, None)
    return GeneList(labels, names, [VERSION.sub("", each) for each in ids], _species(ids))


def other_names(var: pd.DataFrame) -> dict[str, np.ndarray]:
    """The table's columns of ids and of symbols, if it has them, under their usual names."""
    found = zip(("gene_ids", "gene_symbols"), _ids_and_symbols(var), strict=True)
    return {name: np.array(column, object) for name, column in found if column}


def _ids_and_symbols(var: pd.DataFrame) -> tuple[list[str] | None, list[str] | None]:
    """Stable ids are preferred to others, and the numbers of the rows are no ids."""
    row_numbers = [set(map(str, range(first, first + len(var)))) for first in (0, 1)]
    ids = [each for each in _columns(var, ID_COLUMNS) if set(each) not in row_numbers]
    ids.sort(key=lambda each: _species(each) is None)
    return next(iter(ids), None), next(iter(_columns(var, SYMBOL_COLUMNS)), None)


def _columns(var: pd.DataFrame, pattern: str) -> list[list[str]]:
    return [
        ["" if text in MISSING else text for text in map(str, column.tolist())]
        for name, column in var.items()
        if re.fullmatch(pattern, str(name), re.IGNORECASE)
    ]


def _species(ids: list[str]) -> str | None:
    """The prefix that most of the ids have, which tells the species; or None if they are names."""
    some = ids[:: len(ids) // 500 + 1]
    starts = Counter(found[1] for each in some if (found := STABLE_ID.match(each)))
    if 2 * starts.total() <= len(some):
        return None
    return " and ".join(sorted(start for start, n in starts.items() if 5 * n > starts.total()))


def match(lists: Sequence[GeneList], paths: Sequence[Path]) -> Matching:
    """Matches the samples' genes. Equal lists may be one object, which is then looked at once."""
    _require_one_species(lists, paths)
    distinct = {id(genes): genes for genes in lists}
    found, by_id = _keys(list(distinct.values()))
    keys = dict(zip(distinct, found, strict=True))
    labels: dict[tuple[str, str], str] = {}
    for number, genes in reversed(distinct.items()):  # so that the first sample's labels hold
        labels.update(reversed(list(zip(keys[number], genes.labels, strict=True))))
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
    """For each gene of one table, its row in the other, or -1.

    Genes are matched as a study's are, unless some list of names that each table has matches more
    of them. Plain numbers may be those of rows, so they serve only where nothing else does.
    """
    own, theirs = _spellings(var), _spellings(others)
    if own[0] == theirs[0] and not (own[1:] and theirs[1:] and _are_numbers(own[0])):
        return np.arange(len(var))
    lists = [gene_list(var), gene_list(others)]
    by_key = [[gene_id or name for gene_id, name in keys] for keys in _keys(lists)[0]]
    best, enough = np.full(len(var), -1), min(len(var), len(others))
    pairs = [by_key, *product(own, theirs)]
    for are_numbers in False, True:
        for pair in pairs:
            if (best >= 0).sum() < enough and any(map(_are_numbers, pair)) == are_numbers:
                best = max(best, _places(*pair), key=lambda places: (places >= 0).sum())
        if (best >= 0).sum() >= LEAST_SHARE * enough:
            break
    return best


def _spellings(var: pd.DataFrame) -> list[list[str]]:
    """The table's index, and then its columns of ids and symbols."""
    return [list(map(str, var.index)), *_columns(var, f"{ID_COLUMNS}|{SYMBOL_COLUMNS}")]


def _are_numbers(names: list[str]) -> bool:
    return 2 * sum(map(str.isdigit, names)) > len(names)


def _places(names: Any, among: Any) -> np.ndarray:
    own = _numbered(names)
    return np.where(own.get_level_values(0).isin(MISSING), -1, _numbered(among).get_indexer(own))


def _numbered(names: Any) -> pd.MultiIndex:
    """A repeated name is matched in order, and only to as many repeats: else any could be meant."""
    names = pd.Series(np.asarray(names, object).astype(str))
    alike = names.groupby(names)
    return pd.MultiIndex.from_arrays([names, alike.cumcount(), alike.transform("size")])


def _keys(lists: Sequence[GeneList]) -> tuple[list[list[tuple[str, str]]], bool]:
    """Each gene's id or, without one, its name, as a pair; and whether ids are used at all."""
    with_ids = [genes for genes in lists if genes.ids is not None]
    # Ids from different databases match nothing.
    by_id = bool(with_ids) and all(_overlap(with_ids[0].ids, each.ids) for each in with_ids)
    known, keys = _ids_by_name(with_ids if by_id else []), []
    for genes in lists:
        ids = genes.ids if by_id and genes.ids else [""] * len(genes.names)
        ids = [own or known.get(name, "") for own, name in zip(ids, genes.names, strict=True)]
        keys.append([(i, "" if i else name) for i, name in zip(ids, genes.names, strict=True)])
    return keys, by_id


def _overlap(first: list[str] | None, second: list[str] | None) -> bool:
    """Whether a fair part of the shorter list is in the other."""
    one, other = set(first or ()), set(second or ())
    return len(one & other) >= LEAST_SHARE * min(len(one), len(other))


def _ids_by_name(lists: Sequence[GeneList]) -> dict[str, str]:
    """The id of each name, and of each id. A name that several ids have leads to none."""
    ids: dict[str, str] = {}
    for genes in lists:
        for name, own in zip(genes.names, genes.ids or (), strict=True):
            if own and ids.setdefault(name, own) != own:
                ids[name] = ""
    return {own: own for genes in lists for own in genes.ids or ()} | ids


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
    """Each sample must share genes with the most usual one. Spike-ins do not count."""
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


def renumbered(matrix: sp.csr_matrix, places: np.ndarray, width: int) -> sp.csr_matrix:
    """Moves each column to its place, or drops it for -1. Those that meet are added up."""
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
