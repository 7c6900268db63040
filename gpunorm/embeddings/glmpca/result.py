"""A fitted GLM-PCA model, and the scores of new cells under it."""

from dataclasses import dataclass, field, replace

import numpy as np

from gpunorm.base.errors import warn
from gpunorm.device import Array, Device
from gpunorm.embeddings.fit import Model, NewCells, StoredFit
from gpunorm.embeddings.glmpca.model import Design, Genes, History, sum_over_tiles
from gpunorm.embeddings.glmpca.steps import CellScoring
from gpunorm.matrix import Rows

# A new cell's steps end when one gains less than this, in units of log-likelihood.
SMALLEST_GAIN = 1e-4
MOST_STEPS = 200


@dataclass(frozen=True, kw_only=True)
class Fitted(Model):
    """The model in which new cells get their scores, with the genes' parameters held fixed."""

    #: The genes' parameters, with their arrays on the host.
    genes: Genes
    design: Design
    with_batch: bool
    estimated_theta: bool
    penalty: float
    strengths: np.ndarray
    #: Each batch's share of the counts. None in a pickle of version 0.2.0.
    batch_shares: np.ndarray | None = None

    @property
    def columns(self) -> np.ndarray:
        return self.genes.columns

    @property
    def batch_names(self) -> np.ndarray | None:
        return self.design.batch_names if self.with_batch else None

    @property
    def covariates(self) -> list[str]:
        return self.design.covariate_names

    def scores(self, cells: NewCells) -> np.ndarray:
        counts, device, n_comps = cells.counts, cells.counts.device, len(self.strengths)
        genes, design = self._with_average_batch()
        values = design.matched(cells.covariates, counts.n_cells)
        known = design.known_terms(cells.sizes, cells.batches, values)
        known = np.pad(known, [(0, 0), (0, n_comps)])
        # A gene that was not measured has no part in the likelihood.
        measured = np.flatnonzero(cells.has_columns(len(genes)))
        picked = map(device.asarray, (measured, genes.parameters[measured]))
        genes = replace(genes, columns=cells.columns).moved(device.asarray).only(device, *picked)
        penalty = self.penalty

        def on_chunk(rows: Rows, terms: Array, batches: Array) -> tuple[Array, int]:
            solved, scoring = terms.copy(), CellScoring.of(rows.device, genes, penalty, 1.0)
            n_moving = sum_over_tiles(
                lambda t: scoring.settle(t, solved, SMALLEST_GAIN, MOST_STEPS), genes, rows, batches
            )
            return solved[:, -n_comps:].copy(), n_moving

        parts, n_moving = counts.map_and_sum(on_chunk, known.astype(np.float32), cells.batches)
        if n_moving:
            warn(f"The scores of {n_moving:,} cells have not converged after {MOST_STEPS} steps.")
        scores = np.concatenate([device.to_host(part) for part in parts])
        return scores * np.sqrt(self.strengths).astype(np.float32)

    def _with_average_batch(self) -> tuple[Genes, Design]:
        """The model with a last, average batch, for new batches. Intercepts of their own would tie
        each cell's place to the other cells, and would take a batch of one type to the centre.
        """
        genes, design, n_batches = self.genes, self.design, self.genes.n_batches
        intercepts = genes.parameters[:, :n_batches].astype(np.float64)
        # On the scale of the means, since a batch without a gene has a log mean of next to -inf.
        shift = intercepts.max(axis=1, keepdims=True)
        if (shares := self.batch_shares) is None:
            shares = np.full(n_batches, 1 / n_batches)
        average = np.log(np.exp(intercepts - shift) @ shares) + shift[:, 0]
        parameters = np.insert(genes.parameters, n_batches, average, axis=1)
        design = replace(design, means=np.vstack([design.means, shares @ design.means]))
        return replace(genes, parameters=parameters, n_batches=n_batches + 1), design


@dataclass(frozen=True)
class GLMPCA(StoredFit):
    """The result of `glm_pca`. With the cell's size as an offset, the log mean is
    `intercepts + batch_effects[batch] + covariates @ coefficients.T + scores @ loadings.T`."""

    #: Cells x components: centred, orthogonal, and in order of falling norm.
    scores: np.ndarray
    #: Chosen genes x components, orthonormal. Each one's largest entry is positive.
    loadings: np.ndarray
    #: One a chosen gene, for the first batch.
    intercepts: np.ndarray
    #: Batches x chosen genes, in the order of `batches`. The first row is 0.
    batch_effects: np.ndarray
    #: The distinct labels of `batch`.
    batches: np.ndarray
    #: Chosen genes x covariates.
    coefficients: np.ndarray
    #: One a chosen gene; None for the Poisson.
    theta: np.ndarray | None
    #: The chosen genes' column numbers.
    genes: np.ndarray
    #: One value a sweep. It can rise, where the penalty falls more.
    deviance: np.ndarray
    #: One value a sweep. It never rises.
    objective: np.ndarray
    #: Whether the fit met `tol` within `max_iter` sweeps.
    converged: bool
    _fitted: Fitted = field(repr=False)
    kind = "glm_pca"

    @property
    def model(self) -> Fitted:
        return self._fitted


def as_result(
    device: Device, history: History, fitted: Fitted, chosen: np.ndarray, null: Genes
) -> GLMPCA:
    """Chosen genes without counts were not fitted, and keep their parameters in `null`."""
    design, model, state = fitted.design, fitted.genes, history.last
    n_batches, n_comps, root = model.n_batches, model.n_comps, np.sqrt(state.strengths)
    parameters, thetas = null.parameters.astype(np.float64), null.thetas.astype(np.float64)
    was_fitted = model.columns[chosen] >= 0
    parameters[was_fitted] = model.parameters
    if thetas.size:
        thetas[:] = np.median(model.thetas) if fitted.estimated_theta else thetas
        thetas[was_fitted] = model.thetas
    coefficients = parameters[:, n_batches:-n_comps] @ design.whitening.T
    intercepts = parameters[:, :n_batches].T - design.means @ coefficients.T
    return GLMPCA(
        scores=device.to_host(state.cells.terms[:, -n_comps:] * device.asarray(root, np.float32)),
        loadings=parameters[:, -n_comps:] / root,
        intercepts=intercepts[0],
        batch_effects=intercepts - intercepts[0],
        batches=design.batch_names,
        coefficients=coefficients,
        theta=thetas if thetas.size else None,
        genes=chosen,
        deviance=np.array(history.deviances),
        objective=np.array(history.objectives),
        converged=history.converged,
        _fitted=fitted,
    )
