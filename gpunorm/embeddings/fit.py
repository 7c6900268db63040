"""A fitted embedding as plain arrays, by which new cells are placed.

A result that can be stored is a `StoredFit`, with a `Model`. Both are frozen dataclasses of host
arrays, numbers, text and other such dataclasses, whose field names are the format of the files.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from os import PathLike
from typing import Any, ClassVar

import numpy as np
import scipy.sparse

from gpunorm.base.errors import InputError, listed
from gpunorm.base.options import as_labels, on_host
from gpunorm.device import DeviceLike
from gpunorm.embeddings.store import as_arrays, write_arrays
from gpunorm.matrix import Counts, Matrix, View, as_counts
from gpunorm.stats.fit import cell_sizes
from gpunorm.stats.pca.components import project

# Where genes are missing, a component is made up for by at most one over this.
LEAST_COVERAGE = 0.25


@dataclass(frozen=True)
class NewCells:
    counts: Counts
    #: Their totals over the fit's genes or, if the fit had size factors, those on its scale.
    sizes: np.ndarray
    #: For each of their genes, the model's column or -1.
    columns: np.ndarray
    #: Each one's place in `Model.batch_names`, as int32; one past the end for any other batch.
    batches: np.ndarray
    covariates: Any = None

    def has_columns(self, width: int) -> np.ndarray:
        """The mask of the model's columns that were measured in them."""
        return np.isin(np.arange(width), self.columns)

    def regressed(self, names: list[str]) -> np.ndarray:
        """Their values of the covariates that the fit regressed out, cells x names."""
        given, shape = self.covariates, (self.counts.n_cells, len(names))
        if hasattr(given, "columns") and set(names) <= set(given.columns):
            given = given[names]
        values = np.empty((shape[0], 0)) if given is None else on_host(given)
        values = values[:, None] if values.ndim == 1 else values
        if values.shape != shape or not np.isfinite(values := values.astype(float)).all():
            raise InputError(
                "`covariates` must have a finite number for each cell, of those that were "
                f"regressed out: {listed(names)}."
            )
        return values


@dataclass(frozen=True)
class Sizes:
    """What it takes to find a new cell's size from its own counts."""

    #: Each gene's share of the fitted counts, which makes up for the genes that new cells lack.
    gene_shares: np.ndarray
    #: The fitted size factors for each count, on average.
    factor_per_count: float = 1.0
    #: With size factors: those of the fitted cells, and their `fingerprints`, ascending.
    factors: np.ndarray | None = None
    prints: np.ndarray | None = None

    @classmethod
    def of(cls, counts: Counts, factors: np.ndarray | None) -> "Sizes":
        shares = counts.gene_totals * counts.genes / counts.totals.sum()
        if factors is None:
            return cls(shares)
        prints = fingerprints(counts, np.where(counts.genes, np.arange(counts.n_genes), -1))
        order, per_count = (
            np.argsort(prints),
            factors[counts.totals > 0].sum() / counts.totals.sum(),
        )
        return cls(shares, float(per_count), factors[order], prints[order])

    def estimated(self, counts: Counts, fitted_genes: np.ndarray) -> np.ndarray:
        """`fitted_genes` has each gene's column in the fitted matrix, or -1.

        No count tells a factor that came from other cells, so the fitted cells get theirs back.
        """
        measured = self.gene_shares[fitted_genes[fitted_genes >= 0]].sum() / self.gene_shares.sum()
        sizes = counts.totals * (self.factor_per_count / measured)
        if self.prints is None or self.factors is None:
            return sizes
        prints = fingerprints(counts, fitted_genes)
        nearest = np.minimum(
            np.searchsorted(self.prints, prints * (1 - 1e-13)), len(self.prints) - 1
        )
        return np.where(
            np.isclose(self.prints[nearest], prints, 2e-13, 0), self.factors[nearest], sizes
        )


def fingerprints(counts: Counts, numbers: np.ndarray) -> np.ndarray:
    """Equal only for cells with equal counts. Each gene has a number, or -1 to be left out."""
    scrambled = (numbers + 1).astype(np.uint64) ** np.uint64(3) * np.uint64(0x9E3779B97F4A7C15)
    return counts.weighted_totals((scrambled >> np.uint64(11)).astype(np.float64))


@dataclass(frozen=True, kw_only=True)
class Model(ABC):
    #: The mask of the fitted matrix's columns that counted in the cells' totals.
    genes_in_totals: np.ndarray
    with_size_factors: bool
    #: None in a pickle of version 0.2.0.
    sizes: Sizes | None = None
    #: The distance by which like cells are nearest.
    metric = "euclidean"

    @property
    @abstractmethod
    def columns(self) -> np.ndarray:
        """For each column of the fitted matrix, the model's or -1."""

    @property
    def batch_names(self) -> np.ndarray | None:
        """None without batches."""
        return None

    @property
    def covariates(self) -> list[str]:
        """Their names."""
        return []

    @abstractmethod
    def scores(self, cells: NewCells) -> np.ndarray: ...

    def batch_codes(self, batch: Any, n_cells: int) -> np.ndarray:
        """As `NewCells.batches`. Labels are matched as text, which they become in a file."""
        names = [] if self.batch_names is None else [label_text(n) for n in self.batch_names]
        if batch is None or not names:
            return np.full(n_cells, len(names), np.int32)
        labels, known = as_labels(batch, n_cells, "batch"), {n: i for i, n in enumerate(names)}
        places = [known.get(label_text(name), len(names)) for name in labels.names]
        return np.array(places, np.int32)[labels.codes]

    def transform(
        self,
        X: Matrix,
        device: DeviceLike,
        size_factors: Any,
        batch: Any = None,
        covariates: Any = None,
    ) -> np.ndarray:
        """For new cells with the columns of the fitted matrix."""
        counts = as_counts(X, device)
        if counts.n_genes != len(self.genes_in_totals):
            raise InputError(
                f"The new counts have {counts.n_genes:,} genes, but the fitted matrix had "
                f"{len(self.genes_in_totals):,}. Pass the same columns, chosen or not; or use "
                "gpunorm.pp.project, which matches genes by name."
            )
        counts = counts.restricted_to(self.genes_in_totals)
        _require_as_in_fit(size_factors, self.with_size_factors, "size_factors")
        _require_as_in_fit(batch, self.batch_names is not None, "batch")
        sizes, codes = cell_sizes(counts, size_factors), self.batch_codes(batch, counts.n_cells)
        return self.scores(NewCells(counts, sizes, self.columns, codes, covariates))


def label_text(label: Any) -> str:
    """The same for 1 and 1.0, since pandas turns the one into the other in a join."""
    is_whole = isinstance(label, float | np.floating) and float(label).is_integer()
    return str(int(label) if is_whole else label)


def _require_as_in_fit(value: Any, was_given: bool, option: str) -> None:
    if (value is not None) != was_given:
        had = "with" if was_given else "without"
        raise InputError(f"The model was fitted {had} `{option}`, so transform {had} it too.")


def linear_scores(
    cells: NewCells, values: View, loadings: np.ndarray, mean: np.ndarray | None = None
) -> np.ndarray:
    """By least squares on the measured genes, so that a missing one does not count as a zero."""
    measured = cells.has_columns(len(loadings))
    if not measured.all():
        loadings = loadings * measured[:, None]
        coverage, directions = np.linalg.eigh(loadings.T @ loadings)
        loadings = loadings @ (directions / np.maximum(coverage, LEAST_COVERAGE)) @ directions.T
    return project(values, loadings, mean)


@dataclass(frozen=True)
class StoredFit(ABC):
    """What the result of every embedding has, besides its own attributes."""

    #: Its name in a file.
    kind: ClassVar[str]
    #: The names of the fitted matrix's genes, if it came from an AnnData.
    gene_names: np.ndarray | None = field(default=None, kw_only=True, repr=False)
    #: Their `var["gene_ids"]`, if it had those.
    gene_ids: np.ndarray | None = field(default=None, kw_only=True, repr=False)
    #: The column of `obs` that held the batches.
    batch_column: str | None = field(default=None, kw_only=True, repr=False)

    @property
    @abstractmethod
    def model(self) -> Model: ...

    def save(self, path: str | PathLike[str]) -> None:
        """Write the fit as plain arrays, in NumPy's npz format, for `gpunorm.load_fit`.

        Parameters
        ----------
        path
            The file, which is replaced if it exists.

        Examples
        --------
        >>> import gpunorm as gn
        >>> counts = gn.simulate(n_cells=200, n_genes=500).X
        >>> gn.embed(counts).save("fit.npz")
        >>> fit = gn.load_fit("fit.npz")
        """
        write_arrays(as_arrays(self), path)


# Labels cells by their nearest labelled neighbours.


def neighbour_vote(
    known: np.ndarray, labels: np.ndarray, new: np.ndarray, n_neighbours: int, metric: str
) -> tuple[np.ndarray, np.ndarray]:
    """Each new point's label, and the share of the votes that it got. A label of -1 has no vote."""
    from sklearn.neighbors import NearestNeighbors

    known, labels = known[labels >= 0], labels[labels >= 0]
    n_neighbours = min(n_neighbours, len(known))
    search = NearestNeighbors(n_neighbors=n_neighbours, algorithm="brute", metric=metric).fit(known)
    nearest = labels[search.kneighbors(new, return_distance=False)]
    # Of labels with equal votes, that with the nearer voters wins.
    weights = np.tile(1 + np.linspace(0.5, 0, n_neighbours) / n_neighbours, len(new))
    offsets = np.arange(len(new) + 1) * n_neighbours
    votes = scipy.sparse.csr_array((weights, nearest.flatten(), offsets))
    votes.sum_duplicates()
    winners = votes.argmax(axis=1)
    return winners, (nearest == winners[:, None]).mean(axis=1)
