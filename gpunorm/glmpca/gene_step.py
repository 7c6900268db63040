"""One scoring step for every gene."""

from dataclasses import replace

import numpy as np

from gpunorm.counts import Counts
from gpunorm.device import Array, Device
from gpunorm.glmpca.cell_step import GeneSums
from gpunorm.glmpca.likelihood import Cells, Genes, sum_over_cells
from gpunorm.glmpca.scoring import (
    DAMPING,
    RELATIVE_DAMPING,
    descend,
    half_squares,
    newton_steps,
    pair_products,
)


def step_genes(
    counts: Counts, genes: Genes, cells: Cells, sums: GeneSums, penalty: float, length: float
) -> tuple[Genes, Array]:
    """Better parameters, and each gene's loss there. Each trial length costs a pass."""
    device, n_comps = counts.device, genes.n_comps

    def objective(picked: Array, trial: Array) -> Array:
        some = genes.only(device, picked, trial)
        losses = sum_over_cells(
            lambda tile, terms: tile.evaluate(terms).column_losses, counts, some, cells
        )
        return losses + penalty * half_squares(trial[:, -n_comps:])

    steps, slopes = _steps(device, genes, sums, penalty)
    values = sums.losses + penalty * half_squares(genes.loadings)
    parameters, values, _ = descend(
        device, objective, genes.parameters, values, steps, slopes, length
    )
    moved = replace(genes, parameters=parameters)
    return moved, values - penalty * half_squares(moved.loadings)


def _steps(device: Device, genes: Genes, sums: GeneSums, penalty: float) -> tuple[Array, Array]:
    """Genes x parameters, and the slope along each step.

    The intercepts of different batches share no cell, so they are eliminated one by one, and the
    systems are no larger for many batches than for one.
    """
    xp, n_terms = device.xp, len(sums.gradients)
    penalties = np.where(np.arange(n_terms) < n_terms - genes.n_comps, 0.0, penalty)
    gradients = (
        sums.gradients - device.asarray(penalties)[:, None] * genes.parameters[:, -n_terms:].T
    )
    of_batch = xp.stack([sums.of_batch[batch] for batch in range(genes.n_batches)])
    own_gradients, cross = of_batch[:, 0], of_batch[:, 2:]
    # Relative damping keeps float32's rounding from making the reduced systems indefinite.
    own_information = of_batch[:, 1] * (1 + RELATIVE_DAMPING) + DAMPING

    information = sums.information.astype(np.float64)
    for batch in range(genes.n_batches):
        information -= pair_products(device, cross[batch] / xp.sqrt(own_information[batch]))
    reduced = gradients - (cross * (own_gradients / own_information)[:, None]).sum(axis=0)
    shared = newton_steps(device, information, reduced, penalties)
    own = (own_gradients - (cross * shared).sum(axis=1)) / own_information
    slopes = (own * own_gradients).sum(axis=0) + (shared * gradients).sum(axis=0)
    return xp.concatenate([own, shared]).T, slopes
