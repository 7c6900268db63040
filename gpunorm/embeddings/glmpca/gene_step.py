"""One scoring step for every gene, and the balancing of the model that follows it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import chain, repeat
from typing import NamedTuple

import numpy as np

from gpunorm.device import Array, Device
from gpunorm.device.cuda import product
from gpunorm.embeddings.glmpca import _cpu, _cuda
from gpunorm.embeddings.glmpca.model import Cells, Evaluation, Genes, Tile, sum_over_cells
from gpunorm.embeddings.glmpca.scoring import (
    DAMPING,
    RELATIVE_DAMPING,
    descend,
    half_squares,
    newton_steps,
    pair_products,
)
from gpunorm.matrix import RowMatrix
from gpunorm.stats.pca.components import with_fixed_signs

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
