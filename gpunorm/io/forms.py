"""Notices samples that hold the same cells: copies, subsets, corrected counts and other bin sizes.

Barcodes alone prove nothing, since plates, slides and whitelists repeat them, so each rule rests on
the counts. A sample is compared with a few others at most, so the time grows with their number.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np
import pandas as pd
import scipy.sparse as sp

from gpunorm.base.errors import InputError
from gpunorm.device import Array, kernel
from gpunorm.io.samples import Found

#: Cells with fewer genes can be equal by chance, and so can a smaller share of a sample's cells.
LEAST_GENES, LEAST_SHARE = 20, 0.02
#: So many of the deepest cells, by so many genes, are compared with so many neighbouring samples.
N_DEEPEST, N_COMPARED, N_NEIGHBOURS = 100, 200, 4
#: Of so many that two samples share, half must agree.
N_TRIED = 10
#: Separate libraries' totals of a gene differ by 0.67 standard deviations or more, in the median.
MOST_DEVIATION, LEAST_TOTALS, N_TOTALS = 0.15, 50, 2000
#: Cells are at least so many times deeper than empty droplets.
LEAST_GAP = 10
#: What the paths of a filtered and an unfiltered form may differ in.
MARKS = re.compile(r"filtered|raw|\.\w+(\.gz)?$|[\W_]")
Pairs: TypeAlias = Iterator[tuple[int, int]]


class Sketch(NamedTuple):
    """The little that is kept of a sample's counts, to compare them with the others'."""

    n_cells: int
    #: The median total of its barcodes.
    depth: float
    #: A hash of the counts of each cell that has enough genes, or else one of all its cells.
    hashes: np.ndarray
    #: How many of its own cells repeat another.
    n_repeats: int
    #: The first genes and counts of the deepest cells, by barcode.
    deepest: dict[str, tuple[np.ndarray, np.ndarray]]
    gene_totals: np.ndarray

    @classmethod
    def of(cls, X: sp.csr_matrix, cells: pd.Index) -> "Sketch":
        """`X` has the genes that all samples share, so a filter of genes makes no difference."""
        weights = np.random.default_rng(0).random(X.shape[1])
        hashes, totals, of_genes = np.zeros(len(cells)), np.zeros(len(cells)), np.zeros(X.shape[1])
        _add_up(X.data, X.indices, X.indptr, weights, hashes, totals, of_genes)
        is_telling = np.diff(X.indptr) >= LEAST_GENES
        told = hashes[is_telling]
        if not told.size and np.count_nonzero(hashes) > 1:
            told = np.sort(hashes).sum(keepdims=True)
        deepest = {}
        for row in np.argsort(-totals * is_telling)[: min(N_DEEPEST, is_telling.sum())]:
            first = slice(start := X.indptr[row], min(start + N_COMPARED, X.indptr[row + 1]))
            barcode = re.search(r"[ACGT]{12,}", cells[row])  # tools add prefixes and suffixes
            name = barcode[0] if barcode else cells[row]
            deepest[name] = X.indices[first].copy(), X.data[first].copy()
        gene_totals = of_genes[:: X.shape[1] // N_TOTALS + 1].astype(X.dtype)
        n_repeats = len(told) - len(hashes := np.unique(told))
        return cls(len(cells), float(np.median(totals)), hashes, n_repeats, deepest, gene_totals)


@kernel
def _add_up(values: Array, genes: Array, offsets: Array, weights: Array, *sums: Array) -> None:
    hashes, totals, of_genes = sums
    for row in range(len(totals)):
        weighted = total = 0.0
        for entry in range(np.uint64(offsets[row]), np.uint64(offsets[row + 1])):
            value, gene = values[entry], np.uint64(genes[entry])
            weighted, total = weighted + value * weights[gene], total + value
            of_genes[gene] += value
        hashes[row], totals[row] = weighted, total


def without_other_forms(found: Found, sketches: Sequence[Sketch]) -> Found:
    """Passes over a folder's unfiltered forms of its samples. Other shared cells are an error."""
    samples = found.samples
    by_cells = {*_with_equal_cells(sketches), *_with_corrected_cells(sketches)}
    pairs, raw = sorted({*by_cells, *_with_equal_molecules(sketches)}), set()
    for pair in by_cells:  # fine bins are shallow too, but are no empty droplets
        small, large = sorted(pair, key=lambda number: sketches[number].n_cells)
        both = samples[small].path, samples[large].path
        if samples[large].is_from_folder and _is_filtered(sketches[small], sketches[large], *both):
            raw.add(large)
    if doubtful := [pair for pair in pairs if raw.isdisjoint(pair)]:
        forms = sorted({each for pair in doubtful if {*pair} & {*doubtful[0]} for each in pair})
        files = [samples[number].path.absolute() for number in forms]
        *others, last = (os.path.relpath(file, os.path.commonpath(files)) for file in files)
        raise InputError(
            f"{', '.join(others)} and {last} hold the same counts, in whole or in part, so cells "
            "would count twice. Give each sample once, in one of its forms. If they are other "
            "cells after all, read each file alone, and join them with anndata.concat."
        )
    paths = [samples[number].path for number in sorted(raw)]
    return found.without(paths, "unfiltered forms of other samples")


def _is_filtered(small: Sketch, large: Sketch, path: Path, of_large: Path) -> bool:
    """Whether the barcodes that only the larger has are no loss, unlike a subset's other cells."""
    own, other = (str(each).lower().replace("unfiltered", "raw") for each in (path, of_large))
    is_namesake = MARKS.sub("", own) == MARKS.sub("", other)
    says_so = is_namesake and own.count("filtered") > other.count("filtered")
    return small.n_cells < large.n_cells and (says_so or LEAST_GAP * large.depth < small.depth)


def _with_equal_cells(sketches: Sequence[Sketch]) -> Pairs:
    """Copies, subsets and merged files, whatever their cells are called."""
    lengths = [len(sketch.hashes) for sketch in sketches]
    hashes = np.concatenate([sketch.hashes for sketch in sketches])
    order = np.argsort(hashes, kind="stable")
    owners = np.repeat(np.arange(len(sketches)), lengths)[order]
    at = np.flatnonzero(np.diff(hashes[order]) == 0)
    pairs, n_shared = np.unique(np.c_[owners[at], owners[at + 1]], axis=0, return_counts=True)
    for (one, other), n in zip(pairs.tolist(), n_shared, strict=True):
        # Cells that repeat within the samples, as at the seams of a slide's tiles, do so between.
        a, b = lengths[one], lengths[other]
        expected = (sketches[one].n_repeats + sketches[other].n_repeats) * 2 * a * b / (a**2 + b**2)
        if n >= min(LEAST_SHARE * min(a, b) + 3 * expected, min(a, b) / 2):
            yield one, other


def _with_corrected_cells(sketches: Sequence[Sketch]) -> Pairs:
    """The same barcodes, counted again: by another tool, with introns, or less the ambient RNA."""
    owners: dict[str, list[int]] = defaultdict(list)
    for number, sketch in enumerate(sketches):
        shared = defaultdict(list)
        for barcode, cell in sketch.deepest.items():
            for other in owners[barcode][-N_NEIGHBOURS:]:
                shared[other].append((cell, sketches[other].deepest[barcode]))
            owners[barcode].append(number)
        for other, pairs in shared.items():
            if 2 * sum(_agree(*pair) for pair in pairs[:N_TRIED]) >= N_TRIED:
                yield other, number


def _agree(*cells: tuple[np.ndarray, np.ndarray]) -> bool:
    """Whether over a third of the genes seen have equal counts. By chance, a fifth at most do."""
    last = min(genes[-1] for genes, _ in cells)
    one, other = (np.bincount(genes, counts)[: last + 1] for genes, counts in cells)
    # Corrections may leave fractions, but one form has whole counts, and not only ones.
    has_counts = any(each.max(initial=0) > 1 and not (each % 1).any() for each in (one, other))
    is_equal = (np.ceil(one) == np.ceil(other))[one + other > 0]
    return bool(has_counts and is_equal.sum() > max(len(is_equal) / 3, LEAST_GENES))


def _with_equal_molecules(sketches: Sequence[Sketch]) -> Pairs:
    """The same molecules in other bins, whose genes' totals agree far better than chance allows."""
    sums = [sketch.gene_totals.sum() for sketch in sketches]
    for order in list(range(len(sums))), np.argsort(sums).tolist():
        for place, one in enumerate(order):
            for other in order[max(place - N_NEIGHBOURS, 0) : place]:
                a, b = sketches[one].gene_totals, sketches[other].gene_totals
                # Only whole counts have a known noise.
                large = (np.minimum(a, b) >= 10) & (a == np.rint(a)) & (b == np.rint(b))
                if large.sum() >= LEAST_TOTALS and 0.8 < sums[one] / sums[other] < 1.25:
                    deviations = (a - b * (sums[one] / sums[other]))[large] / (a + b)[large] ** 0.5
                    if np.median(abs(deviations)) < MOST_DEVIATION:
                        yield min(one, other), max(one, other)
