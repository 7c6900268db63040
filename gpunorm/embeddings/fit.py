"""What all embeddings share: their result, and the way in which it places new cells.

A result is a `StoredFit`, with a `Model` that gives `NewCells` their scores. For a PCA those are a
`PCAFit` and a `Projection`, so a new embedding need only bring a `Placeable` transform, and enter
it and its result in store.py. All are frozen dataclasses of host arrays, numbers, text and other
such dataclasses, whose field names are the format of the files.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from os import PathLike
from typing import Any, ClassVar, Self

import numpy as np

from gpunorm.base.errors import InputError, listed
from gpunorm.base.options import as_labels, on_host
from gpunorm.device import Array, DeviceLike, on_gpu_of_data
from gpunorm.embeddings.profiles import Profiles
from gpunorm.embeddings.store import as_arrays, sealed, write_arrays
from gpunorm.matrix import Counts, Matrix, Transform, View, as_counts, evenly, stored
from gpunorm.stats.fit import cell_sizes
from gpunorm.stats.pca.components import Axes, Components, project
from gpunorm.stats.regression import Affine, Regressors, for_new_cells

# Where genes are missing, a component is made up for by at most one over this.
LEAST_COVERAGE = 0.25
# New cells' size factors are learnt from this many fitted cells, and this many genes' own counts.
N_LEARNT_CELLS, N_WEIGHTED_GENES = 2000, 256
# A cell unlike all fitted ones gets at most this many times more or less than its total suggests.
LARGEST_CORRECTION = 10


@dataclass(frozen=True)
class StoredFit(ABC):
    """What the result of every embedding has, besides its own attributes."""

    #: Its name in a file.
    kind: ClassVar[str]
    #: Cells x components.
    scores: np.ndarray
    #: The names of the fitted matrix's genes, if it came from an AnnData.
    gene_names: np.ndarray | None = field(default=None, kw_only=True, repr=False)
    #: Their ids, if `var` had a column of them.
    gene_ids: np.ndarray | None = field(default=None, kw_only=True, repr=False)
    #: Their symbols, if it had a column of those.
    gene_symbols: np.ndarray | None = field(default=None, kw_only=True, repr=False)
    #: The column of `obs` that held the batches.
    batch_column: str | None = field(default=None, kw_only=True, repr=False)
    #: The other such columns, if it was integrated over several.
    further_batch_columns: np.ndarray | None = field(default=None, kw_only=True, repr=False)
    #: The mean counts of small clusters, if it came from an AnnData. Version 0.3.0 kept none.
    profiles: Profiles | None = field(default=None, kw_only=True, repr=False)

    @property
    @abstractmethod
    def model(self) -> "Model": ...

    @on_gpu_of_data
    def transform(
        self,
        X: Matrix,
        *,
        size_factors: Any = None,
        batch: Any = None,
        covariates: Any = None,
        device: DeviceLike = "auto",
    ) -> np.ndarray:
        """The scores of new cells. Each depends on its own counts alone.

        Parameters
        ----------
        X
            Raw counts, with the columns of the fitted matrix.
        size_factors, batch, covariates
            Give those that the fit had or regressed out, and no others. Size factors are on the
            fit's scale. A new batch is taken to be the fitted ones' average. Covariates are a table
            with the names in `.model.covariates`, or an array in their order.

        Examples
        --------
        >>> gn.embed(counts[:150], 3).transform(counts[150:]).shape
        (50, 3)
        """
        model, counts = self.model, as_counts(X, device)
        if counts.n_genes != len(model.genes_in_totals):
            raise InputError(
                f"The new counts have {counts.n_genes:,} genes, but the fitted matrix had "
                f"{len(model.genes_in_totals):,}. Pass the same columns, chosen or not; or use "
                "gpunorm.pp.project, which matches genes by name."
            )
        counts = counts.restricted_to(model.genes_in_totals)
        _require_as_in_fit(size_factors, model.with_size_factors, "size_factors")
        _require_as_in_fit(batch, model.batch_names is not None, "batch")
        sizes, codes = cell_sizes(counts, size_factors), model.batch_codes(batch, counts.n_cells)
        genes = np.arange(counts.n_genes)
        return model.scores(NewCells(counts, sizes, genes, model.columns, codes, covariates))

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
        write_arrays(sealed(as_arrays(self)), path)


def with_profiles(fit: StoredFit, counts: Counts) -> StoredFit:
    """The fit with the profiles of the counts that it was made from."""
    try:
        metric = fit.model.metric
    except InputError:  # it places no new cells
        return fit
    return replace(fit, profiles=Profiles.of(counts, fit.scores, metric))


def _require_as_in_fit(value: Any, was_given: bool, option: str) -> None:
    if (value is not None) != was_given:
        had = "with" if was_given else "without"
        raise InputError(f"The model was fitted {had} `{option}`, so transform {had} it too.")


@dataclass(frozen=True)
class PCAFit(StoredFit):
    """The result of an embedding that ends in a PCA. Each subclass only names its `kind`."""

    #: Cells x components, centred.
    scores: np.ndarray
    #: Chosen genes x components, orthonormal. Each one's largest entry is positive.
    loadings: np.ndarray
    #: The variance along each component.
    variance: np.ndarray
    #: The same, as a share of the variance of all chosen genes' values.
    variance_ratio: np.ndarray
    #: The chosen genes' column numbers.
    genes: np.ndarray
    _model: "Projection | None" = field(default=None, repr=False)
    without_model = "The stored fit lacks its model. Embed the cells again."

    @classmethod
    def of(cls, found: Components, genes: np.ndarray, model: "Projection | None") -> Self:
        return cls(found.scores, found.loadings, found.variance, found.variance_ratio, genes, model)

    @property
    def model(self) -> "Projection":
        if self._model is None:
            raise InputError(self.without_model)
        return self._model


@dataclass(frozen=True)
class NewCells:
    counts: Counts
    #: Their totals over the fit's genes or, if the fit had size factors, those on its scale.
    sizes: np.ndarray
    #: For each of their genes, its column or -1: in the fitted matrix, and in the model.
    fitted_genes: np.ndarray
    columns: np.ndarray
    #: Each one's place in `Model.batch_names`, as int32; one past the end for any other batch.
    batches: np.ndarray
    covariates: Any = None

    def has_columns(self, width: int) -> np.ndarray:
        """The mask of the model's columns that were measured in these cells."""
        return np.isin(np.arange(width), self.columns)

    def regressed(self, names: list[str]) -> np.ndarray:
        """Their values of the covariates that the fit regressed out, cells x names."""
        given, shape = self.covariates, (self.counts.n_cells, len(names))
        if any(isinstance(name, str) for name in getattr(given, "columns", ())):
            given = given[[name for name in names if name in given.columns]]
        values = np.empty((shape[0], 0)) if given is None else on_host(given)
        values = values[:, None] if values.ndim == 1 else values
        if values.shape != shape or not np.isfinite(values := values.astype(float)).all():
            raise InputError(
                "`covariates` must have a finite number for each cell, of those that were "
                f"regressed out: {listed(names) if names else 'none'}."
            )
        return values


@dataclass(frozen=True, kw_only=True)
class Model(ABC):
    """What an embedding has learnt about the genes, by which it gives any cells their scores."""

    #: The mask of the fitted matrix's columns that counted in the cells' totals.
    genes_in_totals: np.ndarray
    with_size_factors: bool
    #: This is None in a pickle of version 0.2.0.
    sizes: "Sizes | None" = None
    #: What those columns are: "genes", "peaks" or "antibodies".
    feature_type: str = "genes"
    #: The distance by which like cells are nearest.
    metric = "euclidean"

    @property
    @abstractmethod
    def columns(self) -> np.ndarray:
        """For each column of the fitted matrix, the model's or -1."""

    @property
    @abstractmethod
    def batch_names(self) -> np.ndarray | None:
        """The labels of the fitted batches, or None if there were none."""

    @property
    @abstractmethod
    def covariates(self) -> list[str]:
        """The names of the fitted covariates."""

    @abstractmethod
    def scores(self, cells: NewCells) -> np.ndarray: ...

    def batch_codes(self, batch: Any, n_cells: int) -> np.ndarray:
        """The `NewCells.batches` of labels. They are matched as text, as they are in a file."""
        names = [] if self.batch_names is None else [label_text(n) for n in self.batch_names]
        if batch is None or not names:
            return np.full(n_cells, len(names), np.int32)
        labels, known = as_labels(batch, n_cells, "batch"), {n: i for i, n in enumerate(names)}
        places = [known.get(label_text(name), len(names)) for name in labels.names]
        return np.array(places, np.int32)[labels.codes]


def label_text(label: Any) -> str:
    """A label as text. It is the same for 1 and 1.0, since a join in pandas turns 1 into 1.0."""
    is_whole = isinstance(label, float | np.floating) and float(label).is_integer()
    return str(int(label) if is_whole else label)


class Placeable(Transform):
    """A transform that can be laid over new cells. Any table of batches ends with their average."""

    #: For each gene of the matrix, its column or -1.
    columns: Array

    @abstractmethod
    def view(self, counts: Counts, columns: Array, sizes: Array, batches: Array) -> View:
        """The values of cells that have these `columns`, sizes and batches, all on the host."""

    def scores(self, values: View, loadings: np.ndarray, mean: np.ndarray | None) -> np.ndarray:
        """The scores of cells whose `values` come from this transform."""
        return project(values, loadings, mean)

    def genes_of(self, columns: np.ndarray) -> np.ndarray:
        """The gene of each column. Any will do for one that was not measured."""
        genes = np.zeros(self.width, np.intp)
        genes[columns[columns >= 0]] = np.flatnonzero(columns >= 0)
        return genes


@dataclass(frozen=True, kw_only=True)
class Projection(Model):
    """The model of a PCA: scores = (transformed counts - mean) @ loadings * shrinkage."""

    #: A `Placeable`, which may lie under an `Affine` whose groups are the batches.
    transform: Transform
    loadings: np.ndarray
    mean: np.ndarray | None = None
    shrinkage: np.ndarray | None = None
    #: The transform's size for each unit of a cell's own: one for each batch, or one for all.
    size_scales: np.ndarray = field(default_factory=lambda: np.ones(1))
    batches: np.ndarray | None = None
    #: The covariates are the terms of the `Affine`, once these means are taken off.
    covariate_names: list[str] = field(default_factory=list)
    covariate_means: np.ndarray | None = None
    metric: str = "euclidean"

    @classmethod
    def of(cls, counts: Counts, sizes: "Sizes", found: Components | Axes, **fields: Any) -> Self:
        """The projection onto components of these counts. `fields` has its transform at least."""
        fields = {"loadings": found.loadings, "mean": found.mean, "sizes": sizes, **fields}
        had_factors, fields["feature_type"] = sizes.moments is not None, counts.feature_type
        return cls(genes_in_totals=counts.genes, with_size_factors=had_factors, **fields)

    def regressed_as(self, values: View, design: Regressors, apart: bool = False) -> Self:
        """The projection whose values are then regressed and scaled as the fitted `values` were."""
        return replace(
            self,
            transform=replace(for_new_cells(values, design, apart), inner=self.transform),
            batches=design.groups.names if apart or design.grouping is not None else None,
            covariate_names=design.names,
            covariate_means=design.values.mean(axis=0),
        )

    @property
    def columns(self) -> np.ndarray:
        return self._placeable.columns

    @property
    def batch_names(self) -> np.ndarray | None:
        return self.batches

    @property
    def covariates(self) -> list[str]:
        return self.covariate_names

    @property
    def _placeable(self) -> Placeable:
        inner = self.transform.inner if isinstance(self.transform, Affine) else self.transform
        assert isinstance(inner, Placeable)
        return inner

    def values(self, cells: NewCells) -> View:
        sizes = cells.sizes * self.size_scales.take(cells.batches, mode="clip")
        view = self._placeable.view(cells.counts, cells.columns, sizes, cells.batches)
        covariates = cells.regressed(self.covariate_names)
        if not isinstance(self.transform, Affine):
            return view
        terms = np.column_stack([covariates - self.covariate_means, np.ones(len(covariates))])
        transform = replace(self.transform, inner=view.transform)
        return View(cells.counts, transform, (*view.per_cell, terms, cells.batches))

    def scores(self, cells: NewCells) -> np.ndarray:
        """Scores are fitted to the measured genes, so that a missing one is not taken for zeros."""
        loadings, measured = self.loadings, cells.has_columns(len(self.loadings))
        if not measured.all():
            loadings = loadings * measured[:, None]
            coverage, directions = np.linalg.eigh(loadings.T @ loadings)
            loadings = loadings @ (directions / np.maximum(coverage, LEAST_COVERAGE)) @ directions.T
        scores = self._placeable.scores(self.values(cells), loadings, self.mean)
        if self.shrinkage is not None:
            scores *= self.shrinkage.astype(np.float32)
        return scores


@dataclass(frozen=True)
class Sizes:
    """What it takes to find a new cell's size from its own counts.

    A size factor departs from the total mostly where a few abundant genes take much of a cell, as
    insulin does in a beta cell. So a new cell's factor is a weighted total, in which each abundant
    gene has the weight that best predicts the fitted cells' factors, and all others share one.
    """

    #: Each gene's share of the fitted counts, which makes up for the genes that new cells lack.
    gene_shares: np.ndarray
    #: The fitted size factors for each count, on average.
    factor_per_count: float = 1.0
    #: The abundant genes' column numbers. None without size factors, and in format 1.
    abundant: np.ndarray | None = None
    #: Over a sample of `n_cells`, the sums of products of the abundant counts, the total of the
    #: others and the factor, over the cell's total. They give the weights for any measured genes.
    moments: np.ndarray | None = None
    n_cells: int = 0

    @classmethod
    def of(cls, counts: Counts, factors: np.ndarray | None) -> "Sizes":
        shares = counts.gene_totals * counts.genes / counts.totals.sum()
        if factors is None:
            return cls(shares)
        has_counts = np.flatnonzero(counts.totals > 0)
        per_count = float(factors[has_counts].sum() / counts.totals.sum())
        n_abundant = min(N_WEIGHTED_GENES, np.count_nonzero(shares))
        abundant = np.argsort(-shares, kind="stable")[:n_abundant]
        cells = evenly(has_counts, N_LEARNT_CELLS)
        own, totals = stored(counts).taking(abundant).sample(cells), counts.totals[cells]
        others = totals - own.sum(axis=1, dtype=np.float64)
        terms = np.column_stack([own, others, factors[cells]]) / np.sqrt(totals)[:, None]
        return cls(shares, per_count, abundant, terms.T @ terms, len(cells))

    def estimated(self, counts: Counts, fitted_genes: np.ndarray) -> np.ndarray:
        """New cells' sizes. `fitted_genes` has each gene's column in the fitted matrix, or -1."""
        by_total = counts.totals * self._per_count(fitted_genes)
        if self.moments is None:
            return by_total
        sizes = counts.weighted_totals(self.gene_weights(fitted_genes))
        return np.clip(sizes, by_total / LARGEST_CORRECTION, by_total * LARGEST_CORRECTION)

    def gene_weights(self, fitted_genes: np.ndarray) -> np.ndarray:
        """What a count of each gene adds to a new cell's size, shrunk toward `_per_count`."""
        assert self.abundant is not None
        assert self.moments is not None
        measured, per_count = fitted_genes[fitted_genes >= 0], self._per_count(fitted_genes)
        terms = np.full(len(self.gene_shares), len(self.abundant))
        terms[self.abundant] = np.arange(len(self.abundant))
        # The part of each term that is measured: all or none of a gene, and some of the others.
        whole = np.bincount(terms, self.gene_shares, len(self.abundant) + 1)
        found = np.bincount(terms[measured], self.gene_shares[measured], len(whole))
        parts = found / np.maximum(whole, np.finfo(float).tiny)
        # The moments of the measured terms, and of what `per_count` leaves of the factor.
        mixing = np.diag(np.append(parts, 1))
        mixing[-1, :-1] = -per_count * parts
        weights = per_count + _ridge(mixing @ self.moments @ mixing.T, self.n_cells)[terms]
        return np.where(fitted_genes >= 0, weights[fitted_genes], 0)

    def _per_count(self, fitted_genes: np.ndarray) -> float:
        coverage = self.gene_shares[fitted_genes[fitted_genes >= 0]].sum() / self.gene_shares.sum()
        return self.factor_per_count / coverage


def _ridge(moments: np.ndarray, n_cells: int) -> np.ndarray:
    """The slopes of the last variable on the others, under the likeliest ridge penalty."""
    variances, directions = np.linalg.eigh(moments[:-1, :-1])
    along, penalties = moments[-1, :-1] @ directions, variances[-1] * np.logspace(-8, 1, 28)
    slopes = along / (variances + penalties[:, None])
    left = np.maximum(moments[-1, -1] - slopes @ along, np.finfo(float).tiny)
    deviances = n_cells * np.log(left) + np.log1p(variances / penalties[:, None]).sum(axis=1)
    return directions @ slopes[deviances.argmin()]
