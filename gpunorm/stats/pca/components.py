"""Principal components: from the covariance or, with many genes, by passes over the cells."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import chain
from operator import iadd
from typing import Any

import numpy as np

from gpunorm.base.errors import ConvergenceError, InputError
from gpunorm.base.options import as_count
from gpunorm.base.progress import step
from gpunorm.device import Array, Device, single_threaded_blas, slices_of
from gpunorm.matrix import View
from gpunorm.matrix.counts import spread_cells
from gpunorm.matrix.view import Chunk, SparseTransform, Split
from gpunorm.stats.moments import NOT_FINITE, power_sums
from gpunorm.stats.pca import _cpu, _cuda
from gpunorm.stats.regression import Affine, shifted, without_shifts

N_COMPS = 50
#: Beyond this, the genes x genes covariance takes too much memory.
MOST_GENES_FOR_COVARIANCE = 5000
# Axes from a sample may miss this share of the variance that the exact ones hold. It is below 0.1%
# because the loss is foreseen too low, by up to 40%, where the last components are noise.
MOST_LOSS = 6e-4
# A sample starts with so many cells and then doubles, so it pays only among three times as many.
FIRST_SAMPLE, SAMPLE_MARGIN = 150_000, 1.2
#: Short sums keep float32's rounding small.
ROWS_PER_SUM = 32_768
CELLS_PER_BASIS = 65_536


@dataclass(frozen=True)
class Axes:
    """The principal axes of a view's columns, and the variance along each, as host arrays."""

    mean: np.ndarray
    #: The orthonormal axes, as columns x components. Each one's largest entry is positive.
    loadings: np.ndarray
    variance: np.ndarray
    total_variance: float

    @property
    def variance_ratio(self) -> np.ndarray:
        return self.variance / (self.total_variance if self.total_variance > 0 else np.inf)


@dataclass(frozen=True)
class Components:
    """The axes, together with the cells' scores on them."""

    scores: np.ndarray
    loadings: np.ndarray
    variance: np.ndarray
    variance_ratio: np.ndarray
    mean: np.ndarray


def components_of(
    view: View, n_comps: int | None, rng: np.random.Generator, centre: bool = True
) -> Components:
    """The plain PCA of a view, in which all cells weigh the same."""
    axes = principal_axes(view, as_n_comps(n_comps, *view.shape, N_COMPS), rng, centre=centre)
    scores = project(view, axes.loadings, axes.mean if centre else None)
    return Components(scores, axes.loadings, axes.variance, axes.variance_ratio, axes.mean)


@step("Finding the components")
def principal_axes(
    view: View,
    n_comps: int,
    rng: np.random.Generator,
    weights: np.ndarray | None = None,
    *,
    centre: bool = True,
    exact: bool = True,
    may_sample: bool = False,
) -> Axes:
    """The leading axes. With `weights`, variances are weighted means, not sample variances.

    Without `centre`, the axes are those of a truncated SVD, and no cell is taken off the divisor.
    Without `exact`, passes stop before they have told apart the components of noise.
    With `may_sample`, which needs `centre`, very many cells are represented by a sample.
    """
    divisor = view.shape[0] - centre if weights is None else float(weights.sum())
    weights = np.ones(view.shape[0]) if weights is None else weights
    by_passes = partial(_by_passes, tolerance=TOLERANCE if exact else LOOSE_TOLERANCE)
    used = FIRST_SAMPLE if may_sample and len(weights) >= 3 * FIRST_SAMPLE else len(weights)
    by_covariance = partial(_by_covariance, used=used)
    leading = by_covariance if view.shape[1] <= MOST_GENES_FOR_COVARIANCE else by_passes
    mean, total, values, vectors = leading(view, weights, n_comps, rng, centre)
    if not centre:
        values = values - weights.sum() * (mean @ vectors) ** 2
    return Axes(mean, with_fixed_signs(vectors), np.maximum(values, 0) / divisor, total / divisor)


@step("Scoring the cells")
def project(view: View, axes: np.ndarray, mean: np.ndarray | None = None) -> np.ndarray:
    """The cells' scores on the axes, as cells x components in float32."""
    (view, shifts), mean = without_shifts(view), np.zeros(len(axes)) if mean is None else mean
    narrow, origin = (view.device.asarray(a, np.float32) for a in (axes, (mean - shifts) @ axes))
    work = view.on_rows(partial(_products(view).projected, narrow, origin))
    return view.matrix.stack(work, *view.per_cell)


def _products(view: View) -> Any:
    """The GPU's products need no kernel, so they also serve dense values on the CPU."""
    is_sparse = isinstance(view.transform, SparseTransform)
    return view.device.kernels(_cpu, _cuda) if is_sparse else _cuda


def _by_covariance(
    view: View, weights: np.ndarray, n_comps: int, rng: np.random.Generator, centre: bool, used: int
) -> tuple[np.ndarray, float, np.ndarray, np.ndarray]:
    """The mean; and the trace and the leading eigenpairs of the scatter matrix.

    Of very many cells, `used` are drawn at first, and then as many more as the axes need. The
    variance that the axes of s among n cells miss is proportional to 1/s - 1/n. So what they gained
    from the last cells tells what the others would add.
    """
    device, (view, split), n_cells = view.device, with_split(view), len(weights)
    eigenpairs, wanted = device.kernels(_cpu, _cuda).leading_eigenpairs, min(2 * used, n_cells)
    order = rng.permutation(n_cells) if used < n_cells else np.arange(n_cells)
    mean, scatter = scatter_matrix(view, split, weights, order[:used])
    if not np.isfinite(trace := float(scatter.trace())):
        raise InputError(NOT_FINITE)
    if not centre:
        scatter += float(weights.sum()) * mean[:, None] * mean
    values, vectors = eigenpairs(device, scatter, n_comps, rng)
    while used < wanted:
        new_mean, new_scatter = scatter_matrix(view, split, weights, order[used:wanted])
        old, new = (float(part.sum()) for part in np.split(weights[order[:wanted]], [used]))
        gap, earlier = new_mean - mean, device.asarray(vectors)
        mean += new / (old + new) * gap
        scatter += new_scatter + old * new / (old + new) * gap[:, None] * gap
        trace, (values, vectors) = float(scatter.trace()), eigenpairs(device, scatter, n_comps, rng)
        gain = 1 - float((scatter @ earlier * earlier).sum()) / values.sum()
        rate, used = gain / (1 / used - 1 / wanted), wanted
        if rate * (1 / used - 1 / n_cells) > MOST_LOSS:
            wanted = min(int(SAMPLE_MARGIN / (MOST_LOSS / rate + 1 / n_cells)), n_cells)
    back = np.argsort(split.order)  # far cheaper on these than on the matrix
    mean, to_all = device.to_host(mean)[back], weights.sum() / weights[order[:used]].sum()
    return mean, trace * to_all, values * to_all, vectors[back]


def _by_passes(
    view: View,
    weights: np.ndarray,
    n_comps: int,
    rng: np.random.Generator,
    centre: bool,
    tolerance: float,
) -> tuple[np.ndarray, float, np.ndarray, np.ndarray]:
    """What `_by_covariance` gives, without forming the scatter matrix."""
    device, total, narrow_weights = view.device, weights.sum(), weights.astype(np.float32)
    mean, squares = map(device.asarray, power_sums(view, weights=weights)[0].T / total)
    if not np.isfinite(trace := float((squares - mean**2).sum()) * total):
        raise InputError(NOT_FINITE)

    def scatter_times(vectors: Array) -> Array:
        narrow = device.asarray(vectors, np.float32)
        origin = (mean @ vectors * centre).astype(np.float32)
        add = view.on_rows(partial(_products(view).scatter_times, narrow, origin))
        return view.matrix.accumulate(add, vectors.shape, *view.per_cell, narrow_weights)

    eigenpairs = leading_by_passes(device, scatter_times, len(mean), n_comps, rng, None, tolerance)
    return device.to_host(mean), trace, *eigenpairs


def as_n_comps(n_comps: int | None, n_cells: int, n_genes: int, default: int) -> int:
    """The checked number of components. The default gives way to few genes or few cells."""
    most = min(n_cells - 1, n_genes)
    if n_comps is None and most < 1:
        raise InputError("An embedding needs at least two cells, and a chosen gene with counts.")
    if n_comps is None:
        return max(min(default, n_cells - 1, n_genes - 1), 1)
    if as_count(n_comps, "n_comps") > most:
        raise InputError(
            f"`n_comps` is {n_comps}, but {n_cells:,} cells and {n_genes:,} usable genes have at "
            f"most {most:,} components. Ask for fewer."
        )
    return int(n_comps)


def with_fixed_signs(loadings: np.ndarray) -> np.ndarray:
    """Columns flipped so that each one's largest entry is positive."""
    largest = loadings[np.abs(loadings).argmax(axis=0), np.arange(loadings.shape[1])]
    return loadings * np.where(largest < 0, -1, 1)


# A vector has converged when its residual is this share of its eigenvalue...
TOLERANCE, LOOSE_TOLERANCE = 1e-5, 0.05
# ...or of the largest one, where products in float32 can do no better.
ROUNDING = 2e-7
EXTRA_VECTORS = 14
# The basis restarts from the best vectors when it has this many times the wanted number.
BASIS_FACTOR, SMALLEST_BASIS = 12, 400
MOST_STEPS = 500
# Longer vectors, as of peaks, are kept in float32.
LONGEST_IN_FLOAT64 = 50_000


@single_threaded_blas()  # so that rounding does not depend on the number of threads
def leading_by_passes(
    device: Device,
    multiply: Callable[[Array], Array],
    size: int,
    n_wanted: int,
    rng: np.random.Generator,
    n_steps: int | None = None,
    tolerance: float = TOLERANCE,
) -> tuple[np.ndarray, np.ndarray]:
    """A positive semi-definite matrix's largest eigenvalues, descending, and their vectors.

    It uses block Lanczos, since `multiply` costs a pass over the counts. `n_steps` stops it early.
    """
    block_size = min(n_wanted + EXTRA_VECTORS, size)
    most = max(BASIS_FACTOR * n_wanted, SMALLEST_BASIS)
    real = np.float64 if size <= LONGEST_IN_FLOAT64 else np.float32
    # Vectors are rows, so that the basis takes memory only as it grows.
    room, projected = device.xp.empty((min(most + block_size, size), size), real), np.empty((0, 0))
    start = device.asarray(rng.standard_normal((size, block_size)).T, real)
    block = _orthonormal(device, start, _gram(device, start), room[:0])
    for n_done in range(1, MOST_STEPS):
        basis = room[: (first := len(projected)) + len(block)]
        basis[first:] = block
        image = device.asarray(multiply(device.asarray(block.T)).T, real)
        new_rows = image @ basis.T
        projected = np.pad(projected, (0, len(block)))
        projected[first:] = device.to_host(new_rows)
        values, rotation = _cpu.leading_by_reduction(projected, 3 * block_size)

        # Only the last block's image leaves the basis, so what is left of it gives the residuals.
        image -= new_rows @ basis
        last, wanted = rotation[first:, :n_wanted], values[:n_wanted]
        squares = (last * ((gram := _gram(device, image)) @ last)).sum(axis=0)
        converged = (squares <= (tolerance * wanted + ROUNDING * values[0]) ** 2).all()
        is_done = converged or n_done == n_steps
        if is_done or not len(block := _orthonormal(device, image, gram, basis)):
            best = device.asarray(rotation[:, :n_wanted].T, real) @ basis
            return wanted, device.to_host(best).T.astype(np.float64, order="C")
        if len(basis) >= most:
            room[: len(values)] = device.asarray(rotation.T, real) @ basis
            projected = np.diag(values)
    raise ConvergenceError("The principal components did not converge. Choose fewer genes.")


def _orthonormal(device: Device, block: Array, gram: np.ndarray, basis: Array) -> Array:
    """Orthonormal rows that span a block which is orthogonal to the basis, but for rounding.

    Directions that only rounding has made are dropped. A QR would take ten times as long.
    """

    def whitened(rows: Array, gram: np.ndarray, least: float) -> Array:
        squares, directions = np.linalg.eigh(gram)
        kept = squares > least
        return device.asarray((directions[:, kept] / np.sqrt(squares[kept])).T, rows.dtype) @ rows

    block = whitened(block, gram, 1e-14 * gram.trace())
    block -= (block @ basis.T) @ basis
    return whitened(block, device.to_host(block @ block.T), 0.25)


def _gram(device: Device, rows: Array) -> np.ndarray:
    wide = rows.astype(np.float64, copy=False)
    return device.to_host(wide @ wide.T)


def scatter_matrix(
    view: View, split: Split, weights: np.ndarray, cells: np.ndarray | None = None
) -> tuple[Array, Array]:
    """The weighted mean, and the weighted sum of the products of the deviations from it.

    Both are in float64 on the device, and in the split's order. They are of all cells, or these.
    """
    xp, width, total = view.device.xp, view.shape[1], float(weights[cells].sum())
    coefficients = np.zeros((1, 1, width)) if split.coefficients is None else split.coefficients
    at_nodes = view.device.asarray(coefficients)
    cells = None if cells is None or len(cells) == len(weights) else np.sort(cells)
    (n_batches, n_terms), basis = at_nodes.shape[:2], split.basis
    is_weighted = bool((weights != 1).any())

    def add_up(chunk: Chunk, roots: Array) -> Array:
        device, n_rows = chunk.rows.device, len(roots)
        terms, batches = device.xp.ones((n_rows, 1)), device.xp.zeros(n_rows, np.int32)
        if basis is not None:
            terms, batches = basis(device.xp, *chunk.per_cell)
        terms = terms * roots[:, None]
        if n_batches > 1:
            order = device.xp.argsort(batches, kind="stable")
            chunk, terms, batches = chunk[order], terms[order], batches[order]
        parts = ((chunk[p], terms[p], batches[p]) for p in slices_of(n_rows, ROWS_PER_SUM))
        return reduce(iadd, (_gram_and_cross(*part, n_batches, is_weighted) for part in parts))

    sums = replace(view, transform=split.sparse).sum(add_up, np.sqrt(weights), cells=cells)
    cross = sums[width:].astype(np.float64).reshape(n_batches, n_terms, -1)
    with_s, with_basis = cross[:, :, :width], cross[:, :, width:]
    with_z = with_basis @ at_nodes
    mean = (with_s[:, -1] + with_z[:, -1]).sum(axis=0) / total
    # Half of the symmetric S'S + Z'S + S'Z + Z'Z - n mean mean'.
    half = xp.tril(sums[:width, :width]).astype(np.float64)
    half[xp.arange(width), xp.arange(width)] *= 0.5
    left = xp.concatenate([at_nodes.reshape(-1, width), mean[None]])
    right = xp.concatenate([(with_s + with_z / 2).reshape(-1, width), -total / 2 * mean[None]])
    del sums, cross, with_s, with_basis
    half += left.T @ right
    return mean, half + half.T


@single_threaded_blas()  # once, and not for each of the many small tasks
def _gram_and_cross(
    chunk: Chunk, terms: Array, batches: Array, n_batches: int, is_weighted: bool
) -> Array:
    """S'S, in its lower triangle, and below it for each batch, terms' [S, terms].

    The rows are in batch order. Their last term is the root of their weight.
    """
    device, width, n_terms = chunk.rows.device, chunk.transform.width, terms.shape[1]
    sums = device.xp.zeros((width + n_batches * n_terms, width + n_terms), np.float32)
    kernels, roots = device.kernels(_cpu, _cuda), terms[:, -1:].astype(np.float32)
    gram = kernels.Gram(device, width)

    def put(task: tuple[int, slice]) -> list[tuple[slice, Array, Array]]:
        slot, part = task
        tile = chunk[part].tile()
        if is_weighted:
            tile *= roots[part]
        gram.put(slot, tile)
        return kernels.batch_products(device, terms[part], tile, batches[part], n_batches)

    tiles = slices_of(len(terms), gram.tile_height)
    for slab in slices_of(len(tiles), gram.n_slots):
        for places, with_s, with_basis in chain(*device.map(put, enumerate(tiles[slab]))):
            target = sums[width:][places]
            target[:, :width] += with_s
            target[:, width:] += with_basis
        gram.add(len(tiles[slab]))
    gram.write(sums[:width, :width])
    return sums


def with_split(view: View) -> tuple[View, Split]:
    """The view, with what further arrays the split needs for its cells; and the split.

    Where the transform does not know its split, a sample of the cells tells which columns are
    sparse. That affects speed and rounding alone.
    """
    transform, cells = view.transform, spread_cells(view.shape[0])
    if split := transform.split(view.per_cell):
        return view, split
    if isinstance(transform, Affine):
        inner = View(view.matrix, transform.inner, view.per_cell[:-2])
        # A limit applies to the sum of both parts, which the sparse one cannot see.
        if np.isinf(transform.limits).all() and (split := transform.inner.split(inner.per_cell)):
            return _over_split(view, transform, split)
        shares = (inner.sample(cells) != 0).mean(axis=0)
        order = np.argsort(-shares, kind="stable")
        # In a column with few zeros, the two parts would cancel in float32.
        is_split = shares[order] < 0.5
        sparse = replace(transform.taking(order), n_split=int(is_split.sum()))
        coefficients = sparse.coefficients * sparse.scales[:, None] * is_split
        return view, Split(sparse, order, coefficients, _own_terms)
    # Where most cells have one value, as zeros have after scaling, that is the median.
    sample = view.sample(cells)
    medians = np.partition(sample, len(sample) // 2, axis=0)[len(sample) // 2]
    order = np.argsort((sample == medians).sum(axis=0), kind="stable")
    offsets = medians[None, None, order].astype(np.float64)
    sparse_part = shifted(view.taking(order), -offsets)
    return sparse_part, Split(sparse_part.transform, order, offsets, _own_terms)


def _over_split(view: View, outer: Affine, inner: Split) -> tuple[View, Split]:
    """The shifts join the low-rank part, whose batches are the pairs of batch and group in use."""
    *own, terms, groups = view.per_cell
    assert inner.basis is not None
    assert inner.coefficients is not None
    parts = slices_of(view.shape[0], CELLS_PER_BASIS)
    batches = [inner.basis(np, *(each[part] for each in own))[1] for part in parts]
    codes = np.concatenate(batches).astype(np.int64) * len(outer.scales) + groups
    pairs, codes = np.unique(codes, return_inverse=True)
    batch, group = np.divmod(pairs, len(outer.scales))

    outer, low_rank = outer.taking(inner.order), inner.coefficients[batch]
    shifts, scales, limits = outer.coefficients[group], outer.scales[group], outer.limits[group]
    coefficients = np.concatenate([low_rank[:, :-1], shifts], axis=1)
    coefficients[:, -1] += low_rank[:, -1]
    sparse = Affine(inner.sparse, shifts, scales, limits, n_split=outer.width)
    basis = partial(_both_terms, inner.basis)
    split = Split(sparse, inner.order, coefficients * scales[:, None], basis)
    return View(view.matrix, sparse, (*own, terms, codes.astype(np.int32))), split


def _both_terms(inner: Callable[..., Any], xp: Any, *per_cell: Array) -> tuple[Array, Array]:
    *own, terms, pairs = per_cell
    return xp.concatenate([inner(xp, *own)[0][:, :-1], terms], axis=1), pairs


def _own_terms(xp: Any, *per_cell: Array) -> tuple[Array, Array]:
    return per_cell[-2], per_cell[-1]
