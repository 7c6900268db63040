"""A sweep's steps of Fisher scoring: one for every cell, and then one for every gene."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain, repeat
from typing import NamedTuple

import numpy as np

from gpunorm.device import Array, Device
from gpunorm.device.cuda import product
from gpunorm.embeddings.glmpca import _cpu, _cuda
from gpunorm.embeddings.glmpca.model import (
    BatchSums,
    Cells,
    Evaluation,
    Genes,
    Task,
    Tile,
    sum_over_cells,
    sum_over_tiles,
)
from gpunorm.matrix import RowMatrix, Rows
from gpunorm.stats.pca.components import with_fixed_signs

# No step changes a log mean by more than this.
LONGEST_STEP = 10.0
# The genes that are pooled have this share of the importance between them.
POOLED_SHARE = 0.08
# With fewer genes to pool, or fewer components, picking out the others costs what it saves.
LEAST_POOLED_SHARE, FEWEST_COMPONENTS = 0.25, 12


def step_cells(
    counts: RowMatrix, genes: Genes, cells: Cells, task: Task, length: float, with_information: bool
) -> tuple[Cells, "GeneSums"]:
    """The cells after one step each, and the sums over them that the genes' step needs."""
    penalty, pool = task.penalty, Pool.of(counts.device, genes, task.means)

    def on_chunk(rows: Rows, terms: Array, batches: Array) -> tuple[Array, GeneSums]:
        moved, scoring = terms.copy(), CellScoring.of(rows.device, genes, penalty, length, pool)

        def on_tile(tile: Tile) -> GeneSums:
            step = scoring.step(tile, terms[tile.places])
            moved[tile.places] = step.terms
            there = step.there or tile.evaluate(step.terms, derivatives=True)
            return gene_sums(tile, step.terms, there, step.earlier_losses, with_information)

        return moved, sum_over_tiles(on_tile, genes, rows, batches)

    parts, total = counts.map_and_sum(on_chunk, cells.terms, cells.batches)
    total.of_batches = total.of_batches.added_up()
    return replace(cells, terms=counts.device.xp.concatenate(parts)), total


@dataclass(frozen=True)
class Pool:
    """The genes that tell a cell least, as one: a cell's weights are taken to be in proportion to
    the average cell's. That bends the steps a little, and leaves the optimum where it is."""

    #: The genes that are not pooled.
    apart: Array
    #: For each gene, what its weight adds to the pool's, and what share of that it has on average.
    parts: Array
    shares: Array

    @classmethod
    def of(
        cls, device: Device, genes: Genes, means: np.ndarray | None, share: float = POOLED_SHARE
    ) -> "Pool | None":
        """The pool, if it is worth having. Without the genes' mean counts, `means`, it is not."""
        if means is None or genes.n_comps < FEWEST_COMPONENTS:
            return None
        loadings = device.to_host(genes.loadings).astype(np.float64)
        weights = means / (1 + means / device.to_host(genes.thetas)) if genes.thetas.size else means
        average = (loadings.T * weights) @ loadings
        average += np.diag(RELATIVE_DAMPING * average.diagonal() + DAMPING)
        leverages = (loadings @ np.linalg.inv(average) * loadings).sum(axis=1)
        # Large loadings make a gene's weight differ between cells, as a rare type's markers do.
        importance = weights * leverages * np.linalg.norm(loadings, axis=1)
        order = np.argsort(importance, kind="stable")
        n_pooled = np.searchsorted(np.cumsum(importance[order]), share * importance.sum())
        apart = np.sort(order[n_pooled:])
        leverages[apart], shares = 0, weights.copy()
        if n_pooled < LEAST_POOLED_SHARE * len(order) or (total := weights @ leverages) < DAMPING:
            return None
        shares[apart] = 0
        narrow = (device.asarray(each[:, None], np.float32) for each in (leverages / total, shares))
        return cls(device.asarray(apart), *narrow)


@dataclass(frozen=True)
class Step:
    terms: Array
    #: How far each cell's objective fell.
    gains: Array
    #: Each gene's loss before the step.
    earlier_losses: Array
    #: The losses and derivatives at the new terms; None unless every cell took its whole step.
    there: Evaluation | None


@dataclass(frozen=True)
class CellScoring:
    """Steps the cells' components, while the genes stay as they are."""

    loadings: Array
    #: Each gene's packed outer product of its loadings; a pool's comes last.
    pairs: Array
    pool: Pool | None
    largest_half_square: Array
    penalty: float
    #: The length of a step, as a multiple of Newton's.
    length: float

    @classmethod
    def of(
        cls, device: Device, genes: Genes, penalty: float, length: float, pool: Pool | None = None
    ) -> "CellScoring":
        pairs = pair_products(device, device.asarray(genes.loadings.T))
        if pool is not None:
            parts = [pairs.take(pool.apart, axis=1), product(device, pairs, pool.shares)]
            pairs = device.xp.concatenate(parts, axis=1)
        loadings = device.asarray(genes.loadings)
        return cls(loadings, pairs, pool, half_squares(loadings).max(), penalty, length)

    def step(self, tile: Tile, terms: Array) -> Step:
        device, n_comps, penalty = tile.device, self.loadings.shape[1], self.penalty
        known, components = terms[:, :-n_comps], terms[:, -n_comps:]
        at_start = tile.evaluate(terms, derivatives=True)
        gradients = (product(device, at_start.residuals, self.loadings) - penalty * components).T
        information = self._information(tile, at_start.weights)
        values = at_start.row_losses + penalty * half_squares(components)
        steps = newton_steps(device, information, gradients, np.full(n_comps, penalty))
        # A cell of size 0 stays at the origin.
        steps = self._within_reach(device, steps * known[:, 1])
        trials: list[Evaluation] = []

        def objective(picked: Array, trial: Array) -> Array:
            moved = device.xp.concatenate([known[picked], trial], axis=1)
            trials.append(tile.only(picked).evaluate(moved, derivatives=not trials))
            return trials[-1].row_losses + penalty * half_squares(trial)

        slopes = (steps * gradients).sum(axis=0)
        components, lowered, whole = descend(
            device, objective, components, values, steps.T, slopes, self.length
        )
        moved = device.xp.concatenate([known, components], axis=1)
        return Step(moved, values - lowered, at_start.column_losses, trials[0] if whole else None)

    def settle(self, tile: Tile, terms: Array, smallest_gain: float, most_steps: int) -> int:
        """Step the tile's rows of `terms` until they stop gaining. Returns how many still do."""
        for _ in range(most_steps):
            step = self.step(tile, terms[tile.places])
            terms[tile.places] = step.terms
            tile = tile.only(tile.device.xp.flatnonzero(step.gains > smallest_gain))
            if len(tile.places) == 0:
                break
        return len(tile.places)

    def _information(self, tile: Tile, weights: Array) -> Array:
        """The cells' packed information matrices, with a column for each cell."""
        device, pool = tile.device, self.pool
        if pool is not None:
            parts = [weights.take(pool.apart, axis=1), product(device, weights, pool.parts)]
            weights = device.xp.concatenate(parts, axis=1)
        return product(device, self.pairs, weights.T, rough=tile.rough)

    def _within_reach(self, device: Device, steps: Array) -> Array:
        """Shorten steps that would change a log mean by more than LONGEST_STEP.

        Far beyond its optimum the negative binomial's loss is flat enough to accept a wild step,
        from which Fisher scoring then takes thousands to return.
        """
        xp, reach = device.xp, LONGEST_STEP / self.length
        far = xp.flatnonzero(half_squares(steps.T) * self.largest_half_square > reach**2 / 4)
        if len(far):  # selecting them has synchronized
            longest = abs(self.loadings @ steps[:, far]).max(axis=0)
            steps[:, far] = steps[:, far] * (reach / xp.maximum(longest, reach))
        return steps


# The genes' step, and the balancing of the model that follows it.

# A component that the penalty has removed keeps this strength, so that its direction is defined.
WEAKEST = 1e-12
# The covariates are orthonormal over all cells, but need not be over a sample.
COLLINEAR = 1e-6
# The genes' information is found afresh when the average gene's log means have moved this far, or
# when balancing has rescaled a component by this factor, which the penalty does not follow.
MOST_DRIFT, MOST_RESCALING = 0.1, 1.25
#: Gives each gene's loss under these parameters.
Losses = Callable[[Genes], Array]


class Tables(NamedTuple):
    """Sums over the cells of each batch, with a row for each."""

    #: The gradients of the batch's intercepts.
    gradients: Array
    #: Batches x (1, terms) x genes: the intercepts' information with those, in float32.
    information: Array
    #: The sums of (1, terms).
    totals: Array


@dataclass
class GeneSums:
    """Sums over cells. The terms are the covariates and components; genes run along the columns."""

    #: The genes' losses before the cells' step. All else is from after it.
    earlier_losses: Array
    losses: Array
    gradients: Array
    #: The packed information. Unless asked for, it is empty, and the batches' has no terms.
    information: Array
    #: The products of the terms with one another.
    moments: Array
    of_batches: BatchSums

    @property
    def tables(self) -> Tables:
        return Tables(*self.of_batches.tables())

    def __iadd__(self, other: "GeneSums") -> "GeneSums":
        for name, own in vars(self).items():
            own += getattr(other, name)  # in place, but for `of_batches`
            setattr(self, name, own)
        return self

    def __add__(self, other: "GeneSums") -> "GeneSums":
        return GeneSums(*(own + getattr(other, name) for name, own in vars(self).items()))


def gene_sums(
    tile: Tile, terms: Array, now: Evaluation, earlier_losses: Array, with_information: bool
) -> GeneSums:
    """One tile's part of the sums that the genes' step needs."""
    device, design = tile.device, tile.device.asarray(terms[:, 1:].T)
    gradients = product(device, now.residuals.T, design[1:].T).T.astype(np.float64, order="C")
    if with_information:
        pairs, crossed = pair_products(device, design[1:]), design
    else:
        pairs, crossed = design[:0], design[:1]
    information = product(device, pairs, now.weights, rough=tile.rough)
    batch_sums = device.kernels(_cpu, _cuda).batch_sums
    own_gradients, cross = batch_sums(device, now.residuals, now.weights, crossed, tile.offsets)
    wide = design.astype(np.float64)
    totals = device.xp.cumsum(wide, axis=1).T[device.asarray(tile.offsets[1:] - 1)]
    totals[1:] = totals[1:] - totals[:-1]
    of_batches = BatchSums(device, [(tile.batches, Tables(own_gradients, cross, totals))])
    moments = wide[1:] @ wide[1:].T
    return GeneSums(earlier_losses, now.column_losses, gradients, information, moments, of_batches)


@dataclass(frozen=True)
class Change:
    """New components are `(former ones - means[batch] - covariates @ slopes) @ mixing`."""

    means: np.ndarray
    slopes: np.ndarray
    mixing: np.ndarray


def rebalance(
    device: Device, genes: Genes, cells: Cells, sums: GeneSums
) -> tuple[Genes, Cells, np.ndarray, Change]:
    """Rewrites the model, with the same means, in the form that has the least penalty.

    What the batches and covariates can explain of the components moves into their unpenalized
    coefficients. The rest is split evenly between cells and genes by its singular value
    decomposition. Also returns those values, descending, and what was done.
    """
    n_comps = genes.n_comps
    totals = device.to_host(sums.tables.totals)
    centres = totals[:, 1:] / np.maximum(totals[:, :1], 1)
    within = device.to_host(sums.moments) - centres.T @ totals[:, 1:]
    known, own = slice(-n_comps), slice(-n_comps, None)
    slopes = np.linalg.lstsq(within[known, known], within[known, own], COLLINEAR)[0]
    means = centres[:, own] - centres[:, known] @ slopes
    scatter = within[own, own] - within[own, known] @ slopes

    parameters = device.to_host(genes.parameters).astype(np.float64)
    loadings = parameters[:, -n_comps:]
    basis, triangle = np.linalg.qr(loadings)
    # Through a square root of the scatter, since forming triangle @ scatter @ triangle.T would
    # square the condition number and lose the weak components.
    spreads, axes = np.linalg.eigh(scatter)
    rotation, strengths, _ = np.linalg.svd(triangle @ axes * np.sqrt(np.maximum(spreads, 0)))
    directions, strengths = with_fixed_signs(basis @ rotation), np.maximum(strengths, WEAKEST)
    mixing = loadings.T @ directions / np.sqrt(strengths)

    parameters[:, :-n_comps] += loadings @ np.concatenate([means, slopes]).T
    parameters[:, -n_comps:] = directions * np.sqrt(strengths)
    terms = cells.terms.copy()
    shift = device.asarray(means, np.float32)[device.asarray(cells.batches)] * terms[:, 1:2]
    if len(slopes):
        shift += product(device, terms[:, 2:-n_comps], device.asarray(slopes, np.float32))
    centred = terms[:, -n_comps:] - shift
    terms[:, -n_comps:] = product(device, centred, device.asarray(mixing, np.float32))
    rewritten = replace(genes, parameters=device.asarray(parameters, np.float32))
    return rewritten, replace(cells, terms=terms), strengths, Change(means, slopes, mixing)


@dataclass(frozen=True)
class Curvature:
    """The genes' information matrices, which serve several sweeps while the fit moves little."""

    #: These two are `GeneSums.information` and `Tables.information`.
    information: Array
    of_batch: Array
    #: They were found for the terms `present terms @ turn + shifts[batch]`. On the host.
    turn: np.ndarray
    shifts: np.ndarray
    drift: float = 0.0

    @classmethod
    def of(cls, sums: GeneSums) -> "Curvature":
        of_batch, n_terms = sums.tables.information, len(sums.gradients)
        return cls(sums.information, of_batch, np.eye(n_terms), np.zeros((len(of_batch), n_terms)))

    def after(self, slopes: Array, length: float, change: Change) -> "Curvature | None":
        """The same for the sweep after the genes' step and balancing; None if it would mislead."""
        # A step's slope is the sum over cells of weight times squared change of the log mean.
        squares = abs(slopes) / (self.of_batch[:, 0].sum(axis=0) + 1)
        drift, n_comps = self.drift + length * float((squares**0.5).mean()), len(change.mixing)
        back = np.eye(len(self.turn))
        back[:, -n_comps:] = np.concatenate([change.slopes, np.linalg.pinv(change.mixing)])
        turn, shifts = back @ self.turn, change.means @ self.turn[-n_comps:] + self.shifts
        scales = np.linalg.svd(turn[-n_comps:, -n_comps:], compute_uv=False)
        if drift > MOST_DRIFT or scales[0] > MOST_RESCALING or scales[-1] < 1 / MOST_RESCALING:
            return None
        return replace(self, turn=turn, shifts=shifts, drift=drift)

    def steps(
        self, device: Device, own_gradients: Array, gradients: Array, penalties: np.ndarray
    ) -> tuple[Array, Array]:
        """Newton's steps for the intercepts and for the terms.

        The intercepts of different batches share no cell, so they are eliminated one by one, and
        the systems are no larger for many batches than for one.
        """
        # Relative damping keeps float32's rounding from making the reduced systems indefinite.
        inverses = 1 / (self.of_batch[:, 0].astype(np.float64) * (1 + RELATIVE_DAMPING) + DAMPING)
        kernels = device.kernels(_cpu, _cuda)
        turn, shifts = device.asarray(self.turn), device.asarray(self.shifts)
        information = self.information.astype(np.float64)
        reduced = turn.T @ gradients + shifts.T @ own_gradients
        kernels.eliminate(device, self.of_batch, own_gradients, inverses, information, reduced)
        shared = newton_steps(device, information, reduced, penalties)
        own = (own_gradients - kernels.substitute(device, self.of_batch, shared)) * inverses
        return own + shifts @ shared, turn @ shared


@dataclass(frozen=True)
class GeneStep:
    genes: Genes
    penalty: float
    #: For each gene: its objective, Newton's step, and how fast the objective falls along that.
    values: Array
    steps: Array
    slopes: Array

    @classmethod
    def of(
        cls, device: Device, genes: Genes, sums: GeneSums, curvature: Curvature, penalty: float
    ) -> "GeneStep":
        n_terms, of_intercepts = len(sums.gradients), sums.tables.gradients
        penalties = np.where(np.arange(n_terms) < n_terms - genes.n_comps, 0.0, penalty)
        pulls = device.asarray(penalties)[:, None] * genes.parameters[:, -n_terms:].T
        gradients = sums.gradients - pulls
        own, shared = curvature.steps(device, of_intercepts, gradients, penalties)
        slopes = (own * of_intercepts).sum(axis=0) + (shared * gradients).sum(axis=0)
        values = sums.losses + penalty * half_squares(genes.loadings)
        return cls(genes, penalty, values, device.xp.concatenate([own, shared]).T, slopes)

    def take(
        self, counts: RowMatrix, cells: Cells, length: float, first_trial: Losses | None
    ) -> tuple[Genes, Array, bool]:
        """Better parameters, each gene's loss there, and whether all genes kept their whole step.

        Each trial length costs a pass, unless `first_trial` gives the losses.
        """
        device, genes, penalty = counts.device, self.genes, self.penalty

        def by_a_pass(some: Genes) -> Array:
            return sum_over_cells(
                lambda tile, terms: tile.evaluate(terms).column_losses, counts, some, cells
            )

        ways = chain([first_trial or by_a_pass], repeat(by_a_pass))

        def objective(picked: Array, trial: Array) -> Array:
            some = genes.only(device, picked, trial)
            return next(ways)(some) + penalty * half_squares(some.loadings)

        parameters, values, whole = descend(
            device, objective, genes.parameters, self.values, self.steps, self.slopes, length
        )
        moved = replace(genes, parameters=parameters)
        return moved, values - penalty * half_squares(moved.loadings), whole


# Scoring for many rows at once, each with its own small system and its own step length.

# What a step is shortened by, each time that its row's objective rose.
SHRINKAGE = (0.5, 0.5, 0.5, 0.25, 0.25, 0.1, 0.1, 0.01, 0.01, 0.01)
# A gain below this share of a row's objective is lost in float32's rounding.
ROUNDING = 1e-7
# A gain below this many times that is blurred by it.
BLURRED = 10
# Over a step that moves no parameter further, the objective is as good as quadratic.
SHORT = 0.03
# Far beyond any useful step, and far enough below float32's range for a trial's products.
FARTHEST = 1e4
# Damping, which moves no optimum but keeps systems without information or penalty solvable.
DAMPING, RELATIVE_DAMPING = 1e-4, 1e-5
_lower_triangle = cache(np.tril_indices)


def descend(
    device: Device,
    objective: Callable[[Array, Array], Array],
    start: Array,
    values: Array,
    steps: Array,
    slopes: Array,
    length: float,
) -> tuple[Array, Array, bool]:
    """Move each row of `start` by `length` times its step, or by as much as lowers its objective.

    `objective(rows, trial)` evaluates some rows. `values` are those at the start, and `slopes` how
    fast they fall along the steps. Returns the new rows, their values, and whether the first trial
    was good for all.
    """
    xp, result, values = device.xp, start.copy(), values.copy()
    rounding = ROUNDING * (1 + abs(values))
    # A short step is safe, and the test must not refuse it where rounding hides its gain.
    hidden = (slopes < BLURRED * rounding) & (abs(steps).max(axis=1) < SHORT)
    ceilings = values + xp.where(hidden, BLURRED * rounding, 0)
    rows = xp.arange(len(start))
    for shrinkage in (1.0, *SHRINKAGE):
        if shrinkage < 1:
            length *= shrinkage
            rows = rows[(length * slopes > rounding)[rows]]
        if len(rows) == 0:  # selecting the rows has synchronized
            break
        trial = (start[rows] + length * steps[rows]).astype(np.float32)
        trial_values = objective(rows, trial)
        lower = trial_values <= ceilings[rows]
        if shrinkage == 1 and bool(lower.all()):
            return trial, trial_values, True
        result[rows[lower]], values[rows[lower]] = trial[lower], trial_values[lower]
        rows = rows[~lower]
    return result, values, False


def newton_steps(
    device: Device, information: Array, gradients: Array, penalties: np.ndarray
) -> Array:
    """Size x n steps, from packed information matrices (which are overwritten) and gradients."""
    xp, size = device.xp, len(gradients)
    diagonal = device.asarray(np.cumsum(np.arange(1, size + 1)) - 1)
    information = device.asarray(information)
    ridge = device.asarray(penalties + DAMPING, information.dtype)[:, None]
    information[diagonal] = information[diagonal] * (1 + RELATIVE_DAMPING) + ridge
    steps = device.asarray(gradients.astype(information.dtype))
    device.kernels(_cpu, _cuda).solve_systems(device, information, steps, RELATIVE_DAMPING)
    # A system that one huge count dominates is singular in float32, and its solution explodes.
    steps = xp.where(xp.isfinite(steps), steps, 0)
    steps *= FARTHEST / xp.maximum(abs(steps).max(axis=0), FARTHEST)
    return steps


def pair_products(device: Device, columns: Array) -> Array:
    """For size x n, the products of rows i and j <= i: the packed outer product of each column."""
    later, earlier = map(device.asarray, _lower_triangle(len(columns)))
    products = columns.take(later, axis=0)
    products *= columns.take(earlier, axis=0)
    return products


def half_squares(rows: Array) -> Array:
    return (rows * rows).sum(axis=1, dtype=np.float64) / 2
