"""A fitted embedding, and the scores of cells under it."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpunorm.device import DeviceLike, on_gpu_of_data
from gpunorm.matrix import Counts, Matrix, View
from gpunorm.models.embedding.saturation import Saturation
from gpunorm.stats.new_cells import as_new_counts, require_as_in_fit
from gpunorm.stats.pca import project
from gpunorm.stats.sizes import cell_sizes


@dataclass(frozen=True)
class Projection:
    """What turns a cell's counts into its scores. The arrays are on the host."""

    #: With the genes' means as its offsets.
    model: Saturation
    #: The model's columns x components.
    axes: np.ndarray
    genes_in_totals: np.ndarray
    with_size_factors: bool
    #: The median cell's total, or its size factor.
    median_size: float
    #: Cells below this relative size are drawn to the centre, since they hold little but noise.
    least_size: float

    def scores(self, counts: Counts, sizes: np.ndarray) -> np.ndarray:
        """For sizes relative to the median cell's."""
        multipliers = np.minimum(sizes / np.float32(self.least_size), 1)
        return project(View(counts, self.model.on(counts.device), (sizes, multipliers)), self.axes)


def relative_sizes(counts: Counts, sizes: np.ndarray, median_size: float) -> np.ndarray:
    """0 for an empty cell."""
    return np.where(counts.totals > 0, sizes / median_size, 0).astype(np.float32)


@dataclass(frozen=True)
class Embedding:
    """The result of `embed`."""

    #: Cells x components. An empty cell has scores of 0.
    scores: np.ndarray
    #: Chosen genes x components, orthonormal. Each one's largest entry is positive.
    loadings: np.ndarray
    #: Of the genes' values along each component, with deep cells weighted more.
    variance: np.ndarray
    #: The same, as a share of the variance of all chosen genes.
    variance_ratio: np.ndarray
    #: The chosen genes' column numbers.
    genes: np.ndarray
    _projection: Projection = field(repr=False)

    @on_gpu_of_data
    def transform(
        self, X: Matrix, *, size_factors: Any = None, device: DeviceLike = "auto"
    ) -> np.ndarray:
        """The scores of new cells. Each depends on its own counts alone.

        Parameters
        ----------
        X
            Raw counts, with the columns of the fitted matrix.
        size_factors
            Give them if and only if the fit had them, and on the fit's scale.
        device
            `"auto"`, `"cpu"` or `"cuda"`.
        """
        projection = self._projection
        counts = as_new_counts(X, projection.genes_in_totals, device)
        require_as_in_fit(size_factors, projection.with_size_factors, "size_factors")
        sizes = relative_sizes(counts, cell_sizes(counts, size_factors), projection.median_size)
        return projection.scores(counts, sizes)
