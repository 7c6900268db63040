"""One scoring step for every cell, and what the genes' step needs to know afterwards."""

from dataclasses import dataclass, replace

import numpy as np

from gpunorm.counts import Counts, Rows
from gpunorm.device import Array, Device
from gpunorm.glmpca.likelihood import Cells, Evaluation, Genes, Tile, sum_over_tiles
from gpunorm.glmpca.scoring import (
    descend,
    half_squares,
    newton_steps,
    pair_products,
)

LONGEST_STEP = 10.0


@dataclass
class GeneSums:
    """Sums over cells. The terms are the covariates and components; genes run along the columns."""

    losses: Array
    gradients: Array
    #: Packed.
    information: Array
    #: For each batch seen, its intercept's gradient, information, and information with each term.
    of_batch: dict[int, Array]
    #: For each batch seen, the products of (1, terms) with one another.
    moments: dict[int, Array]

    def __iadd__(self, other: "GeneSums") -> "GeneSums":
        self.losses += other.losses
        self.gradients += other.gradients
        self.information += other.information
        for own, added in (self.of_batch, other.of_batch), (self.moments, other.moments):
            for batch, sums in added.items():
                own[batch] = own[batch] + sums if batch in own else sums
        return self

    def __add__(self, other: "GeneSums") -> "GeneSums":
        copies = self.losses.copy(), self.gradients.copy(), self.information.copy()
        total = GeneSums(*copies, dict(self.of_batch), dict(self.moments))
        total += other
        return total


def step_cells(
    counts: Counts, genes: Genes, cells: Cells, penalty: float, length: float
) -> tuple[Cells, GeneSums]:
    def on_chunk(rows: Rows, terms: Array, batches: Array) -> tuple[Array, GeneSums]:
        moved, scoring = terms.copy(), CellScoring.of(rows.device, genes, penalty, length)

        def on_tile(tile: Tile) -> GeneSums:
            own, _, there = scoring.step(tile, terms[tile.places])
            moved[tile.places] = own
            return _gene_sums(tile, own, there or tile.evaluate(own, derivatives=True))

        return moved, sum_over_tiles(on_tile, genes, rows, batches)

    parts, total = counts.map_and_sum(
        on_chunk, cells.terms, cells.batches, description="GLM-PCA pass"
    )
    return replace(cells, terms=counts.device.xp.concatenate(parts)), total


@dataclass(frozen=True)
class CellScoring:
    """Steps the cells' components, while the genes stay as they are."""

    loadings: Array
    pairs: Array
    largest_half_square: Array
    penalty: float
    #: As a multiple of Newton's step.
    length: float

    @classmethod
    def of(cls, device: Device, genes: Genes, penalty: float, length: float) -> "CellScoring":
        loadings = device.asarray(genes.loadings)
        pairs = pair_products(device, device.asarray(loadings.T))
        return cls(loadings, pairs, half_squares(loadings).max(), penalty, length)

    def step(self, tile: Tile, terms: Array) -> tuple[Array, Array, Evaluation | None]:
        """The terms with better components, and how far each cell's objective fell. Where every
        cell took its whole step, also the derivatives at the new terms."""
        device, n_comps, penalty = tile.device, self.loadings.shape[1], self.penalty
        known, components = terms[:, :-n_comps], terms[:, -n_comps:]
        at_start = tile.evaluate(terms, derivatives=True)
        gradients = (at_start.residuals @ self.loadings - penalty * components).T
        information = self.pairs @ at_start.weights.T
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
        return moved, values - lowered, trials[0] if whole else None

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


def _gene_sums(tile: Tile, terms: Array, now: Evaluation) -> GeneSums:
    device, xp = tile.device, tile.device.xp
    design = device.asarray(terms[:, 1:].T)
    gradients = (design @ now.residuals).astype(np.float64)
    information = xp.concatenate([design, pair_products(device, design[1:])]) @ now.weights
    of_batch = xp.concatenate([gradients[:1], information[: len(design)].astype(np.float64)])
    wide = design.astype(np.float64)
    return GeneSums(
        now.column_losses,
        gradients[1:],
        information[len(design) :],
        {tile.batch: of_batch},
        {tile.batch: wide @ wide.T},
    )
