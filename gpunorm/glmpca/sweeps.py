"""Alternates between cells and genes until the objective stops falling."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from gpunorm.counts import Counts
from gpunorm.glmpca.balance import rebalance
from gpunorm.glmpca.cell_step import step_cells
from gpunorm.glmpca.dispersion import ThetaSearch
from gpunorm.glmpca.gene_step import step_genes
from gpunorm.glmpca.likelihood import Cells, Genes, sum_over_cells
from gpunorm.progress import progress

# Step lengths are multiples of Newton's.
FIRST_LENGTHS, LONGEST = (1.0, 1.3, 1.4), 1.7
SWING = 0.6


@dataclass(frozen=True)
class State:
    genes: Genes
    cells: Cells
    #: The components' singular values.
    strengths: np.ndarray
    deviance: float
    objective: float


@dataclass(frozen=True)
class Course:
    last: State
    deviances: list[float]
    objectives: list[float]
    converged: bool


def converge(states: Iterator[State], max_iter: int, tol: float) -> Course:
    with progress("GLM-PCA", max_iter, "sweeps") as advance:
        last = next(states)
        deviances, objectives, converged = [last.deviance], [last.objective], False
        for state in islice(states, max_iter - 1):
            advance(1)
            gain = (last.objective - state.objective) / max(last.objective, 1)
            if gain < 0:  # no step goes uphill, so float32's rounding has outgrown the gains
                return Course(last, deviances, objectives, converged=True)
            last, converged = state, bool(gain <= tol)
            deviances.append(state.deviance)
            objectives.append(state.objective)
            if converged:
                break
    return Course(last, deviances, objectives, converged)


def sweeps(
    counts: Counts, genes: Genes, cells: Cells, penalty: float, search: ThetaSearch | None
) -> Iterator[State]:
    """The state after each sweep, for as long as the objective falls."""
    device = counts.device
    # Deviances under different thetas do not compare. So where theta is estimated, the objective
    # is the log-likelihood's distance from that of the saturated Poisson model.
    fixed = genes if search is None else replace(genes, thetas=genes.thetas[:0])
    origin = saturated = float(
        sum_over_cells(lambda tile, _: tile.constants()[0], counts, fixed, cells).sum()
    )
    normalizer, objectives = 0.0, list[float]()
    while True:
        length = _step_length(objectives)
        cells, sums = step_cells(counts, genes, cells, penalty, length)
        genes, losses = step_genes(counts, genes, cells, sums, penalty, length)
        loss = float(losses.sum())
        if search is not None:
            search, genes, totals = search.step(counts, genes, cells)
            loss, saturated, normalizer = totals.sum(axis=1)
        genes, cells, strengths = rebalance(device, genes, cells, sums.moments)
        objective = loss + normalizer - origin + penalty * strengths.sum()
        objectives.append(objective)
        yield State(genes, cells, strengths, max(2 * (loss - saturated), 0), objective)


def _step_length(objectives: list[float]) -> float:
    """Overshooting speeds up the alternation, as in successive over-relaxation, but leaves a swing
    that shrinks by (length - 1)^2 a sweep. That should be a little faster than the gains shrink."""
    if len(objectives) < len(FIRST_LENGTHS):
        return FIRST_LENGTHS[len(objectives)]
    earlier, later = -np.diff(objectives[-3:])
    return min(1 + math.sqrt(SWING * later / earlier), LONGEST)
