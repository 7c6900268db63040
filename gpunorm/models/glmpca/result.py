"""A fitted GLM-PCA model, and the scores of new cells under it."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpunorm.base.errors import InputError, listed, warn
from gpunorm.base.options import as_labels
from gpunorm.device import Array, Device, DeviceLike, on_gpu_of_data
from gpunorm.matrix import Matrix, Rows
from gpunorm.models.glmpca.cell_step import CellScoring
from gpunorm.models.glmpca.design import Design
from gpunorm.models.glmpca.history import History
from gpunorm.models.glmpca.likelihood import Genes, Tile, sum_over_tiles
from gpunorm.stats.new_cells import as_new_counts, require_as_in_fit
from gpunorm.stats.sizes import cell_sizes

# A new cell's steps end when one gains less than this, in units of log-likelihood.
SMALLEST_GAIN = 1e-4
MOST_STEPS = 200


@dataclass(frozen=True)
class Fitted:
    """What `transform` needs beyond the public parameters."""

    #: With its arrays on the host.
    genes: Genes
    design: Design
    genes_in_totals: np.ndarray
    with_size_factors: bool
    with_batch: bool
    estimated_theta: bool
    penalty: float
    strengths: np.ndarray


@dataclass(frozen=True)
class GLMPCA:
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

    @on_gpu_of_data
    def transform(
        self,
        X: Matrix,
        *,
        size_factors: Any = None,
        batch: Any = None,
        covariates: Any = None,
        device: DeviceLike = "auto",
    ) -> np.ndarray:
        """The scores of new cells, with the genes' parameters held fixed.

        Parameters
        ----------
        X
            Raw counts, with the columns of the fitted matrix.
        size_factors, batch, covariates
            Give each if and only if the fit had it. Size factors are on the fit's scale.
        device
            `"auto"`, `"cpu"` or `"cuda"`.
        """
        fitted, design = self._fitted, self._fitted.design
        counts = as_new_counts(X, fitted.genes_in_totals, device)
        require_as_in_fit(size_factors, fitted.with_size_factors, "size_factors")
        require_as_in_fit(batch, fitted.with_batch, "batch")
        values = design.matched(covariates, counts.n_cells)
        codes = self._batch_codes(batch, counts.n_cells)

        n_comps, root = len(fitted.strengths), np.sqrt(fitted.strengths)
        known = np.pad(
            design.known_terms(cell_sizes(counts, size_factors), codes, values),
            [(0, 0), (0, n_comps)],
        )
        genes, penalty = fitted.genes.moved(counts.device.asarray), fitted.penalty

        def on_chunk(rows: Rows, terms: Array, batches: Array) -> tuple[Array, int]:
            solved, scoring = terms.copy(), CellScoring.of(rows.device, genes, penalty, 1.0)
            n_moving = sum_over_tiles(
                lambda tile: _settle(tile, solved, scoring), genes, rows, batches
            )
            return solved[:, -n_comps:].copy(), n_moving

        parts, n_moving = counts.map_and_sum(on_chunk, known.astype(np.float32), codes)
        if n_moving:
            warn(f"The scores of {n_moving:,} cells have not converged after {MOST_STEPS} steps.")
        return np.concatenate([counts.device.to_host(part) for part in parts]) * root.astype(
            np.float32
        )

    def _batch_codes(self, batch: Any, n_cells: int) -> np.ndarray:
        if batch is None:
            return np.zeros(n_cells, np.int32)
        labels = as_labels(batch, n_cells, "batch")
        known = {name: code for code, name in enumerate(self.batches.tolist())}
        codes = np.array([known.get(name, -1) for name in labels.names.tolist()], np.int32)[
            labels.codes
        ]
        if (codes < 0).any():
            new = np.unique(labels.codes[codes < 0])
            raise InputError(
                f"The fit has no intercepts for the batches {listed(labels.names[new].tolist())}. "
                "Fit the model to cells of all batches."
            )
        return codes


def _settle(tile: Tile, terms: Array, scoring: CellScoring) -> int:
    """Step the tile's rows of `terms` until they stop gaining. Returns how many still do."""
    for _ in range(MOST_STEPS):
        step = scoring.step(tile, terms[tile.places])
        terms[tile.places] = step.terms
        tile = tile.only(tile.device.xp.flatnonzero(step.gains > SMALLEST_GAIN))
        if len(tile.places) == 0:
            break
    return len(tile.places)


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
