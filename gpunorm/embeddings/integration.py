"""Joins batches: by a factor for each gene and batch, and then by Harmony.

A protocol catches each gene with its own efficiency, so a batch effect is mostly one such factor.
With size times factor in place of a cell's size, a saturated value has the same expectation in
every batch, and zeros stay zero. The factors are fitted within clusters, which keeps a batch's mix
of types out of them. Harmony then removes what is left, such as effects that differ by type.
"""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from gpunorm.base.errors import InputError, warn
from gpunorm.base.options import Labels
from gpunorm.base.progress import step
from gpunorm.device import Device, single_threaded_blas
from gpunorm.embeddings.default import Embedding, Plan
from gpunorm.embeddings.harmony import Clusters, harmony, place
from gpunorm.embeddings.profiles import drawn_from_each, height_of, small_clusters
from gpunorm.matrix import Counts, Matrix, View, evenly, stored
from gpunorm.matrix.subset import restricted_sample
from gpunorm.stats.fit import require_any_counts
from gpunorm.stats.moments import as_batches, group_sums

# The factors are fitted to a sample. Each batch has an equal part of it, but not too small a one.
SAMPLE_SIZE, LEAST_PER_BATCH = 8000, 60
# Batches are built alike if the cosine of their covariances reaches this. Sorted lineages share a
# few technical axes, and mostly stay below it. It takes some cells to tell, and not all batches.
LEAST_LIKENESS, FEWEST_FOR_AXES, MOST_COMPARED = 0.8, 20, 2000
# Clusters are small, so that a type which only one batch has gets its own.
CELLS_PER_CLUSTER = 60
# A batch shares a cluster in full if its part of it is within this factor of the other batches'.
# Beyond that, its cells' weight falls with this power.
SHARED_WITHIN, SHARING_POWER = 2.5, 4
# A batch that shares less than this of its cells may share only strays. Its factors fade to 1.
LEAST_SHARED = 0.3
# These counts are added above and below each ratio, which draws a rare gene's factors to 1.
PRIOR_COUNTS = 3
# For whole batches it is this many for each cell, which spares the markers of a type that one has.
START_PRIOR = 0.2
N_SWEEPS = 8
# A larger difference is more likely one between types.
LARGEST_FACTOR = 8
# In a cell's size, a gene at this quantile of abundance counts half, and higher ones ever less.
ABUNDANT_QUANTILE = 0.9
# A gene's noise is taken to grow by this many times the variance of its log factors.
LEFT_OVER = 4
# Harmony's rounds. Once there are factors, batches lie close, and further rounds would only draw
# cells to like types that their batch lacks.
FIRST_ROUNDS, LATER_ROUNDS = 10, 2


@dataclass(frozen=True)
class Integration(Embedding):
    """The fit of `gpunorm.pp.integrate`. Its scores are Harmony's, and its loadings and variances
    those of the PCA before it. Its model gives the scores on those axes, at factors of 1."""

    kind = "integrate"
    #: The parts of Harmony's `Clusters`.
    cluster_centres: np.ndarray = field(kw_only=True, repr=False)
    cluster_sizes: np.ndarray = field(kw_only=True, repr=False)
    cluster_sums: np.ndarray = field(kw_only=True, repr=False)

    def transform(self, X: Matrix, **options: Any) -> np.ndarray:
        raise InputError(
            "A cell's integrated scores depend on the rest of its batch. Place new batches with "
            'gpunorm.pp.project(query, reference, key="X_integrated").'
        )

    def joined(self, scores: np.ndarray, batches: np.ndarray, device: Device) -> np.ndarray:
        """The model's scores of new batches, moved to where like fitted cells lie."""
        clusters = Clusters(self.cluster_centres, self.cluster_sizes, self.cluster_sums)
        return place(scores, batches, clusters, device)


def integrate(
    counts: Counts,
    columns: list[Labels],
    n_comps: int | None,
    rng: np.random.Generator,
    *,
    genes: Any = None,
    n_top_genes: int | None = None,
    size_factors: Any = None,
) -> tuple[Integration, Labels, np.ndarray]:
    """The integrated embedding, the `combined` batches, and their factors as batches x genes.

    Each of `columns` has a kind of batch, with no unused name.
    """
    batches, codes = combined(columns), np.column_stack([each.codes for each in columns])
    sizes = _steady_totals(counts) if size_factors is None else size_factors
    plan = Plan.of(counts, genes, n_top_genes, batches, sizes)
    n_comps = plan.n_comps(n_comps)
    if len(batches.names) == 1:
        warn("All cells are in one batch, so there is nothing to integrate.")
        factors = np.ones((1, counts.n_genes), np.float32)
    else:
        factors = _fitted_factors(plan, batches, codes, rng)
    fields = _reweighted(plan, factors, batches).embedded(n_comps, rng, factors, batches.codes)
    # Most peaks are so rare that their factors stay near 1, which leaves more to Harmony.
    n_rounds = FIRST_ROUNDS if plan.of_peaks else LATER_ROUNDS
    with step("Joining the batches"):
        scores, clusters = harmony(fields["scores"], codes, counts.device, rng, n_rounds=n_rounds)
    fields |= {f"cluster_{name}": part for name, part in clusters._asdict().items()}
    fields["scores"] = scores
    fields["_model"] = replace(fields["_model"], with_size_factors=size_factors is not None)
    return Integration(**fields), batches, factors


def combined(columns: list[Labels]) -> Labels:
    """The combinations of the columns' labels that occur."""
    batches, *others = columns
    for other in others:
        width = len(other.names)
        pairs, codes = np.unique(batches.codes * np.int64(width) + other.codes, return_inverse=True)
        names = [f"{batches.names[pair // width]}, {other.names[pair % width]}" for pair in pairs]
        batches = Labels(codes.astype(np.int32), np.array(names, object))
    return batches


def _steady_totals(counts: Counts) -> np.ndarray:
    """Totals in which no gene has much more say than another that is fairly abundant.

    A few genes, such as hormones or those of ribosomes, take much of a plain total. Their share
    differs by type and by protocol at once, which no factor for each batch can follow.
    """
    require_any_counts(counts)
    of_genes = counts.gene_totals * counts.genes
    abundant = np.quantile(of_genes[of_genes > 0], ABUNDANT_QUANTILE)
    weights = counts.genes / (1 + of_genes / abundant)
    return counts.weighted_totals(weights * of_genes.sum() / np.sum(weights * of_genes))


def _reweighted(plan: Plan, factors: np.ndarray, batches: Labels) -> Plan:
    """Gives less weight to genes whose factors differ.

    A low factor enlarges a gene's counting noise. And the more a gene differs between batches, the
    more of that depends on the cell's type, and is left.
    """
    shares = np.bincount(batches.codes, plan.sizes > 0)[:, None] / np.count_nonzero(plan.sizes)
    own = factors[:, plan.genes[plan.order]]
    logs = np.log(own) - (shares * np.log(own)).sum(axis=0)
    noise = (shares / own).sum(axis=0) * (1 + LEFT_OVER * (shares * logs**2).sum(axis=0))
    scales = (noise**-0.5).astype(np.float32)
    weights, offsets = plan.saturation.weights * scales, plan.saturation.offsets * scales
    return replace(plan, saturation=replace(plan.saturation, weights=weights, offsets=offsets))


@step("Fitting the batches' factors")
def _fitted_factors(
    plan: Plan, batches: Labels, codes: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Batches x genes. A gene that does not count, or a batch of empty cells, has factors of 1."""
    counts, n_batches = plan.counts, len(batches.names)
    cells, most = np.flatnonzero(plan.sizes), max(SAMPLE_SIZE // n_batches, LEAST_PER_BATCH)
    present = np.unique(batches.codes[cells], return_inverse=True)[1]
    cells = np.sort(cells[drawn_from_each(present, most, rng)])
    counted = np.flatnonzero(counts.genes & (counts.gene_totals > 0))
    sample = restricted_sample(counts, counted, cells)
    sizes, own = plan.sizes[cells], Labels(batches.codes[cells], batches.names)
    chosen, factors = plan.genes[plan.order], np.ones((n_batches, counts.n_genes), np.float32)
    few, n_comps = evenly(np.arange(len(cells)), SAMPLE_SIZE), plan.n_comps(None)
    for_axes = sample if len(few) == len(cells) else restricted_sample(sample, chosen, few)

    def fit(genes: np.ndarray, clusters: Labels, prior: float = PRIOR_COUNTS) -> None:
        view = stored(sample).taking(genes)
        factors[:, genes] = factors_within(view, sizes, own, clusters, prior)

    def embedded() -> tuple[np.ndarray, np.ndarray]:
        saturation = plan.saturation.with_factors(factors)
        axes, shrinkage = saturation.axes(
            for_axes, sizes[few], own.codes[few], n_comps, rng, plan.of_peaks
        )
        scores = saturation.projected(sample, sizes, own.codes, axes)
        return scores * shrinkage.astype(np.float32), shrinkage

    def clustered(scores: np.ndarray, n_rounds: int) -> Labels:
        scores = harmony(scores, codes[cells], counts.device, rng, n_rounds=n_rounds).scores
        height = height_of(scores, "euclidean")
        centres, nearest = small_clusters(scores, height, CELLS_PER_CLUSTER, rng)
        return Labels(nearest, np.arange(len(centres)))

    # Harmony cannot join batches that lie as far apart as types do. Factors from whole batches
    # can, but they would also join sorted lineages. So only batches that are built alike get them.
    fit(chosen, as_batches(None, len(cells)), START_PRIOR * len(cells) / n_batches)
    scores, shrinkage = embedded()
    # Among peaks, a component of noise belongs to a few cells, and so to one batch.
    if not (alike := _are_built_alike(scores / (1 if plan.of_peaks else shrinkage), own)).all():
        factors[~alike] = 1
        scores = embedded()[0]
    fit(chosen, clustered(scores, FIRST_ROUNDS))
    fit(counted, clustered(embedded()[0], LATER_ROUNDS))
    return factors


def _are_built_alike(scores: np.ndarray, batches: Labels) -> np.ndarray:
    """For each batch, whether its cells spread along the same axes as those of most others do."""
    n_cells = np.bincount(batches.codes, minlength=len(batches.names))
    alike, judged = np.zeros(len(n_cells), bool), np.flatnonzero(n_cells >= FEWEST_FOR_AXES)
    if len(judged) < 2:
        return alike
    groups = np.split(scores[np.argsort(batches.codes, kind="stable")], np.cumsum(n_cells)[:-1])
    with single_threaded_blas():
        spreads = np.array([np.atleast_2d(np.cov(groups[each].T)) for each in judged])
        noise = np.median(np.linalg.eigvalsh(spreads), axis=1)
        signal = (spreads - noise[:, None, None] * np.eye(scores.shape[1])).reshape(len(judged), -1)
        signal /= np.maximum(np.linalg.norm(signal, axis=1, keepdims=True), 1e-300)
        cosines = signal @ signal[:MOST_COMPARED].T
    alike[judged] = np.quantile(cosines, 0.25, axis=1, method="lower") >= LEAST_LIKENESS
    return alike


def factors_within(
    counts: View, sizes: np.ndarray, batches: Labels, clusters: Labels, prior: float = PRIOR_COUNTS
) -> np.ndarray:
    """Batches x genes, from the model: count = size * cluster's level * batch's factor.

    Its likelihood needs only the sums by cluster and by batch, and none by both.
    """
    shape = len(clusters.names), len(batches.names)
    places = np.ravel_multi_index((clusters.codes, batches.codes), shape)
    n_cells = np.bincount(places, minlength=shape[0] * shape[1]).reshape(shape)
    weights = _sharing(n_cells).ravel()[places]
    exposures = np.bincount(places, weights * sizes, n_cells.size).reshape(shape).astype(np.float32)
    of_clusters = group_sums(counts, clusters, weights).astype(np.float32)
    of_batches = group_sums(counts, batches, weights).astype(np.float32)
    shares = (n_cells.sum(axis=0) / n_cells.sum()).astype(np.float32)

    factors, found, logs = np.ones_like(of_batches), of_batches + prior, np.empty_like(of_batches)
    with single_threaded_blas():  # so that the result is the same on any number of threads
        for _ in range(N_SWEEPS):
            levels = of_clusters / np.maximum(exposures @ factors, 1e-20)
            np.matmul(exposures.T, levels, out=factors)  # in place, for hundreds of batches
            factors += prior
            np.divide(found, factors, out=factors)
            factors /= np.exp(shares @ np.log(factors, out=logs))
    # Counts over their factors keep their total, by which new cells are sized.
    if (total := of_batches.sum(dtype=np.float64)) > 0:
        factors *= np.float32((of_batches / factors).sum(dtype=np.float64) / total)
    shared = np.bincount(batches.codes, weights, shape[1]) / np.maximum(n_cells.sum(axis=0), 1)
    if (doubtful := shared < LEAST_SHARED).any():
        factors[doubtful] **= (shared[doubtful, None] / LEAST_SHARED) ** 2
    return factors.clip(1 / LARGEST_FACTOR, LARGEST_FACTOR, out=factors)


def _sharing(n_cells: np.ndarray) -> np.ndarray:
    """Clusters x batches: how far the batch shares the cluster with the others, from 0 to 1.

    Where it has far more cells or far fewer than they suggest, either its cells or theirs are
    likely strays of another type.
    """
    in_batch = n_cells.sum(axis=0)
    others = n_cells.sum(axis=1, keepdims=True) - n_cells
    expected = others * in_batch / np.maximum(in_batch.sum() - in_batch, 1)
    ratios = (n_cells + 1) / (expected + 1)
    return np.minimum(SHARED_WITHIN * np.minimum(ratios, 1 / ratios), 1) ** SHARING_POWER
