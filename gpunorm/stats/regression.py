"""Regresses covariates out of the genes of a view, and scales them to unit variance."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy.sparse as sp
from scipy.linalg import pinvh

from gpunorm.base.errors import InputError
from gpunorm.base.options import Labels
from gpunorm.device import Array, slices_of
from gpunorm.matrix import CellArrays, Rows, SparseTransform, Transform, View
from gpunorm.matrix.disk.budget import require_for_groups
from gpunorm.matrix.scaling import Scaled, Stored
from gpunorm.stats import _cpu, _cuda
from gpunorm.stats._cpu import AffineTerms
from gpunorm.stats.moments import NOT_FINITE, as_batches, gene_moments, group_sums

# A covariate adds nothing if the others leave less than this share of it.
LEAST_NEW_SHARE = 1e-7
# What regression leaves of a gene is rounding, if it is below this share of what it took.
ROUNDING = 1e-6


@dataclass(frozen=True)
class Affine(Transform):
    """(value + shift) * scale, clipped to plus or minus a limit.

    After the inner transform's arrays, each cell has terms, with a 1 last, and a group. Its shifts
    are `terms @ coefficients[group]`.
    """

    inner: Transform
    #: Groups x terms x columns; groups x columns; and one a group. All are in float64.
    coefficients: Array
    scales: Array
    limits: Array
    #: In this many last columns, the scaled shift is taken off again, which leaves them sparse.
    n_split: int = 0
    remedy = "Choose fewer genes, or use gpunorm.pp.log_pca, which never holds the values whole."

    @property
    def width(self) -> int:
        return self.inner.width

    def fill(self, rows: Rows, per_cell: CellArrays, out: Array) -> None:
        device, (*own, terms, groups) = rows.device, per_cell
        floats = terms, self.coefficients, self.scales, self.limits
        terms, coefficients, scales, limits = (each.astype(out.dtype) for each in floats)
        model = AffineTerms(coefficients, scales, limits, self.width - self.n_split)
        affine_rows = device.kernels(_cpu, _cuda).affine_rows

        def fill_tile(part: slice) -> None:
            self.inner.fill(rows[part], tuple(each[part] for each in own), out[part])
            affine_rows(device, terms[part], groups[part], model, out[part])

        # A tile at a time, so that the second step finds it in the cache.
        device.map(fill_tile, slices_of(len(rows), device.tile_bytes() // (2 * out[0].nbytes)))

    def taking(self, order: np.ndarray) -> "Affine":
        inner, coefficients = self.inner.taking(order), self.coefficients[..., order]
        return replace(self, inner=inner, coefficients=coefficients, scales=self.scales[:, order])


def shifted(view: View, coefficients: np.ndarray, terms: Any = None, groups: Any = None) -> View:
    """The view plus `terms @ coefficients[group]`. By default there is one term and one group."""
    (n_cells, width), n_groups = view.shape, len(coefficients)
    scales, limits = np.ones((n_groups, width)), np.full(n_groups, np.inf)
    transform = Affine(view.transform, coefficients, scales, limits)
    terms = np.ones((n_cells, 1)) if terms is None else terms
    groups = np.zeros(n_cells, np.int32) if groups is None else groups
    return View(view.matrix, transform, (*view.per_cell, terms, groups))


def _scaled(view: View, scales: np.ndarray, limits: np.ndarray) -> View:
    assert isinstance(view.transform, Affine)
    return replace(view, transform=replace(view.transform, scales=scales, limits=limits))


@dataclass(frozen=True)
class Capped(SparseTransform):
    """min(value * scale, limit), for limits above 0. Each cell's last array is its group."""

    inner: SparseTransform
    #: Both are groups x all genes.
    scales: Array
    limits: Array
    is_local = True

    def rewrite(self, rows: Rows, per_cell: CellArrays, out: Array) -> None:
        rows = self.inner.rewritten(rows, per_cell[:-1], out.dtype)
        tables = (each.astype(out.dtype) for each in (self.scales, self.limits))
        rows.device.kernels(_cpu, _cuda).capped_entries(rows, per_cell[-1], *tables, out)

    def fill(self, rows: Rows, per_cell: CellArrays, out: Array) -> None:
        replace(self.inner, genes=self.genes, columns=self.columns).fill(rows, per_cell[:-1], out)
        groups = per_cell[-1][:, None] if len(self.scales) > 1 else 0
        places = groups, rows.device.asarray(self.genes)
        out[...] = rows.device.xp.minimum(out * self.scales[places], self.limits[places])


def capped(view: View, scales: np.ndarray, limits: np.ndarray, groups: np.ndarray) -> View:
    """Stored or scaled values under `Capped`. The tables are groups x the view's columns."""
    inner, per_cell = view.transform, (*view.per_cell, groups)
    assert isinstance(inner, Scaled | Stored)
    scales, limits = np.array(np.broadcast_arrays(scales, limits), float).take(inner.columns, -1)
    return View(view.matrix, Capped(inner.genes, inner.columns, inner, scales, limits), per_cell)


def without_shifts(view: View) -> tuple[View, np.ndarray | float]:
    """Standardized values in a form that keeps zeros zero, if they have one; and what it lacks."""
    if isinstance(whole := view.transform, Affine) and whole.coefficients.shape[:2] == (1, 1):
        shifts, limit = whole.coefficients[0] * whole.scales, whole.limits[0]
        if isinstance(whole.inner, Scaled) and np.abs(shifts).max() < limit:  # no zero is clipped
            inner = View(view.matrix, whole.inner, view.per_cell[:-2])
            return capped(inner, whole.scales, limit - shifts, view.per_cell[-1]), shifts[0]
    return view, 0


@dataclass(frozen=True)
class Standardized:
    values: View
    means: np.ndarray
    #: The genes' standard deviations, with 1 for a constant gene.
    deviations: np.ndarray


@dataclass(frozen=True)
class Regressors:
    #: Cells x covariates, and their names.
    values: np.ndarray
    names: list[str]
    #: The groups, each with its own intercept; and their column's name, unless there is one group.
    groups: Labels
    grouping: str | None

    @classmethod
    def none(cls, n_cells: int) -> "Regressors":
        return cls(np.empty((n_cells, 0)), [], as_batches(None, n_cells), None)


def standardized(
    view: View, limit: float = np.inf, *, centre: bool = True, cells: np.ndarray | None = None
) -> Standardized:
    """Each gene with a variance of 1, clipped at `limit`, over the masked `cells` alone.

    The other cells are left as they are. Without `centre`, the view must be of stored values.
    """
    groups = np.zeros(view.shape[0], np.int32) if cells is None else (~cells).astype(np.int32)
    moments = gene_moments(view, Labels(groups, np.arange(1 + (cells is not None))))
    means, deviations = moments.means[0], np.sqrt(moments.sample_variances[0])
    inner = view.transform
    if isinstance(inner, Affine) and cells is None and centre:
        # Residuals are centred already. As one transform with the regression, they still split.
        deviations[deviations <= ROUNDING * np.abs(inner.coefficients).max(axis=(0, 1))] = 1
        scales = np.tile(1 / deviations, (len(inner.scales), 1))
        return Standardized(_scaled(view, scales, np.full(len(scales), limit)), means, deviations)

    deviations[deviations == 0] = 1
    scales, limits = np.stack([1 / deviations, np.ones(len(means))]), np.array([limit, np.inf])
    if not centre:
        return Standardized(capped(view, scales, limits[:, None], groups), means, deviations)
    n_groups, shifts = len(moments.means), np.stack([-means, np.zeros(len(means))])
    centred = shifted(view, shifts[:n_groups, None], groups=groups)
    return Standardized(_scaled(centred, scales[:n_groups], limits[:n_groups]), means, deviations)


def regressed(
    view: View, covariates: np.ndarray, groups: Labels, further: Sequence[Labels] = ()
) -> View:
    """Each gene's residuals by least squares, with an intercept for each group.

    `covariates` is cells x any number of columns. The `further` labels get intercepts too.
    """
    (n_cells, width), n_groups = view.shape, len(groups.names)
    basis = _orthonormal_within(covariates, groups.codes)
    terms = np.column_stack([basis, np.ones(n_cells)])
    require_for_groups(n_groups, 16 * n_groups * terms.shape[1] * width)
    coefficients = np.zeros((n_groups, terms.shape[1], width))
    if n_groups == 1 or basis.size:
        narrow = terms.astype(view.dtype)
        products = view.sum_tiles(lambda tile, own: own.T @ tile, narrow, dtype=view.dtype)
        coefficients[:] = view.device.to_host(products) / n_cells
    if n_groups > 1:
        coefficients[:, -1] = group_sums(view, groups) / np.bincount(groups.codes)[:, None]
    if not np.isfinite(coefficients).all():
        raise InputError(NOT_FINITE)
    if further:
        view = _without_labels(view, further, basis, groups.codes, coefficients)
    return shifted(view, -coefficients, terms, groups.codes)


def _without_labels(
    view: View, labels: Sequence[Labels], basis: np.ndarray, codes: np.ndarray, fit: np.ndarray
) -> View:
    """The view less the labels' effects. Corrects `fit`, the coefficients of the other terms.

    Only sums by label enter, since a table of cells by labels would be as large as the result.
    """
    cells, sizes = np.arange(len(codes)), np.bincount(codes)[:, None]
    of_groups, *each = (
        sp.csr_array((np.ones(len(cells)), (own, cells)))
        for own in (codes, *(column.codes for column in labels))
    )
    of_labels = sp.vstack(each, format="csr")
    in_groups, on_basis = of_labels @ of_groups.T, of_labels @ basis
    left = np.concatenate([group_sums(view, column) for column in labels])
    left -= in_groups @ fit[:, -1] + on_basis @ fit[0, :-1]
    products = (of_labels @ of_labels.T - in_groups @ (in_groups.T / sizes)).toarray()
    products -= on_basis @ on_basis.T / len(cells)
    effects = pinvh(products, atol=1e-11 * len(cells)) @ left
    fit[:, -1] -= in_groups.T @ effects / sizes
    fit[:, :-1] -= on_basis.T @ effects / len(cells)
    for column in labels:
        own, effects = np.split(effects, [len(column.names)])
        view = shifted(view, -own[:, None], groups=column.codes)
    return view


def regressed_apart(view: View, covariates: np.ndarray, groups: Labels) -> View:
    """As `regressed`, with slopes for each group, in which the view must be centred.

    It takes a pass a covariate.
    """
    sizes = np.bincount(groups.codes)[:, None]
    terms = np.zeros((len(covariates), covariates.shape[1] + 1))
    for group in range(len(sizes)):
        cells = np.flatnonzero(groups.codes == group)
        basis = _orthonormal_within(covariates[cells], np.zeros(len(cells), np.int32))
        terms[cells, : basis.shape[1]] = basis
    coefficients = np.zeros((len(sizes), terms.shape[1], view.shape[1]))
    for term in np.flatnonzero(terms.any(axis=0)):
        coefficients[:, term] = group_sums(view, groups, terms[:, term].copy()) / sizes
    terms[:, -1] = 1
    return shifted(view, -coefficients, terms, groups.codes)


def for_new_cells(view: View, design: Regressors, apart: bool) -> Affine:
    """A view's shifts and scales, for terms that are the covariates less their means, and a 1.

    The view's own terms are orthonormal in the fitted cells, so new cells have none. A last group
    is added, which is the average one. `apart` says that each group has slopes of its own.
    """
    codes, n_cells = design.groups.codes, np.bincount(design.groups.codes)
    if not isinstance(view.transform, Affine):
        view = shifted(view, np.zeros((len(n_cells), 1, view.shape[1])))
    fitted, terms = view.transform, view.per_cell[-2]
    assert isinstance(fitted, Affine)
    covariates = design.values - design.values.mean(axis=0)
    in_group = np.zeros((len(n_cells), len(design.names)))
    np.add.at(in_group, codes, covariates / n_cells[codes, None])

    shifts = np.zeros((len(n_cells), len(design.names) + 1, fitted.width))
    for groups in np.eye(len(n_cells), dtype=bool) if apart else [np.ones(len(n_cells), bool)]:
        own = covariates[cells := groups[codes]]
        spreads = np.where(np.ptp(own, axis=0) > 0, own.std(axis=0), np.inf)
        within = (own - in_group[codes[cells]]) / spreads
        mixing = np.linalg.lstsq(within, terms[cells, :-1], LEAST_NEW_SHARE)[0] / spreads[:, None]
        shifts[groups, :-1] = mixing @ fitted.coefficients[groups, :-1]
    shifts[:, -1] = fitted.coefficients[:, -1] - (in_group[:, None] @ shifts[:, :-1])[:, 0]
    alike = np.zeros(len(n_cells) + 1, np.intp)  # all groups are scaled and clipped as the first
    shifts = with_average(shifts, n_cells)
    return Affine(fitted.inner, shifts, fitted.scales[alike], fitted.limits[alike])


def with_average(table: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """A table with a row for each group, and a further last one of their weighted average."""
    return np.concatenate([table, np.average(table, 0, weights)[None]])


def _orthonormal_within(covariates: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Uncorrelated columns of variance 1, which average 0 in each group and span the same."""
    sizes, centred = np.bincount(codes), covariates.astype(np.float64)
    for column in centred.T:
        spread = np.linalg.norm(column - column.mean())
        column -= (np.bincount(codes, column) / sizes)[codes]
        column /= spread if np.ptp(column) > 0 else np.inf
    if centred.size == 0:
        return centred
    basis, strengths, _ = np.linalg.svd(centred, full_matrices=False)
    return basis[:, strengths > LEAST_NEW_SHARE] * np.sqrt(len(codes))
