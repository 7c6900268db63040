"""One scoring step for every cell."""

from dataclasses import dataclass, replace

import numpy as np

from gpunorm.device import Array, Device
from gpunorm.device.cuda import product
from gpunorm.embeddings.glmpca.gene_step import GeneSums, gene_sums
from gpunorm.embeddings.glmpca.model import Cells, Evaluation, Genes, Task, Tile, sum_over_tiles
from gpunorm.embeddings.glmpca.scoring import (
    DAMPING,
    RELATIVE_DAMPING,
    descend,
    half_squares,
    newton_steps,
    pair_products,
)
from gpunorm.matrix import RowMatrix, Rows

# No step changes a log mean by more than this.
LONGEST_STEP = 10.0
# The genes that are pooled have this share of the importance between them.
POOLED_SHARE = 0.08
# With fewer genes to pool, or fewer components, picking out the others costs what it saves.
LEAST_POOLED_SHARE, FEWEST_COMPONENTS = 0.25, 12


def step_cells(
    counts: RowMatrix, genes: Genes, cells: Cells, task: Task, length: float, with_information: bool
) -> tuple[Cells, GeneSums]:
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
