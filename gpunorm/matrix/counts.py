"""Validated counts, samples of their cells, and their random halves."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import scipy.sparse

from gpunorm.base.errors import InputError
from gpunorm.base.options import Seed, as_generator
from gpunorm.device import Array
from gpunorm.matrix import _cpu, _cuda
from gpunorm.matrix.row_ops import empty_rows, gene_totals
from gpunorm.matrix.rows import N_TEMPORARIES, Rows, entries_of, tiles_of
from gpunorm.matrix.source import RowMatrix

CELLS_PER_READ, N_RUNS, RUN_LENGTH = 8, 4, 64
NO_GENE_LEFT = (
    "No gene is left: all of the chosen genes are spike-ins, or other features such as antibodies. "
    "To work on those, take them out as a matrix of their own."
)


@dataclass(frozen=True)
class Counts(RowMatrix):
    """A matrix that has passed the checks of counts, with the genes that count and the totals."""

    #: The genes that count. Methods leave the others out of everything that they estimate.
    genes: np.ndarray
    #: Each cell's total over those genes.
    totals: np.ndarray
    #: Whether other features than those genes have negative values, as scaled antibodies do.
    has_negatives: bool = False
    #: What the "genes" are, such as "peaks" or "antibodies"; and what each column is, if known.
    feature_type: str = "genes"
    column_types: Any = field(default=None, repr=False, compare=False)
    #: Each cell's sample, if the matrix is a study.
    samples: Any = field(default=None, repr=False, compare=False)
    #: What checks have found out about the cells, which also holds for a choice of the genes.
    verdicts: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)
    #: What has been found out about these counts, by name, so that several steps find it once.
    findings: dict[str, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    @property
    def gene_totals(self) -> np.ndarray:
        """Each column's total, whether it is among the `genes` or not."""
        if "gene totals" not in self.findings:
            self.note_gene_totals(self.device.to_host(self.sum(gene_totals)))
        return self.findings["gene totals"]

    def note_gene_totals(self, totals: np.ndarray) -> None:
        """Keeps the totals from a pass that has found them on its way."""
        self.findings.setdefault("gene totals", totals)

    def restricted_to(self, mask: np.ndarray) -> "Counts":
        """The same matrix, in which only the masked ones of the present `genes` count."""
        genes = self.genes & mask
        if (genes == self.genes).all():
            return self
        if not genes.any():
            raise InputError(NO_GENE_LEFT)
        return self.summed_over(genes)

    def summed_over(self, genes: np.ndarray) -> "Counts":
        """The same matrix with these `genes`, and its totals taken afresh."""
        return replace(self, genes=genes, totals=self.weighted_totals(genes))

    def weighted_totals(self, gene_weights: np.ndarray) -> np.ndarray:
        """Each cell's sum of count times weight, over all columns."""
        row_totals = self.device.kernels(_cpu, _cuda).row_totals
        on_device = self.device.asarray(gene_weights)
        return self.stack(lambda rows: row_totals(rows, on_device))


def map_sample(
    counts: RowMatrix, cells: np.ndarray, function: Callable[..., Any], *per_cell: np.ndarray
) -> list[Any]:
    """Runs `function(rows, *per_cell)` on consecutive parts of the given cells."""
    return list(
        counts.map_groups(
            lambda rows, _, *values: function(rows, *values),
            cells,
            offsets_of_reads(len(cells)),
            *(each[cells] for each in per_cell),
        )
    )


def offsets_of_reads(n_cells: int) -> np.ndarray:
    """Cuts cells into groups so small that `map_groups` can fit any number of them to a chunk."""
    return np.append(np.arange(0, n_cells, CELLS_PER_READ), n_cells)


def spread_cells(n_cells: int) -> np.ndarray:
    """A few runs of consecutive cells, for which little of a file is read."""
    starts = np.arange(N_RUNS) * n_cells // N_RUNS
    return np.unique(np.minimum(starts[:, None] + np.arange(RUN_LENGTH), n_cells - 1))


def spread_sample(matrix: RowMatrix) -> scipy.sparse.csr_matrix:
    return rows_on_host(matrix, spread_cells(matrix.n_cells))


def rows_on_host(counts: RowMatrix, cells: np.ndarray) -> scipy.sparse.csr_matrix:
    """The given cells as a float64 CSR matrix without explicit zeros."""
    return scipy.sparse.vstack(list(_tiles_on_host(counts, cells)), format="csr")


def groups_on_host(counts: Counts, groups: list[np.ndarray]) -> Iterator[scipy.sparse.csr_matrix]:
    """Each group's rounded counts of the genes that count, in turn, from a single pass."""
    tiles = _tiles_on_host(counts, np.concatenate(groups))
    rest = scipy.sparse.csr_matrix((0, counts.n_genes))
    for group in groups:
        parts, n_rows = [rest], rest.shape[0]
        while n_rows < len(group):
            parts.append(next(tiles))
            n_rows += parts[-1].shape[0]
        last = parts.pop()
        cut = last.shape[0] - (n_rows - len(group))
        own, rest = scipy.sparse.vstack([*parts, last[:cut]], format="csr"), last[cut:]
        own.data = np.rint(own.data)
        own.eliminate_zeros()
        yield own if counts.genes.all() else own[:, counts.genes]


def _tiles_on_host(counts: RowMatrix, cells: np.ndarray) -> Iterator[scipy.sparse.csr_matrix]:
    def in_tiles(rows: Rows, _: slice) -> list[scipy.sparse.csr_matrix]:
        return [_on_host(rows[tile]) for tile in tiles_of(rows, n_arrays=N_TEMPORARIES)]

    return chain.from_iterable(counts.map_groups(in_tiles, cells, offsets_of_reads(len(cells))))


def _on_host(rows: Rows) -> scipy.sparse.csr_matrix:
    entries = entries_of(rows)
    values, *places = map(rows.device.to_host, (entries.values, entries.rows, entries.genes))
    X = scipy.sparse.csr_matrix((values, places), (len(rows), rows.n_genes))
    X.eliminate_zeros()
    return X


def evenly(cells: np.ndarray, most: int) -> np.ndarray:
    """At most so many of the cells, taken from all parts of the list."""
    return cells[np.linspace(0, len(cells) - 1, min(most, len(cells))).round().astype(int)]


def sample_of_genes(counts: Counts, cells: np.ndarray, most: int) -> scipy.sparse.csr_matrix:
    """A few of the cells on the host, with only the genes that count."""
    sample = rows_on_host(counts, evenly(cells, most))
    return sample if counts.genes.all() else sample[:, counts.genes]


def split_counts(
    counts: Counts, rng: Seed, dispersions: np.ndarray | None = None
) -> tuple[Counts, Counts]:
    """Two halves that add up to the counts. A cell can be empty in one of them.

    The split is binomial, so the halves of Poisson counts are independent. Given each gene's
    negative binomial dispersion, it is wider, so that the halves of such counts are uncorrelated.
    The fraction of a count goes whole to one half.

    The halves are made a chunk at a time when they are used. A draw depends on the seed, the cell
    and the gene alone: not on the chunks, the form of the matrix or the device.
    """
    seed = int(as_generator(rng).integers(1 << 62))
    dispersions = np.zeros(counts.n_genes) if dispersions is None else dispersions
    # The variance of a beta-binomial split, from a coin that is tilted one way or the other.
    tilts = np.sqrt(dispersions / (1 + dispersions)) / 2

    def half(second: bool) -> Counts:
        resampled = replace(counts, resample=partial(_half, seed, tilts, second))
        return resampled.summed_over(counts.genes)

    return half(False), half(True)


def _half(seed: int, tilts: np.ndarray, second: bool, rows: Rows, cells: Array) -> Rows:
    """One half of the rows' counts, whose entries lie in row order, without gaps."""
    device, half = rows.device, empty_rows(rows, rows.ends - rows.starts, rows.n_genes)
    device.kernels(_cpu, _cuda).split_rows(rows, cells, seed, device.asarray(tilts), second, half)
    return half
