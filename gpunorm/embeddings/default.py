"""The default embedding: principal components that do not follow the cells' depth.

A log tames high counts, but its expectation falls with depth, which makes like cells of unequal
depth look unlike. For a Poisson count y with mean size * level, on the other hand,

    ceiling * (1 - (1 - 1 / (size * ceiling)) ** y)

has the expectation ceiling * (1 - exp(-level / ceiling)) at every size. Zeros stay zero. Sizes are
relative to the median cell, and levels and ceilings are in counts of that cell.
"""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from gpunorm.base.errors import InputError
from gpunorm.base.options import CellOption, GeneOption, Labels, Seed, as_count, as_generator
from gpunorm.base.progress import step
from gpunorm.device import Array, DeviceLike, offsets_of, on_gpu_of_data
from gpunorm.embeddings import _cpu, _cuda
from gpunorm.embeddings.fit import PCAFit, Placeable, Projection, Sizes
from gpunorm.matrix import CellArrays, Counts, Matrix, RowMatrix, Rows, View, as_counts, columns_of
from gpunorm.matrix.checks.droplets import refuse_empty_droplets
from gpunorm.matrix.counts import sample_of_genes
from gpunorm.matrix.subset import restricted
from gpunorm.matrix.view import SparseTransform, Split
from gpunorm.stats.deviance import N_TOP_GENES
from gpunorm.stats.fit import cell_sizes, chosen_genes, require_any_counts
from gpunorm.stats.moments import ROUNDING, as_batches, sums_by_batch
from gpunorm.stats.pca.components import (
    MOST_GENES_FOR_COVARIANCE,
    Axes,
    as_n_comps,
    principal_axes,
    project,
)

N_COMPS = 30
# Above this mean count a gene has few zeros, and is centred early, for float32's sake.
LARGEST_UNCENTRED_MEAN = 2
# A cell that is below both this total and this share of the median one is mostly noise.
LEAST_TOTAL, LEAST_SIZE = 100, 0.05
# The shallow batches are those that hold this share of the cells.
SHALLOW_SHARE = 0.1
# A component that cannot be told from noise keeps this share of its variance. Among peaks, which
# far outnumber the cells, such a component is each cell's own noise.
LEAST_SIGNAL, LEAST_SIGNAL_OF_PEAKS = 0.1, 0.02
# A component's variance is divided by this power of itself, lest the gaps between lineages and
# between batches drown those between like types.
EVENING = 0.3
# Each peak says little, so all are used that vary and have this many counts.
FEWEST_COUNTS = 3
# Sparse products score cells faster, but a small job would spend longer in compiling them.
MOST_SCORED_DENSELY = 50_000
# A cell's counting noise falls with its size. Beyond this size other noise takes over, and a few
# giants must not choose the genes or the axes.
LARGEST_WEIGHT = 4
# A gene's ceiling is this many times its mean, this many counts, and this many Poisson standard
# deviations. Higher ones let a few bursts decide a cell's place; lower ones blur types that differ
# in degree.
CEILING_MEANS, CEILING_COUNTS, CEILING_DEVIATIONS = 2, 4, 10
# Where a fragment counts twice, a ceiling is this many times higher, so that one counts in full.
CEILING_OF_CUT_SITES = 4
# This keeps a rare gene's single count from weighing too much.
LEAST_VARIANCE = 0.05
# A gene is divided by this power of its variance over the trend, lest a few genes decide all.
EXCESS_POWER = 0.15
# A gene is compared with this many on each side in the order of means, or a quarter of a panel.
N_LIKE_GENES = 200
N_SAMPLED = 100


@dataclass(frozen=True)
class Embedding(PCAFit):
    """The result of `embed`. Its variances are those of the genes' values along each component,
    with deep cells weighted more. An empty cell has scores of 0."""

    kind = "embed"
    #: The rank of each of the `genes`, from 0 for the best. None if none were chosen.
    gene_ranks: np.ndarray | None = field(default=None, kw_only=True, repr=False)


@on_gpu_of_data
def embed(
    X: Matrix,
    n_comps: int | None = None,
    *,
    genes: GeneOption = None,
    n_top_genes: int | None = None,
    batch: CellOption = None,
    size_factors: CellOption = None,
    rng: Seed = 0,
    device: DeviceLike = "auto",
) -> Embedding:
    """Sum up each cell in a few components, which do not follow its sequencing depth.

    Use the scores for clusters and UMAP. Like cells are neighbours in them, whether deep or
    shallow. Components that hold mostly noise are shrunk, so a few too many do little harm.

    Parameters
    ----------
    n_comps
        The number of components. By default 30, or fewer if there are too few genes or cells.
    genes
        A boolean mask or column numbers. By default the 2,000 genes that most surely vary more
        than others of a like mean, among which are the markers of rare types.
    n_top_genes
        Choose this many genes in that way: of `genes`, if those are given too.
    batch
        One label a cell. Genes are chosen and weighted by how they vary within batches. The
        batches' differences stay in the scores: `gpunorm.pp.integrate` removes them.
    size_factors
        Each cell's size. By default its total over all genes.
    rng
        A seed. From 450,000 cells on it draws those that give the axes, which hold 99.9% of the
        exact ones' variance. With fewer, it changes only the last digits of the result.

    Examples
    --------
    >>> gn.embed(counts, 10).scores.shape
    (200, 10)
    """
    counts, rng = as_counts(X, device), as_generator(rng)
    plan = Plan.of(counts, genes, n_top_genes, as_batches(batch, counts.n_cells), size_factors)
    return Embedding(**plan.embedded(plan.n_comps(n_comps), rng))


@dataclass(frozen=True)
class Plan:
    """What is settled before the PCA: the cells' sizes, the genes, and their transform."""

    counts: Counts
    #: The size factors, if they were given.
    factors: np.ndarray | None
    median_size: float
    #: Relative to the median cell, and 0 for an empty one; in float32.
    sizes: np.ndarray
    genes: np.ndarray
    gene_ranks: np.ndarray | None
    #: For each column of the transform, its place in `genes`.
    order: np.ndarray
    saturation: "Saturation"

    @classmethod
    def of(
        cls, counts: Counts, genes: Any, n_top_genes: int | None, batches: Labels, size_factors: Any
    ) -> "Plan":
        most = N_TOP_GENES if n_top_genes is None else as_count(n_top_genes, "n_top_genes")
        require_any_counts(counts)
        refuse_empty_droplets(counts, batches if len(batches.names) > 1 else None)
        has_counts, given = counts.totals > 0, cell_sizes(counts, size_factors)
        median_size = _typical(given[has_counts], batches.codes[has_counts])
        sizes = np.where(has_counts, given / median_size, 0).astype(np.float32)

        chosen, ranks = chosen_genes(counts, genes), None
        variation = gene_variation(counts, sizes, batches)
        if counts.feature_type == "peaks" and genes is None and n_top_genes is None:
            is_seen = counts.gene_totals[chosen] >= FEWEST_COUNTS
            chosen = np.sort(variation.best(chosen[is_seen], len(chosen)))
        elif genes is None or n_top_genes is not None:
            best = variation.best(np.sort(chosen), most)
            chosen, ranks = np.sort(best), np.argsort(best)
        # The most abundant first, which makes the products cheap; and none without counts.
        means = variation.means[chosen]
        order = np.argsort(-means, kind="stable")[: np.count_nonzero(means)]
        if len(order) > MOST_GENES_FOR_COVARIANCE:
            order = order[np.argsort(chosen[order])]  # sparse products prefer the rows' own order
        median_total = _typical(counts.totals[has_counts], batches.codes[has_counts])
        least_size = min(LEAST_TOTAL / median_total, LEAST_SIZE)
        saturation = Saturation.of(chosen[order], variation, least_size)
        factors = None if size_factors is None else given
        return cls(counts, factors, median_size, sizes, chosen, ranks, order, saturation)

    def n_comps(self, wanted: int | None) -> int:
        return as_n_comps(wanted, int((self.sizes > 0).sum()), len(self.order), N_COMPS)

    @property
    def of_peaks(self) -> bool:
        return self.counts.feature_type == "peaks"

    def embedded(
        self,
        n_comps: int,
        rng: np.random.Generator,
        batch_factors: np.ndarray | None = None,
        batches: np.ndarray | None = None,
    ) -> dict[str, Any]:
        """The fields of an `Embedding`. Its model places cells whose `batch_factors` are 1."""
        transform = self.saturation.with_factors(batch_factors)
        of_chosen, sizes = restricted(self.counts, self.genes), self.sizes
        axes, shrinkage = transform.axes(of_chosen, sizes, batches, n_comps, rng, self.of_peaks)
        scores = transform.projected(of_chosen, sizes, batches, axes)
        scores *= shrinkage.astype(np.float32)
        loadings = np.zeros((len(self.genes), n_comps))
        loadings[self.order] = axes.loadings
        model = Projection.of(
            self.counts,
            Sizes.of(self.counts, self.factors),
            axes,
            transform=self.saturation.centred(axes.mean),
            mean=None,  # it is in the offsets
            size_scales=np.array([1 / self.median_size]),
            shrinkage=shrinkage,
        )
        fields = {"scores": scores, "loadings": loadings, "_model": model}
        fields |= {"variance": axes.variance, "variance_ratio": axes.variance_ratio}
        return fields | {"genes": self.genes, "gene_ranks": self.gene_ranks}


@dataclass(frozen=True)
class Saturation(Placeable):
    """Values that level off at high counts. Each cell has a size, a multiplier and a batch."""

    columns: Array
    #: Each column's ceiling, its weight, and what is taken off it last; in float32. With factors,
    #: the first two have a row for each batch.
    ceilings: Array
    weights: Array
    offsets: Array
    #: Cells below this size are drawn to the centre, since they hold little but noise.
    least_size: float = LEAST_SIZE

    @classmethod
    def of(cls, genes: np.ndarray, variation: "Variation", least_size: float) -> "Saturation":
        """The transform of the given columns."""
        means, weights = variation.means[genes], variation.weights[genes]
        offsets = weights * means * (means > LARGEST_UNCENTRED_MEAN)
        ceilings, weights, offsets = np.array([variation.ceilings[genes], weights, offsets], "f4")
        return cls(columns_of(genes, len(variation.means)), ceilings, weights, offsets, least_size)

    def with_factors(self, factors: np.ndarray | None) -> "Saturation":
        """The transform that takes a cell's size times its batch's factor for each gene's size.

        The values then have one expectation in all batches. `factors` are batches x all genes.
        """
        if factors is None:
            return self
        own = factors[:, self.genes_of(self.columns)].astype(np.float32, order="C")
        return replace(self, ceilings=self.ceilings * own, weights=self.weights / own)

    def centred(self, mean: np.ndarray) -> "Saturation":
        return replace(self, offsets=(self.offsets + mean).astype(np.float32))

    def axes(
        self,
        matrix: RowMatrix,
        sizes: np.ndarray,
        batches: np.ndarray | None,
        n_comps: int,
        rng: np.random.Generator,
        of_peaks: bool,
    ) -> tuple[Axes, np.ndarray]:
        """The principal axes, and the factor by which the scores on each are shrunk."""
        unpulled = sizes, np.ones_like(sizes), self._per_cell(sizes, batches)[-1]
        values, is_wide = View(matrix, self, unpulled), self.width > MOST_GENES_FOR_COVARIANCE
        values = without_offsets(values) if is_wide else values
        weights = _say_in_axes(sizes)
        axes = principal_axes(values, n_comps, rng, weights, exact=not of_peaks, may_sample=True)
        axes = replace(axes, mean=axes.mean - self.offsets) if is_wide else axes
        relative = np.maximum(axes.variance / max(axes.variance[0], 1e-300), 1e-12)
        least = LEAST_SIGNAL_OF_PEAKS if of_peaks else LEAST_SIGNAL
        shares = np.maximum(_signal_shares(axes, int((sizes > 0).sum())), least)
        return axes, np.sqrt(shares / relative**EVENING)

    def projected(
        self, matrix: RowMatrix, sizes: np.ndarray, batches: np.ndarray | None, axes: Axes
    ) -> np.ndarray:
        """The cells' scores, before they are shrunk."""
        values = View(matrix, centred := self.centred(axes.mean), self._per_cell(sizes, batches))
        return centred.scores(values, axes.loadings, None)

    def scores(self, values: View, loadings: np.ndarray, mean: np.ndarray | None) -> np.ndarray:
        if self.width <= MOST_GENES_FOR_COVARIANCE and values.shape[0] <= MOST_SCORED_DENSELY:
            return project(values, loadings, mean)
        scores = project(without_offsets(values), loadings, self.offsets)
        return np.multiply(scores, values.per_cell[1][:, None], out=scores)

    @property
    def width(self) -> int:
        return len(self.offsets)

    def view(self, counts: Counts, columns: Array, sizes: Array, batches: Array) -> View:
        sizes = np.where(counts.totals > 0, sizes, 0).astype(np.float32)
        return View(counts, replace(self, columns=columns), self._per_cell(sizes, batches))

    def _per_cell(self, sizes: np.ndarray, batches: np.ndarray | None) -> CellArrays:
        if batches is None or self.ceilings.ndim == 1:
            batches = np.zeros(len(sizes), np.int32)
        return sizes, np.minimum(sizes / np.float32(self.least_size), 1), batches

    def split(self, per_cell: CellArrays) -> Split:
        """Its genes come in order of abundance, and only the abundant ones have offsets."""
        return Split(self, np.arange(self.width))

    @property
    def terms(self) -> _cpu.GeneTerms:
        ceilings, weights = (each.reshape(-1, self.width) for each in (self.ceilings, self.weights))
        return _cpu.GeneTerms(self.columns, ceilings, weights, self.offsets)

    def fill(self, rows: Rows, per_cell: CellArrays, out: Array) -> None:
        """`out` must be in float32."""
        rows.device.kernels(_cpu, _cuda).saturated_rows(rows, per_cell, self.terms, out)


def without_offsets(values: View) -> View:
    """Saturated values in which zeros stay zero, for products over many columns."""
    whole = values.transform
    assert isinstance(whole, Saturation)
    uncentred = replace(whole, offsets=np.zeros_like(whole.offsets))
    sparse = _SparseSaturation(whole.genes_of(whole.columns), whole.columns, uncentred)
    sizes, _, batches = values.per_cell
    return View(values.matrix, sparse, (sizes, np.ones_like(sizes), batches))


@dataclass(frozen=True)
class _SparseSaturation(SparseTransform):
    """For cells whose multipliers are 1."""

    uncentred: Saturation
    is_local = True

    def rewrite(self, rows: Rows, per_cell: CellArrays, out: Array) -> None:
        kernels = rows.device.kernels(_cpu, _cuda)
        kernels.saturated_entries(rows, per_cell, self.uncentred.terms, out)

    def fill(self, rows: Rows, per_cell: CellArrays, out: Array) -> None:
        self.uncentred.fill(rows, per_cell, out)


def _say_in_axes(sizes: np.ndarray) -> np.ndarray:
    """Each cell's weight in the PCA. Beyond the largest, it falls back to the median cell's.

    Cells that are far deeper than that one hold reads, whose noise would choose the axes.
    """
    return np.minimum(cell_weights(sizes), np.maximum(LARGEST_WEIGHT**2 / np.maximum(sizes, 1), 1))


def _typical(sizes: np.ndarray, batches: np.ndarray) -> float:
    """The median size, or that of the shallow batches if it is lower.

    No ceiling can lie below one count. So ceilings that suit a far deeper batch, as of reads, would
    not hold in the shallow ones.
    """
    median, n_cells = float(np.median(sizes)), np.bincount(batches)
    if np.count_nonzero(n_cells) == 1:
        return median
    middles = np.lexsort((sizes, batches))[offsets_of(n_cells)[batches] + n_cells[batches] // 2]
    return min(median, float(np.quantile(sizes[middles], SHALLOW_SHARE, method="lower")))


def _signal_shares(axes: Axes, n_cells: int) -> np.ndarray:
    """The share of each component's variance that lies above what noise alone would reach.

    The variance that the components leave is taken to be noise. By the law of Marchenko and Pastur,
    its largest component has (1 + sqrt(genes / cells))^2 times the variance of a gene.
    """
    n_genes, n_comps = axes.loadings.shape
    rank, left = min(n_genes, n_cells - 1), max(axes.total_variance - axes.variance.sum(), 0)
    per_gene = left / (rank - n_comps) * rank / n_genes if rank > n_comps else 0
    noise = per_gene * (1 + np.sqrt(n_genes / n_cells)) ** 2
    return 1 - noise / np.maximum(axes.variance, 1e-300)


@dataclass(frozen=True)
class Variation:
    """How each gene's saturated values vary within batches. Genes without counts have zeros."""

    #: In counts of the median cell.
    ceilings: np.ndarray
    #: The mean of the saturated values. For a rare type's marker it lies far below the mean count.
    means: np.ndarray
    #: The variance, over what counting noise gives.
    ratios: np.ndarray
    #: The median ratio among genes of a like mean, and at least 1.
    trend: np.ndarray
    #: The standard error that a ratio has under counting noise.
    errors: np.ndarray
    feature_type: str = "genes"

    @property
    def weights(self) -> np.ndarray:
        """One over each gene's counting noise, and over the trend.

        The trend's root alone would give all genes like noise. Its other half holds back the
        abundant genes, which differ most between protocols.
        """
        # Antibodies are deep, and most are markers. So equal fold changes weigh the same.
        if self.feature_type == "antibodies":
            return 1 / (1 + self.means)
        # All peaks are rare, so rare means below the median one. No few of them can decide all.
        if self.feature_type == "peaks":
            return 1 / (self.trend * np.sqrt(np.median(self.means[self.means > 0]) + self.means))
        excess = np.maximum(self.ratios / self.trend, 1) ** EXCESS_POWER
        return 1 / (self.trend * excess * np.sqrt(LEAST_VARIANCE + self.means))

    def best(self, eligible: np.ndarray, most: int) -> np.ndarray:
        """At most so many of these column numbers, from the best down.

        Only the trend's root is taken out, since much of what abundant genes share is signal.
        """
        varying = eligible[self.ratios[eligible] > 0]
        if len(varying) == 0:
            raise InputError(
                "An embedding needs at least two cells, and genes that vary between them. With "
                "batches, they must vary within a batch."
            )
        evidence = (self.ratios / np.sqrt(self.trend) - 1) / self.errors
        return varying[np.argsort(-evidence[varying], kind="stable")[:most]]


@step("Weighing the genes")
def gene_variation(counts: Counts, sizes: np.ndarray, batches: Labels) -> Variation:
    """The variation of all genes. `sizes` are relative to the median cell, and 0 if it is empty.

    Deviance favours ribosomal genes, which differ most between protocols, and misses the markers of
    rare types. So a gene is judged by how surely it varies more than others with a like mean.
    """
    totals = counts.gene_totals * counts.genes
    levels = totals / sizes.sum(dtype=np.float64)
    ceilings = CEILING_MEANS * levels + CEILING_COUNTS + CEILING_DEVIATIONS * np.sqrt(levels)
    if counts.feature_type == "peaks" and _counts_cut_sites(counts):
        ceilings *= CEILING_OF_CUT_SITES
    weights, n_batches = cell_weights(sizes), len(batches.names)
    in_batch = np.bincount(batches.codes, weights, n_batches)

    limits = counts.device.asarray(ceilings, np.float32), np.float32(LARGEST_WEIGHT)

    def add_up(rows: Rows, sizes: Array, offsets: np.ndarray, sums: Array) -> None:
        rows.device.kernels(_cpu, _cuda).saturated_powers(rows, sizes, offsets, *limits, sums)

    sums, squares, between = np.zeros((3, counts.n_genes))
    for wanted, table in sums_by_batch(counts, batches, add_up, sizes, (2,)):
        sums += table[..., 0].sum(axis=0)
        squares += table[..., 1].sum(axis=0)
        between += (table[..., 0] ** 2 / np.maximum(in_batch[wanted, None], 1e-300)).sum(axis=0)
    within = np.where(squares - between > ROUNDING * squares, squares - between, 0)
    means = np.where(totals > 0, sums / weights.sum(), 0)

    # A cell's noise is that of the median cell over its size. A batch's mean takes up one cell's.
    codes, own_sizes = batches.codes[sizes > 0], sizes[sizes > 0]
    noisy_cells = np.sum((1 - 1 / np.bincount(codes)[codes]) * cell_weights(own_sizes) / own_sizes)
    noise = noisy_cells * _counting_noise(means, ceilings)
    ratios = np.divide(within, noise, out=np.zeros_like(noise), where=noise > 0)
    errors = np.sqrt(2 / len(codes) + 1 / np.maximum(sums, 1e-300))
    trend = np.maximum(running_median(totals, ratios), 1)
    return Variation(ceilings, means, ratios, trend, errors, counts.feature_type)


def _counts_cut_sites(counts: Counts) -> bool:
    """Cell Ranger counts both ends of a fragment, which makes 2 the commonest count."""
    values = sample_of_genes(counts, np.flatnonzero(counts.totals), N_SAMPLED).data
    return bool(np.count_nonzero(values == 2) > np.count_nonzero(values == 1))


def cell_weights(sizes: np.ndarray) -> np.ndarray:
    return np.minimum(sizes, LARGEST_WEIGHT, dtype=np.float64)


def _counting_noise(means: np.ndarray, ceilings: np.ndarray) -> np.ndarray:
    """The variance of saturated values with these means, for Poisson counts in the median cell."""
    slopes = np.maximum(1 - means / ceilings, 1e-3)
    return -ceilings * np.log(slopes) * slopes**2


def running_median(totals: np.ndarray, ratios: np.ndarray) -> np.ndarray:
    """The running median of the ratios in the order of the totals.

    A window holds all genes of a total or none, so the order of the genes plays no part.
    """
    order = np.argsort(totals)[np.count_nonzero(totals == 0) :]
    ordered, last = totals[order], len(order) - 1
    reach = max(min(N_LIKE_GENES, len(order) // 4), 1)
    ranks = np.append(np.arange(0, last, max(reach // 2, 1)), last)
    anchors, firsts = np.unique(ordered[ranks], return_index=True)
    starts = np.searchsorted(ordered, ordered[np.maximum(ranks[firsts] - reach, 0)], "left")
    stops = np.searchsorted(ordered, ordered[np.minimum(ranks[firsts] + reach, last)], "right")
    medians = [np.median(ratios[order[a:b]]) for a, b in zip(starts, stops, strict=True)]
    return np.interp(totals, anchors, medians)
