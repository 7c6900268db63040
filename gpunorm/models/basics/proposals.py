"""Metropolis-Hastings proposals for many independent blocks of parameters at once."""

import numpy as np

#: The share of proposals that step from the present value, while tuning and afterwards.
WALKS_IN_BURN_IN, WALKS = 0.4, 0.1


class Proposal:
    """Mostly draws afresh from a t distribution shaped like the posterior, so that an accepted
    value owes nothing to the last. Random-walk steps reach wherever that shape is wrong.

    Values are arrays of parameters x blocks.
    """

    def __init__(self, centre: np.ndarray, precision: np.ndarray, freedom: int = 10) -> None:
        """`precision` is blocks x parameters x parameters. Less `freedom` gives longer tails."""
        root = np.linalg.cholesky(precision)
        self._whiten = np.ascontiguousarray(root.transpose(2, 1, 0))
        self._colour = np.ascontiguousarray(np.linalg.inv(root).transpose(2, 1, 0))
        self._centre, self._freedom = centre, freedom
        self._variances = np.ones(centre.shape[1])  # of fresh draws, once whitened
        self._walks = WALKS_IN_BURN_IN
        self._moments: np.ndarray | None = np.zeros((3, *centre.shape))

    def draw(
        self, values: np.ndarray, offset: float, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """New values, and the gain in log density above which each block is to take them.

        `offset` moves the centre of each block's first parameter. It must not depend on `values`.
        """
        n_parameters, n_blocks = values.shape
        centre, freedom = self._centre.copy(), self._freedom
        centre[0] += offset
        old = _times(self._whiten, values - centre)
        if self._moments is not None:
            self._moments += np.stack([np.ones(old.shape), old, old**2])

        noise, walks = rng.standard_normal(values.shape), rng.random(n_blocks) < self._walks
        spread = np.sqrt(self._variances * freedom / rng.chisquare(freedom, n_blocks))
        new = np.where(walks, old + 2.4 / np.sqrt(n_parameters) * noise, spread * noise)
        old_tail, new_tail = (freedom * self._variances + (z**2).sum(axis=0) for z in (old, new))
        favour = (freedom + n_parameters) / 2 * np.log(old_tail / new_tail)
        thresholds = np.where(walks, 0, favour) - rng.standard_exponential(n_blocks)
        return centre + _times(self._colour, new), thresholds

    def tune(self, *, last: bool) -> None:
        """Move to the mean of the values seen since the last call, and widen to hold them."""
        assert self._moments is not None, "tuning after burn-in would bias the chain"
        _, means, squares = self._moments / np.maximum(self._moments[0], 1)
        self._centre = self._centre + _times(self._colour, means)
        self._variances = np.maximum((squares - means**2).mean(axis=0), 1)
        self._moments = None if last else np.zeros(self._moments.shape)
        self._walks = WALKS if last else WALKS_IN_BURN_IN


def _times(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    return np.einsum("ikb,kb->ib", matrices, vectors)
