"""GLM-PCA's model: its likelihood on tiles, its design and dispersion, and the record of a fit.

The loss is the negative log-likelihood, less the terms without a mean:
    Poisson             mean - y log(mean)
    negative binomial   theta log(1 + mean / theta) + y log(1 + theta / mean)
The residual is minus its derivative by log(mean), and the weight is the Fisher information.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from gpunorm.base.errors import InputError, listed, warn
from gpunorm.base.options import Labels, on_host
from gpunorm.device import Array, Device, slices_of, sum_over
from gpunorm.device.cuda import product
from gpunorm.embeddings.glmpca import _cpu, _cuda
from gpunorm.matrix import RowMatrix, Rows
from gpunorm.matrix.scaling import fill_as_stored
from gpunorm.stats.moments import in_batch_order

# A tile holds counts, log means and residuals, as float32.
BYTES_PER_ENTRY = 12
# With fewer rows, the products run below speed and a tile's results outweigh its work.
FEWEST_ROWS = 384
# Tiles take unequal times, which even out before the threads wait for one another.
TILES_PER_THREAD = 12
# Smaller tiles gain nothing from rough products.
FEWEST_ROUGH_ENTRIES = 1 << 22
# Rounding the information of a larger count would drown that of small ones, and stall the fit.
LARGEST_ROUGH_COUNT = 4096

# A covariate is dropped when its own part is below these shares of its spread and its magnitude.
RANK_TOLERANCE, ROUNDING = 1e-6, 1e-9
# The log size of a cell of size 0, at which its means vanish.
NO_SIZE = -200.0

FIRST_THETA, SMALLEST_THETA, LARGEST_THETA = 10.0, 1e-2, 1e5
# The distance, in log theta, at which neighbours are tried.
WIDEST_REACH, NARROWEST_REACH = 1.5, 0.01
REACH_FROM_SAMPLE, SHARED_REACH_FROM_SAMPLE = 0.7, 0.1
# A sample's thetas are lowered until the variance exceeds the Poisson's by this share.
LEAST_EXCESS = 0.02

# Step lengths are multiples of Newton's.
FIRST_LENGTHS, LONGEST, SWING = (1.0, 1.3, 1.4), 1.7, 0.6
_triangle: Any = partial(np.linalg.qr, mode="r")


@dataclass(frozen=True)
class Genes:
    """The genes' side of the model. Its arrays are on the device."""

    #: For each gene of the matrix, its row below or -1.
    columns: Array
    #: Chosen genes x (an intercept for each batch, covariates, components), float32.
    parameters: Array
    n_batches: int
    n_comps: int
    #: One a chosen gene, float32; empty for the Poisson.
    thetas: Array

    def __len__(self) -> int:
        return len(self.parameters)

    @property
    def loadings(self) -> Array:
        return self.parameters[:, self.parameters.shape[1] - self.n_comps :]

    def moved(self, transfer: Callable[[Array], Array]) -> "Genes":
        columns, parameters, thetas = map(transfer, (self.columns, self.parameters, self.thetas))
        return replace(self, columns=columns, parameters=parameters, thetas=thetas)

    def only(self, device: Device, picked: Array, parameters: Array) -> "Genes":
        """Some of the genes, with other parameters."""
        places = device.xp.full(len(self) + 1, -1, np.int32)
        places[picked] = device.xp.arange(len(picked), dtype=np.int32)
        thetas = self.thetas[picked] if self.thetas.size else self.thetas
        return replace(self, columns=places[self.columns], parameters=parameters, thetas=thetas)

    def side(self, device: Device) -> Array:
        """Genes x terms, such that log(mean) = terms @ side.T + the intercepts."""
        slopes = self.parameters[:, self.n_batches :]
        side = device.xp.zeros((len(self), slopes.shape[1] + 2), np.float32)
        side[:, 0], side[:, 2:] = 1, slopes
        return side

    def intercepts(self, device: Device) -> Array:
        """The intercepts, as batches x genes."""
        return device.asarray(self.parameters[:, : self.n_batches].T)


@dataclass(frozen=True)
class Cells:
    """The cells' side of the model."""

    #: Cells x (log size, 1, covariates, components), float32 on the device. A cell of size 0 has
    #: no means to speak of, and zeros from its second term on.
    terms: Array
    batches: np.ndarray


@dataclass(frozen=True)
class Evaluation:
    row_losses: Array
    column_losses: Array
    residuals: Array
    weights: Array


@dataclass(frozen=True)
class Tile:
    """The dense counts of some cells, in the order of their batches, and the genes' side."""

    device: Device
    #: The cells' row numbers in the chunk, and their batches.
    places: Array
    codes: Array
    counts: Array
    side: Array
    intercepts: Array
    thetas: Array
    #: Space for two arrays like the counts.
    room: Array
    #: On the host: the batches that are present, and their offsets among the rows.
    batches: np.ndarray
    offsets: np.ndarray

    @cached_property
    def rough(self) -> bool:
        """Whether information matrices may be rounded. They steer the steps, but the gradients
        and losses alone decide where the fit ends."""
        is_large = self.counts.size >= FEWEST_ROUGH_ENTRIES
        return is_large and float(self.counts.max()) <= LARGEST_ROUGH_COUNT  # synchronizes

    def evaluate(self, terms: Array, *, derivatives: bool = False) -> Evaluation:
        """The losses at these terms. Residuals and weights last until the next evaluation."""
        log_means, residuals = (self.room[index, : len(terms)] for index in range(2))
        product(self.device, terms, self.side.T, log_means)
        likelihood_terms = self.device.kernels(_cpu, _cuda).likelihood_terms
        by_row, by_column = likelihood_terms(self, log_means, derivatives, residuals)
        return Evaluation(by_row, by_column, residuals, log_means)

    def constants(self) -> Array:
        """For each gene: the loss at means equal to the counts, and the normalizer, which is the
        part of the negative log-likelihood that has theta but no mean."""
        return self.device.kernels(_cpu, _cuda).constant_terms(self)

    def only(self, picked: Array) -> "Tile":
        """Some of the cells, as a tile that cannot be summed by batch."""
        if len(picked) == len(self.counts):
            return self
        arrays = {name: getattr(self, name)[picked] for name in ("places", "codes", "counts")}
        return replace(self, **arrays, offsets=self.offsets[:0])


def sum_over_tiles(
    function: Callable[[Tile], Any], genes: Genes, rows: Rows, batches: Array
) -> Any:
    """Add up a function's results over the tiles of a chunk."""
    device, width = rows.device, len(genes)
    n_pairs = (genes.parameters.shape[1] - genes.n_batches + 2) ** 2 // 2
    most = max(device.tile_bytes() // (BYTES_PER_ENTRY * (width + n_pairs)), FEWEST_ROWS)
    order, offsets = in_batch_order(device, batches, genes.n_batches)
    order = device.xp.arange(len(rows))[order]
    of_genes = genes.side(device), genes.intercepts(device), genes.thetas

    def on_tile(part: slice) -> Any:
        places, inside = order[part], np.clip(offsets, part.start, part.stop) - part.start
        present = np.flatnonzero(np.diff(inside))
        runs = present, np.append(inside[present], len(places))
        # In one piece, which malloc keeps for the next tile; three it would return to the system.
        block = device.xp.empty((3, len(places), width), np.float32)
        fill_as_stored(rows[places], genes.columns, block[0])
        tile = Tile(device, places, batches[places], block[0], *of_genes, block[1:], *runs)
        return function(tile)

    return sum_over(device, on_tile, slices_of(len(rows), most), TILES_PER_THREAD)


def sum_over_cells(
    function: Callable[[Tile, Array], Array], counts: RowMatrix, genes: Genes, cells: Cells
) -> Array:
    """Add up `function(tile, its cells' terms)` in one pass over the counts."""

    def on_chunk(rows: Rows, terms: Array, batches: Array) -> Array:
        return sum_over_tiles(lambda tile: function(tile, terms[tile.places]), genes, rows, batches)

    return counts.sum(on_chunk, cells.terms, cells.batches)


@dataclass(frozen=True)
class BatchSums:
    """Tables that are yet to be added up, each for the ascending batches beside it.

    Adding them one by one would copy the rows of all batches for the sake of a tile's few.
    """

    device: Device
    pieces: list[tuple[np.ndarray, tuple[Array, ...]]]

    def __add__(self, other: "BatchSums") -> "BatchSums":
        both = BatchSums(self.device, self.pieces + other.pieces)
        n_rows = sum(len(own) for own, _ in both.pieces)
        return both if n_rows < 2 * len(both.batches()) else both.added_up()

    def added_up(self) -> "BatchSums":
        return BatchSums(self.device, [(self.batches(), self.tables())])

    def batches(self) -> np.ndarray:
        return np.unique(np.concatenate([own for own, _ in self.pieces]))

    def tables(self) -> tuple[Array, ...]:
        device, batches, first = self.device, self.batches(), self.pieces[0][1]
        if len(self.pieces) == 1:
            return first
        sums = tuple(device.xp.zeros((len(batches), *t.shape[1:]), t.dtype) for t in first)
        for own, piece in self.pieces:
            places = np.searchsorted(batches, own)
            is_run = places[-1] - places[0] < len(places)
            rows = slice(int(places[0]), int(places[-1]) + 1) if is_run else device.asarray(places)
            for total, table in zip(sums, piece, strict=True):
                total[rows] += table
        return sums


@dataclass(frozen=True)
class Design:
    """The batches and covariates, which are fitted as `(covariates - means[batch]) @ whitening`."""

    batch_names: np.ndarray
    covariate_names: list[str]
    means: np.ndarray
    whitening: np.ndarray

    def matched(self, covariates: Any, n_cells: int) -> np.ndarray:
        """New cells' covariates in the fit's order: by name where both sides have names."""
        values, names = as_covariates(covariates, n_cells)
        wanted, unnamed = self.covariate_names, [str(n) for n in range(len(self.covariate_names))]
        if len(names) == len(wanted) and (names == wanted or unnamed in (names, wanted)):
            return values
        if sorted(names) != sorted(set(wanted)):
            raise InputError(f"`covariates` must be those of the fit: {listed(wanted)}.")
        return values[:, [names.index(name) for name in wanted]]

    def known_terms(
        self, sizes: np.ndarray, batches: np.ndarray, covariates: np.ndarray
    ) -> np.ndarray:
        """Cells x (log size, 1, fitted covariates)."""
        live = sizes > 0
        log_sizes = np.where(live, np.log(np.where(live, sizes, 1)), NO_SIZE)
        fitted = (covariates - self.means[batches]) @ self.whitening * live[:, None]
        return np.column_stack([log_sizes, live, fitted])


def as_covariates(covariates: Any, n_cells: int) -> tuple[np.ndarray, list[str]]:
    """Cells x covariates, and their names."""
    if covariates is None:
        return np.empty((n_cells, 0)), []
    names = getattr(covariates, "columns", None)
    try:
        values = on_host(covariates).astype(np.float64)
    except (TypeError, ValueError):
        raise InputError(
            "`covariates` must be numbers. Pass a label as `batch`, or as columns of 0 and 1."
        ) from None
    values = values[:, None] if values.ndim == 1 else values
    if values.ndim != 2 or len(values) != n_cells:
        raise InputError(
            f"`covariates` has shape {values.shape}, but must have a row for each of the "
            f"{n_cells:,} cells."
        )
    names = [str(name) for name in (range(values.shape[1]) if names is None else names)]
    if unusable := [names[column] for column in np.flatnonzero(~np.isfinite(values).all(axis=0))]:
        raise InputError(
            f"These covariates have missing or infinite values: {listed(unusable)}. Fill them, or "
            "drop those cells."
        )
    return values, names


def make_design(
    sizes: np.ndarray, batches: Labels, covariates: np.ndarray, names: list[str]
) -> Design:
    """Centre the covariates in each batch and whiten them. Name and drop those that add nothing."""
    codes, values = batches.codes[sizes > 0], covariates[sizes > 0]
    means = np.zeros((len(batches.names), len(names)))
    np.add.at(means, codes, values)
    means /= np.maximum(np.bincount(codes, minlength=len(means)), 1)[:, None]
    centred = values - means[codes]

    negligible = RANK_TOLERANCE * values.std(axis=0) + ROUNDING * np.abs(values).max(axis=0)
    reduced, kept = _triangle(centred / np.sqrt(len(values))), list[int]()
    for column in range(len(names)):
        triangle = _triangle(reduced[:, [*kept, column]])
        if len(triangle) > len(kept) and abs(triangle[-1, -1]) > negligible[column]:
            kept.append(column)
    if dropped := [name for column, name in enumerate(names) if column not in kept]:
        warn(
            "These covariates are constant, or follow from the batches and the earlier covariates, "
            f"and get coefficients of 0: {listed(dropped)}."
        )
    whitening = np.zeros((len(names), len(kept)))
    if kept:
        whitening[kept] = np.linalg.inv(_triangle(reduced[:, kept]))
    return Design(batches.names, names, means, whitening)


def first_thetas(theta: Any, chosen: np.ndarray, n_genes: int) -> np.ndarray:
    """Each chosen gene's theta: the given one, or a first guess where it is to be estimated."""
    if theta is None:  # the Poisson has none
        return np.empty(0, np.float32)
    if isinstance(theta, str) and theta in ("shared", "per_gene"):
        return np.full(len(chosen), FIRST_THETA, np.float32)
    given = np.asarray(theta)
    if given.shape == (n_genes,):
        given = given[chosen]
    usable = given.dtype.kind in "iuf" and given.shape in [(), chosen.shape] and (given > 0).all()
    if not usable or not (given < 1e20).all():
        raise InputError(
            '`theta` must be "shared" or "per_gene" to estimate it, or a finite positive number, '
            f"or one such number for each of the {n_genes:,} genes."
        )
    return np.full(len(chosen), given, np.float32)


@dataclass(frozen=True)
class ThetaSearch:
    """Estimates theta between sweeps. A step keeps the likeliest of it and two neighbours."""

    shared: bool
    reach: np.ndarray | float = WIDEST_REACH

    def resumed(
        self, device: Device, genes: Genes, means: np.ndarray
    ) -> tuple["ThetaSearch", Genes]:
        """Carries a sample's search over to more cells. `means` are the genes' mean counts."""
        if self.shared:
            return replace(self, reach=SHARED_REACH_FROM_SAMPLE), genes
        # A few cells can take theta to where the likelihood is too flat to lead it back.
        ceilings = device.asarray(np.maximum(means / LEAST_EXCESS, FIRST_THETA), np.float32)
        lowered = replace(genes, thetas=device.xp.minimum(genes.thetas, ceilings))
        return replace(self, reach=REACH_FROM_SAMPLE), lowered

    def step(
        self, counts: RowMatrix, genes: Genes, cells: Cells
    ) -> tuple["ThetaSearch", Genes, np.ndarray]:
        """The search and the genes after one pass, and each gene's loss, saturated loss and
        normalizer at its new theta."""
        device = counts.device
        factors = np.exp(np.array([[0], [-1], [1]]) * self.reach)
        candidates = np.clip(device.to_host(genes.thetas) * factors, SMALLEST_THETA, LARGEST_THETA)
        on_device = device.asarray(candidates, np.float32)

        def at_candidates(tile: Tile, terms: Array) -> Array:
            xp, tiles = tile.device.xp, [replace(tile, thetas=on_device[k]) for k in range(3)]
            parts = [[t.evaluate(terms).column_losses[None], t.constants()] for t in tiles]
            return xp.stack([xp.concatenate(each) for each in parts])

        sums = device.to_host(sum_over_cells(at_candidates, counts, genes, cells))
        misfit = sums[:, 0] + sums[:, 2]
        best = (misfit.sum(axis=1, keepdims=True) if self.shared else misfit).argmin(axis=0)
        reach = np.clip(self.reach * np.where(best == 0, 0.4, 1.3), NARROWEST_REACH, WIDEST_REACH)
        gene = np.arange(len(genes))
        moved = replace(genes, thetas=device.asarray(candidates[best, gene], np.float32))
        return replace(self, reach=reach), moved, sums[best, :, gene].T


@dataclass(frozen=True)
class Task:
    """What stays the same over the sweeps of a fit."""

    penalty: float
    max_iter: int
    tol: float
    #: Where theta is estimated, how its search begins.
    search: ThetaSearch | None
    #: For many cells, whose information matrices are approximated: each gene's mean count.
    means: np.ndarray | None


@dataclass(frozen=True)
class State:
    genes: Genes
    cells: Cells
    #: The components' singular values.
    strengths: np.ndarray


@dataclass
class History:
    """The record of a fit, and what follows from it: when to stop, and how far to step."""

    max_iter: int
    tol: float
    last: State = field(init=False)
    deviances: list[float] = field(default_factory=list)
    objectives: list[float] = field(default_factory=list)
    converged: bool = False
    _slope: float = 0.0
    _shrinkage: float = 0.0

    @property
    def finished(self) -> bool:
        return self.converged or len(self.objectives) == self.max_iter

    def record(self, state: State, deviance: float, objective: float) -> None:
        if self.objectives:
            gain = self.objectives[-1] - objective
            self.converged = bool(gain <= self._least_gain)
            if gain < 0:  # no step goes uphill, so float32's rounding has outgrown the gains
                return
        self.last = state
        self.deviances.append(deviance)
        self.objectives.append(objective)

    def note_slope(self, slope: float) -> None:
        """Notes the slope of the genes' step, which foretells how the sweep's gain will compare."""
        slope = max(slope, 0.0)
        self._shrinkage, self._slope = slope / self._slope if self._slope > 0 else 0.0, slope

    def next_length(self) -> float:
        """The length of the steps in the sweep after the one under way.

        Overshooting speeds up the alternation, as in successive over-relaxation, but leaves a swing
        that shrinks by (length - 1)^2 a sweep. That should be a little faster than gains shrink.
        """
        if (following := len(self.objectives) + 1) < len(FIRST_LENGTHS):
            return FIRST_LENGTHS[following]
        return min(1 + math.sqrt(SWING * self._shrinkage), LONGEST)

    def will_go_on(self) -> bool:
        """Whether the sweep under way is unlikely to be the last."""
        if not 2 <= len(self.objectives) < self.max_iter - 1:
            return False
        expected = (self.objectives[-2] - self.objectives[-1]) * min(self._shrinkage, 0.9)
        return expected > self._least_gain

    def has_just_begun(self) -> bool:
        """Whether the sweep under way is the first, or a second whose genes alone gain enough."""
        if len(self.objectives) >= min(2, self.max_iter - 1):
            return False
        return not self.objectives or self._slope > self._least_gain

    @property
    def _least_gain(self) -> float:
        return self.tol * max(self.objectives[-1], 1)
