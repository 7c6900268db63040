"""Matches genes by id, or else by name: of a study's samples, a query and its reference, or raw."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse as sp
from numba import uint64

from gpunorm.base.errors import InputError, listed
from gpunorm.device import Array, kernel
from gpunorm.device.simd import count_bits
from gpunorm.io import headings

ID_COLUMNS = re.compile(r"(?i)(gene|feature)[-_. ]?ids?|(ensembl|entrez).*|accession")
SYMBOL_COLUMNS = re.compile(r"(?i)feature_name|.*symbols?")
#: With those that `headings.names_genes` knows, these may hold names of any kind.
OTHER_COLUMNS = re.compile(r"(?i)accession|ensg|ids?|names?|_?index|gene_short_name")
#: The group tells the species. Cell Ranger can put a genome's name in front.
STABLE_ID = re.compile(r"(?:.*_)?(ENS[A-Z]*G|FBgn|WBGene|AT(?=\dG))\d")
VERSION = re.compile(r"(?:(?<=[GT]\d{11})|(?<=[NX][MR]_\d{6})|(?<=[NX][MR]_\d{9}))\.\d+")
#: Samples that share less of the shorter list are of other species, or name their genes otherwise.
LEAST_SHARE = 0.2
PEAK_NAME = re.compile(r"chr[\w.]+[:_-]\d+[_-]\d+$|[\w.]+:\d+-\d+$")
MISSING = {"", "nan", "None", "<NA>", "NA"}
PLACEHOLDER = re.compile(r"(nan|None|NA)[-_.]\d+")
#: No table of features is longer, whereas Entrez ids run to hundreds of millions.
MOST_ROWS = 10**6
DATE = re.compile(r"X?\d+[-./](Mar|Sep|\d+[-./]\d+.*)|(Mar|Sep)[-.]\d+")
#: What a spreadsheet takes for a day of a month. The first two of March may be MARC1 and MARC2.
MONTH_AND_DAY = re.compile(r"(?i)(sep(?:t|tin|\.)?|dec\.?|mar(?:\.|chf?(?![12]$)))0?(\d\d?)")


class Kind(IntEnum):
    """What a column of names holds, from the surest to match by to the least."""

    STABLE_IDS, IDS, NAMES, NUMBERED_NAMES, NUMBERS = range(5)


class Column(NamedTuple):
    kind: Kind
    names: list[str]


class GeneList(NamedTuple):
    #: What the joined table calls each gene, and all that other samples may call it, surest first.
    labels: list[str]
    columns: list[Column]
    #: Each feature's type, which is empty for a gene; if the table has types.
    types: list[str]
    species: str | None


class Matching(NamedTuple):
    #: The names and ids of all the samples' genes, sorted by name.
    names: list[str]
    ids: list[str | None]
    #: For each sample, the place of each of its genes among those.
    columns: list[np.ndarray]


def gene_list(var: pd.DataFrame) -> GeneList:
    labels = list(map(str, var.index))
    if "original_name" in var:  # the suffix of a repeated name tells only its position
        given = zip(labels, map(str, var["original_name"]), strict=True)
        labels = [name if label.startswith(f"{name}-") else label for label, name in given]
    index = Column(_kind_of(labels, ""), labels)
    others = [column for column in _columns(var) if column.names != labels]
    columns = sorted([index, *others], key=lambda column: column.kind)
    if index.kind == Kind.NUMBERS:
        best = next((each for each in columns if each.kind == Kind.NAMES), columns[0])
        labels = [name or label for name, label in zip(best.names, labels, strict=True)]
    given_types = map(str, var.get("feature_types", ()))
    types = ["" if headings.is_type_of_genes(each) else each for each in given_types]
    return GeneList(labels, columns, types, _species(columns[0].names))


def other_names(var: pd.DataFrame) -> dict[str, np.ndarray]:
    """The table's surest columns of ids and of symbols, if it has them, under their usual names."""
    usual, columns = {Kind.NAMES: "gene_symbols"}, _columns(var)[::-1]
    return {usual.get(kind, "gene_ids"): np.array(names, object) for kind, names in columns}


def _columns(var: pd.DataFrame) -> list[Column]:
    """The columns that name genes, surest first. Symbols precede names that may spell them out."""
    columns, given = [], var.rename(columns=str).items()
    for heading, values in sorted(given, key=lambda item: not SYMBOL_COLUMNS.fullmatch(item[0])):
        if headings.names_genes(heading) or OTHER_COLUMNS.fullmatch(heading):
            names = ["" if text in MISSING else text for text in map(str, values.tolist())]
            if values.dtype.kind == "f":  # as Entrez ids are, where some are missing
                names = [name.removesuffix(".0") for name in names]
            if 2 * len(set(names) - {""}) > len(names) - names.count(""):
                columns.append(Column(_kind_of(names, heading), names))
    return sorted(columns, key=lambda column: column.kind)


def _kind_of(names: list[str], heading: str) -> Kind:
    """Numbers may be those of rows, also after a filter, and after a word as in NA_0 or gene7."""
    if _species(names):
        return Kind.STABLE_IDS
    some = [name for name in names[:: len(names) // 500 + 1] if name]
    numbered = [found for name in some if (found := re.fullmatch(r"(\D*)(\d+)", name))]
    for word, n in Counter(found[1] for found in numbered).most_common(1):
        if n > 0.9 * len(some) and max(int(found[2]) for found in numbered) < MOST_ROWS:
            return Kind.NUMBERS if word.strip("X-_.") in MISSING else Kind.NUMBERED_NAMES
        if n > 0.9 * len(some):
            return Kind.IDS
    return Kind.IDS if ID_COLUMNS.fullmatch(heading) else Kind.NAMES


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
    sources = {id(genes): str(path) for genes, path in zip(lists, paths, strict=True)}
    found, ids = _keys(list(distinct.values()), list(sources.values()))
    keys = dict(zip(distinct, found, strict=True))
    labels: dict[str, str] = {}
    # The first sample's labels hold; but symbols before ids, since they are easier to read.
    for number in sorted(distinct, key=lambda n: bool(_species(distinct[n].labels)))[::-1]:
        labels.update(zip(keys[number][::-1], distinct[number].labels[::-1], strict=True))
    order = sorted(labels, key=lambda key: (labels[key], key))
    places = {key: place for place, key in enumerate(order)}
    columns = {n: np.array([places[key] for key in own], np.int32) for n, own in keys.items()}
    names, each = [labels[key] for key in order], [columns[id(genes)] for genes in lists]
    _require_common_peaks(each, names, paths)
    _require_overlap(each, names, lists, paths)
    return Matching(names, [key if key in ids else None for key in order], each)


def places_among(var: pd.DataFrame, others: pd.DataFrame) -> np.ndarray:
    """For each gene of one table, its row in the other, or -1. They are matched as a study's are.

    But repeats cannot be added up. They are matched in order, and only to as many repeats.
    """
    if var.index.equals(others.index) and _kind_of(list(map(str, var.index)), "") <= Kind.NAMES:
        return np.arange(len(var))
    keys = _keys([gene_list(var), gene_list(others)], ["One of the two tables of genes"] * 2)[0]
    own, theirs = (_told_apart(each, each) for each in keys)
    places = {key: place for place, key in enumerate(theirs) if key not in MISSING}
    return np.array([places.get(key, -1) for key in own], np.intp)


def _keys(lists: Sequence[GeneList], sources: Sequence[str]) -> tuple[list[list[str]], set[str]]:
    """For each list, keys that are equal for the same gene; and those keys that are ids.

    The surest column of any list gives the keys. Lists that lack such a column look them up by the
    other names that the genes have in the lists with it.
    """
    given = _usable_columns(lists, sources)
    spellings = _respellings([column.names for own in given for column in own])
    tables = [[[spellings[name] for name in names] for _, names in own] for own in given]
    surest = min(range(len(lists)), key=lambda number: given[number][0].kind)
    is_keyed = [_overlap(set(table[0]), set(tables[surest][0])) for table in tables]
    keyed = [number for number, has_keys in enumerate(is_keyed) if has_keys]
    first_names = {key for number in keyed for key in tables[number][0]} - {""}
    ids = first_names if given[surest][0].kind <= Kind.IDS else set()
    known: dict[str, str] = {}
    for number in keyed:
        for names, column in zip(tables[number][1:], given[number][1:], strict=True):
            for spelt in names, _told_apart(names, column.names):
                for name, key in zip(spelt, tables[number][0], strict=True):
                    if name and key and known.setdefault(name, key) != key:
                        known[name] = ""  # a name that several genes have leads to none
    in_use, keys = first_names | known.keys(), []
    for genes, own, table, has_keys in zip(lists, given, tables, is_keyed, strict=True):
        best = min(1, len(own) - 1) if has_keys else _most_shared(own, table, in_use)
        found = table[0] if has_keys else [""] * len(genes.labels)
        apart = _told_apart(table[best], own[best].names)
        found = [
            key or known.get(one) or known.get(name) or name
            for key, one, name in zip(found, apart, table[best], strict=True)
        ]
        keys.append(_completed(found, genes, own[0 if has_keys else best].names, ids))
    return keys, ids


def _usable_columns(lists: Sequence[GeneList], sources: Sequence[str]) -> list[list[Column]]:
    """Each list's columns. Numbers serve only where a list has nothing else, and may be right."""
    needs_numbers = any(genes.columns[0].kind == Kind.NUMBERS for genes in lists)
    columns = [column for genes in lists for column in genes.columns] if needs_numbers else []
    ends = {_last_row(column) for column in columns} - {None}
    all_typed, usable = all(genes.types for genes in lists), []
    for genes, source in zip(lists, sources, strict=True):
        own = [
            _with_types(column, genes.types, all_typed)
            for column in genes.columns
            if column.kind != Kind.NUMBERS
            or (needs_numbers and (len(ends) < 2 or _last_row(column) is None))
        ]
        if not own:
            raise InputError(
                f"{source} only numbers its genes ({listed(genes.labels, 3)}), and the lists "
                "differ, so a number does not tell the gene. Name the genes by id or by symbol."
            )
        usable.append(own)
    return usable


def _last_row(column: Column) -> int | None:
    """The last number, if the column counts its rows from 0 or 1 without a gap."""
    if column.kind != Kind.NUMBERS:
        return None
    numbers = {int(re.sub(r"\D", "", name) or 0) for name in column.names}
    return max(numbers) if max(numbers) <= len(numbers) else None


def _with_types(column: Column, types: list[str], always: bool) -> Column:
    """An antibody may have its gene's name. Beside a list without types, only then is it marked."""
    if not any(types) or column.kind <= Kind.IDS:
        return column
    pairs = list(zip(column.names, types, strict=True))
    genes = {name for name, kind in pairs if not kind}
    names = [f"{n}\t{kind}" if n and kind and (always or n in genes) else n for n, kind in pairs]
    return column._replace(names=names)


def _respellings(columns: list[list[str]]) -> dict[str, str]:
    """One spelling for each name. Those that a list has side by side are of different genes."""
    names = set().union(*columns)
    spelt = {name: "" if PLACEHOLDER.fullmatch(name) else VERSION.sub("", name) for name in names}
    alike = defaultdict(set)
    for name in set(spelt.values()):
        alike[_as_r_spells(name)].add(name)
    doubtful = {name: form for form, group in alike.items() if len(group) > 1 for name in group}
    distinct, suffixed = set(), dict[str, str]()
    for counts in map(Counter, columns):
        forms = Counter(doubtful[name] for name in counts.keys() & doubtful.keys())
        distinct |= {form for form, n in forms.items() if n > 1}
        for name, n in ((name, n) for name, n in counts.items() if n > 1 and name):
            # What R's make.unique and anndata make of the repeats.
            repeats = {f"{name}{mark}{number}" for mark in ".-_" for number in range(1, n)}
            suffixed |= dict.fromkeys(repeats - counts.keys(), name)
    chosen = {name: min(alike[form]) for name, form in doubtful.items() if form not in distinct}
    plain = {name: spelt[suffixed.get(name, name)] for name in names}
    return {name: chosen.get(each, each) for name, each in plain.items()}


def _as_r_spells(name: str) -> str:
    """A name with dots for all marks, without R's X before a digit, and as a date if it may be."""
    name = re.sub(r"^X(?=[\d.])|^X?0(?=\d\.[A-Z])", "", re.sub(r"[\W_]", ".", name))
    date = MONTH_AND_DAY.fullmatch(name)
    return f"{date[2]}.{date[1][:3].title()}" if date else name


def _most_shared(columns: list[Column], spelt: list[list[str]], others: set[str]) -> int:
    """The place of the column that finds the most genes. Numbered ones are the last resort."""
    pairs = zip((column.kind for column in columns), map(set, spelt), strict=True)
    ranks = [(k <= Kind.NAMES and _overlap(own, others), len(own & others)) for k, own in pairs]
    return ranks.index(max(ranks))


def _overlap(one: set[str], other: set[str]) -> bool:
    """Whether a fair part of the shorter list is in the other."""
    return len(one & other) >= LEAST_SHARE * min(len(one), len(other))


def _told_apart(names: list[str], given: list[str]) -> list[str]:
    """The names with their repeats numbered, in the order of the suffixes that were `given`."""
    counts, seen, result = Counter(names), Counter[str](), list(names)
    repeats = [place for place, name in enumerate(names) if counts[name] > 1 and name]
    for place in sorted(repeats, key=given.__getitem__):
        seen[name := names[place]] += 1
        result[place] = f"{name}\t{seen[name]} of {counts[name]}"
    return result


def _completed(keys: list[str], genes: GeneList, given: list[str], ids: set[str]) -> list[str]:
    """Keys that stay apart where another column or a date shows several genes, or none is named."""
    apart, has_others = _told_apart(keys, given), len(genes.columns) > 1
    return [
        (one if one != key and key not in ids and (has_others or DATE.fullmatch(key)) else key)
        or f"\t{label} of {len(keys)}"
        for key, one, label in zip(keys, apart, genes.labels, strict=True)
    ]


def _require_one_species(lists: Sequence[GeneList], paths: Sequence[Path]) -> None:
    kinds = Counter(genes.species for genes in lists if genes.species)
    if len(kinds) > 1:
        (usual, _), *_, (odd, _) = kinds.most_common()
        species = [genes.species for genes in lists]
        raise InputError(
            f"{paths[species.index(odd)]} is of another species than {paths[species.index(usual)]}"
            f": its genes' ids start with {odd}, not {usual}. Give each species a run of its own."
        )


def _require_common_peaks(
    columns: list[np.ndarray], names: list[str], paths: Sequence[Path]
) -> None:
    """Peaks that were called for each sample alone share their exact bounds only by chance."""
    is_peak = np.array([bool(PEAK_NAME.match(name)) for name in names], bool)
    first, *others = (each[is_peak[each]] for each in columns)
    for path, own in zip(paths[1:], others, strict=True):
        if (n_shared := np.isin(own, first).sum()) < LEAST_SHARE * min(len(own), len(first)):
            raise InputError(
                f"{path} shares {n_shared:,} of its {len(own):,} peaks with {paths[0]}. Count the "
                "fragments of all samples in one set of peaks, as Cell Ranger's aggr does."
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
    values, genes = np.zeros_like(matrix.data), np.empty(len(matrix.data), np.int32)
    offsets, marks = np.zeros(len(matrix.indptr), np.int64), np.zeros(width // 64 + 1, np.uint64)
    old, new = (matrix.data, matrix.indices, matrix.indptr), (values, genes, offsets)
    _renumber(old, places.astype(np.int32), marks, new)
    return sp.csr_matrix(new, (matrix.shape[0], width))


@kernel
def _renumber(old: tuple[Array, ...], places: Array, marks: Array, new: tuple[Array, ...]) -> None:
    """A row marks each place with a bit. Counting the bits before one is quicker than sorting."""
    (values, genes, offsets), (new_values, new_genes, new_offsets) = old, new
    one, firsts, filled = uint64(1), np.empty(len(marks), np.int64), 0
    for row in range(len(offsets) - 1):
        start, stop = uint64(offsets[row]), uint64(offsets[row + 1])  # unsigned indices are quicker
        marks[:] = 0
        for entry in range(start, stop):
            place = places[uint64(genes[entry])]
            if place >= 0:
                marks[uint64(place >> 6)] |= one << uint64(place & 63)
        for word in range(len(marks)):
            firsts[word] = filled
            filled += count_bits(marks[word])
        for entry in range(start, stop):
            place = places[uint64(genes[entry])]
            if place >= 0:
                before = marks[uint64(place >> 6)] & ((one << uint64(place & 63)) - one)
                at = uint64(firsts[uint64(place >> 6)] + count_bits(before))
                new_values[at] += values[entry]
                new_genes[at] = place
        new_offsets[row + 1] = filled
