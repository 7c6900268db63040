"""What the genes' step needs to know of the cells."""

from dataclasses import dataclass

import numpy as np

from gpunorm.device import Array
from gpunorm.models.glmpca.likelihood import Evaluation, Tile
from gpunorm.models.glmpca.scoring import pair_products


@dataclass
class GeneSums:
    """Sums over cells. The terms are the covariates and components; genes run along the columns."""

    #: Before the cells' step, and after it, as are all of the rest.
    earlier_losses: Array
    losses: Array
    gradients: Array
    #: Packed.
    information: Array
    #: For each batch seen, its intercept's gradient, information, and information with each term.
    of_batch: dict[int, Array]
    #: For each batch seen, the products of (1, terms) with one another.
    moments: dict[int, Array]

    def __iadd__(self, other: "GeneSums") -> "GeneSums":
        self.earlier_losses += other.earlier_losses
        self.losses += other.losses
        self.gradients += other.gradients
        self.information += other.information
        for own, added in (self.of_batch, other.of_batch), (self.moments, other.moments):
            for batch, sums in added.items():
                own[batch] = own[batch] + sums if batch in own else sums
        return self

    def __add__(self, other: "GeneSums") -> "GeneSums":
        total = GeneSums(*(part.copy() for part in vars(self).values()))
        total += other
        return total


def gene_sums(tile: Tile, terms: Array, now: Evaluation, earlier_losses: Array) -> GeneSums:
    device, xp = tile.device, tile.device.xp
    design = device.asarray(terms[:, 1:].T)
    gradients = (now.residuals.T @ design.T).T.astype(np.float64, order="C")
    information = xp.concatenate([design, pair_products(device, design[1:])]) @ now.weights
    of_batch = xp.concatenate([gradients[:1], information[: len(design)].astype(np.float64)])
    wide = design.astype(np.float64)
    return GeneSums(
        earlier_losses,
        now.column_losses,
        gradients[1:],
        information[len(design) :],
        {tile.batch: of_batch},
        {tile.batch: wide @ wide.T},
    )
