"""The default embedding: principal components that do not follow the cells' depth.

A log tames high counts, but its expectation falls with depth, which makes like cells of unequal
depth look unlike. For a Poisson count y with mean size * level, on the other hand,

    ceiling * (1 - (1 - 1 / (size * ceiling)) ** y)

has the expectation ceiling * (1 - exp(-level / ceiling)) at every size. Zeros stay zero. Sizes are
relative to the median cell, and levels and ceilings are in counts of that cell.
"""

from dataclasses import dataclass, replace

import numpy as np

from gpunorm.base.errors import InputError
from gpunorm.base.options import CellOption, GeneOption, Seed, as_generator
from gpunorm.device import Array, DeviceLike, on_gpu_of_data
from gpunorm.embeddings import _cpu, _cuda
from gpunorm.embeddings.fit import NewCells, PCAFit, Placeable, Projection, Sizes
from gpunorm.matrix import Counts, Matrix, Rows, View, as_counts
from gpunorm.matrix.checks.droplets import refuse_empty_droplets
from gpunorm.matrix.rows import columns_of
from gpunorm.matrix.source import CellArrays
from gpunorm.matrix.subset import restricted
from gpunorm.matrix.view import Split
from gpunorm.stats.deviance import N_TOP_GENES, gene_deviance, most_deviant
from gpunorm.stats.fit import cell_sizes, chosen_genes, require_any_counts
from gpunorm.stats.pca.components import Axes, as_n_comps, principal_axes

N_COMPS = 30
# Above this mean count a gene has few zeros, and is centred early, for float32's sake.
LARGEST_UNCENTRED_MEAN = 2
# A cell that is below both this total and this share of the median one is mostly noise.
LEAST_TOTAL, LEAST_SIZE = 100, 0.05
# A cell's counting noise falls with its size. Beyond this size other noise takes over, and a few
# giants must not choose the axes.
LARGEST_WEIGHT = 4
# A component that cannot be told from noise keeps this share of its variance.
LEAST_SIGNAL = 0.1
# A gene's ceiling is its mean, this many counts, and this many Poisson standard deviations. Higher
# ones let a few bursts decide a cell's place; lower ones blur types that differ in degree.
CEILING_COUNTS, CEILING_DEVIATIONS = 4, 7
# Genes are divided by their noise. The least variance keeps a rare gene's single count from
# weighing too much, and the dispersion does that for the most abundant genes of deep cells.
LEAST_VARIANCE, DISPERSION = 0.1, 1e-3


class Embedding(PCAFit):
    """The result of `embed`. Its variances are those of the genes' values along each component,
    with deep cells weighted more. An empty cell has scores of 0."""

    kind = "embed"


@on_gpu_of_data
def embed(
    X: Matrix,
    n_comps: int | None = None,
    *,
    genes: GeneOption = None,
    size_factors: CellOption = None,
    rng: Seed = 0,
    device: DeviceLike = "auto",
) -> Embedding:
    """Sum up each cell in a few components, which do not follow its sequencing depth.

    Use the scores for clusters and UMAP. Like cells are neighbours in them, whether deep or
    shallow. Components that hold mostly noise are shrunk, so a few too many do little harm.

    Parameters
    ----------
    X
        Raw counts, cells x genes.
    n_comps
        The number of components. By default 30, or fewer if there are too few genes or cells.
    genes
        A boolean mask or column numbers. By default the 2,000 genes of highest deviance.
    size_factors
        Each cell's size. By default its total over all genes.
    rng
        A seed, which changes only the last digits of the result.
    device
        `"auto"`, `"cpu"` or `"cuda"`.

    Examples
    --------
    >>> import gpunorm as gn
    >>> counts = gn.simulate(n_cells=200, n_genes=500).X
    >>> gn.embed(counts, 10).scores.shape
    (200, 10)
    """
    counts, rng = as_counts(X, device), as_generator(rng)
    require_any_counts(counts)
    refuse_empty_droplets(counts)
    has_counts, given = counts.totals > 0, cell_sizes(counts, size_factors)
    median_size, n_cells = float(np.median(given[has_counts])), int(has_counts.sum())
    sizes = np.where(has_counts, given / median_size, 0).astype(np.float32)

    chosen = _deviant_genes(counts) if genes is None else chosen_genes(counts, genes)
    means = counts.gene_totals[chosen] / sizes.sum(dtype=np.float64)
    # The most abundant first, which makes the products cheap; and none without counts.
    order = np.argsort(-means, kind="stable")[: np.count_nonzero(means)]
    n_comps = as_n_comps(n_comps, n_cells, len(order), N_COMPS)
    saturation = Saturation.of(chosen[order], means[order], counts.n_genes)

    of_chosen = restricted(counts, chosen)
    values = View(of_chosen, saturation, (sizes, np.ones_like(sizes)))
    axes = principal_axes(values, n_comps, rng, np.minimum(sizes, LARGEST_WEIGHT, dtype=np.float64))
    loadings = np.zeros((len(chosen), n_comps))
    loadings[order] = axes.loadings
    offsets = (saturation.offsets + axes.mean).astype(np.float32)
    least_size = min(LEAST_TOTAL / float(np.median(counts.totals[has_counts])), LEAST_SIZE)
    model = Projection.of(
        counts,
        Sizes.of(counts, None if size_factors is None else given),
        axes,
        transform=replace(saturation, offsets=offsets, least_size=least_size),
        mean=None,  # it is in the offsets
        size_scales=np.array([1 / median_size]),
        shrinkage=np.sqrt(_signal_shares(axes, n_cells)),
    )
    scores = model.scores(NewCells(of_chosen, given, model.columns, np.zeros(len(given), np.int32)))
    return Embedding(scores, loadings, axes.variance, axes.variance_ratio, chosen, model)


@dataclass(frozen=True)
class Saturation(Placeable):
    """Values that level off at high counts. Each cell has a size and a multiplier."""

    columns: Array
    #: Each column's ceiling, one over its noise, and what is taken off it last; in float32.
    ceilings: Array
    weights: Array
    offsets: Array
    #: Cells below this size are drawn to the centre, since they hold little but noise.
    least_size: float = LEAST_SIZE

    @classmethod
    def of(cls, genes: np.ndarray, means: np.ndarray, n_genes: int) -> "Saturation":
        """The transform of the given columns, from their mean counts in the median cell."""
        ceilings = (means + CEILING_COUNTS + CEILING_DEVIATIONS * np.sqrt(means)).astype(np.float32)
        weights = (1 / np.sqrt(LEAST_VARIANCE + means + DISPERSION * means**2)).astype(np.float32)
        typical = weights * ceilings * -np.expm1(-means / ceilings)
        offsets = (typical * (means > LARGEST_UNCENTRED_MEAN)).astype(np.float32)
        return cls(columns_of(genes, n_genes), ceilings, weights, offsets)

    @property
    def width(self) -> int:
        return len(self.ceilings)

    def view(self, counts: Counts, columns: Array, sizes: Array, batches: Array) -> View:
        sizes = np.where(counts.totals > 0, sizes, 0).astype(np.float32)
        multipliers = np.minimum(sizes / np.float32(self.least_size), 1)
        return View(counts, replace(self, columns=columns), (sizes, multipliers))

    def split(self, per_cell: CellArrays) -> Split:
        """Its genes come in order of abundance, and only the abundant ones have offsets."""
        return Split(self, np.arange(self.width))

    def fill(self, rows: Rows, per_cell: CellArrays, out: Array) -> None:
        """`out` must be in float32."""
        terms = _cpu.GeneTerms(self.columns, self.ceilings, self.weights, self.offsets)
        rows.device.kernels(_cpu, _cuda).saturated_rows(rows, per_cell, terms, out)


def _deviant_genes(counts: Counts) -> np.ndarray:
    top = most_deviant(gene_deviance(counts), N_TOP_GENES)
    if len(top) == 0:
        raise InputError("An embedding needs at least two cells, and genes that vary between them.")
    return np.sort(top)


def _signal_shares(axes: Axes, n_cells: int) -> np.ndarray:
    """The share of each component's variance that lies above what noise alone would reach.

    The variance that the components leave is taken to be noise. By the law of Marchenko and Pastur,
    its largest component has (1 + sqrt(genes / cells))^2 times the variance of a gene.
    """
    n_genes, n_comps = axes.loadings.shape
    rank, left = min(n_genes, n_cells - 1), max(axes.total_variance - axes.variance.sum(), 0)
    per_gene = left / (rank - n_comps) * rank / n_genes if rank > n_comps else 0
    noise = per_gene * (1 + np.sqrt(n_genes / n_cells)) ** 2
    return np.maximum(1 - noise / np.maximum(axes.variance, 1e-300), LEAST_SIGNAL)
