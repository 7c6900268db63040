"""Allows for a query's protocol, finds the cells that a reference lacks, and labels the others.

One cell has too few counts to tell either. So each batch's like cells are pooled, and protocol.py
compares the pools with the profiles in the reference's fit. The counts are then divided by the
batch's factors before any model sees them, which serves all embeddings alike.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import NamedTuple

import numpy as np
import scipy.sparse
from scipy.special import expit

from gpunorm.base.errors import InputError
from gpunorm.base.options import Labels
from gpunorm.base.progress import step
from gpunorm.device import Array, CpuDevice, single_threaded_blas, slices_of
from gpunorm.embeddings.default import embed
from gpunorm.embeddings.fit import Model, NewCells, PCAFit, StoredFit
from gpunorm.embeddings.integration import Integration
from gpunorm.embeddings.profiles import (
    directions,
    divided_by_gene,
    drawn_from_each,
    height_of,
    map_clusters,
    offsets_in,
    small_clusters,
    summed_genes,
)
from gpunorm.embeddings.protocol import Comparison, Pools, Reference, compare
from gpunorm.matrix import Counts, Rows, _cpu, _cuda
from gpunorm.matrix.disk.budget import require_for_groups
from gpunorm.stats.moments import by_batch, powers_of_rows
from gpunorm.stats.neighbours import nearest

# Pools are larger where there would be more than this many in all batches together.
CELLS_PER_POOL, MOST_POOLS = 25, 4000
# At most this many of a pool's cells are summed, so a large query is judged as a small one is.
MOST_SUMMED = 80
# Smaller batches are compared as one. Each that is compared at a time takes up to 100 MB or so.
FEWEST_IN_BATCH, BATCHES_AT_ONCE = 20, 4
# From this excess on, a pool's cells are judged one by one.
LEAST_EXCESS = 0.25
# A cell is like its pool with these log odds, until its own counts are seen.
PRIOR_LOG_ODDS = 2
CELLS_PER_VOTE = 100_000
# A new cell's score is made up for by at most one over this.
LEAST_SHARE = 0.2


class Mapped(NamedTuple):
    scores: np.ndarray
    #: From 0 to 1. Above a half, the reference has no such cells. It is NaN where it is not known.
    novelty: np.ndarray
    #: The winner of each cell's vote, or -1 without one; and its share of the votes.
    labels: np.ndarray
    confidence: np.ndarray


def map_cells(
    fit: StoredFit,
    cells: NewCells,
    batches: np.ndarray,
    labels: np.ndarray | None,
    n_neighbours: int,
    with_novelty: bool,
) -> Mapped:
    """New cells' scores, novelty and labels. Only an integration's scores allow for the protocol.

    `batches` has each cell's batch in the query. `labels` has a code for each of the fit's scores,
    and -1 for a cell that has no label.
    """
    model, counts, is_joined = fit.model, cells.counts, isinstance(fit, Integration)
    novelty, query = np.full(counts.n_cells, np.nan, np.float32), None
    is_corrected = is_joined or labels is not None
    if (is_corrected or with_novelty) and fit.profiles is not None and counts.totals.any():
        query = Query.of(fit, cells, batches, labels)
        novelty = query.novelty

    corrected = query.scores(model, cells) if query and is_corrected else model.scores(cells)
    scores = model.scores(cells) if query and is_corrected and not is_joined else corrected
    if model.feature_type == "peaks" and isinstance(fit, PCAFit):
        corrected = corrected / _share_of_others(fit)
    if isinstance(fit, Integration):
        # A type that the reference lacks would be drawn onto one that it has.
        scores = fit.joined(corrected, np.where(novelty > 0.5, -1, batches), counts.device)

    voted, confidence = np.full(counts.n_cells, -1), np.zeros(counts.n_cells)
    if labels is not None:
        # The vote is on the scores before Harmony's step, which draws a batch of one type toward
        # the types beside it.
        is_labelled, pools = labels >= 0, None if query is None else query.pools
        known, new = _as_compared(fit.scores[is_labelled], corrected, pools, model.metric)
        found = nearest(known, new, n_neighbours, metric="cosine", device=counts.device)
        voted, confidence = _vote(labels[is_labelled][found.indices])
        voted[counts.totals == 0], confidence[counts.totals == 0] = -1, 0
    return Mapped(scores, novelty, voted, confidence)


def _share_of_others(fit: PCAFit) -> np.ndarray:
    """For each component, the share of a fitted cell's score that a like new cell gets.

    With far more peaks than cells, each cell's own noise has helped to set the axes.
    """
    (n_cells, n_comps), model, found = fit.scores.shape, fit.model, fit.variance.sum()
    noise = (found / max(fit.variance_ratio.sum(), 1e-300) - found) / max(n_cells - n_comps, 1)
    squares = fit.variance + (0 if model.mean is None else model.mean @ model.loadings) ** 2
    return np.maximum(1 - noise / np.maximum(squares, 1e-300), LEAST_SHARE).astype(np.float32)


# The query beside the reference's profiles.


@dataclass(frozen=True)
class Query:
    """What a query's counts say when they are compared with a reference's profiles."""

    #: Each cell's batch. The factors are batches x the query's genes.
    batches: np.ndarray
    factors: np.ndarray
    #: Each cell's pool of like cells, or -1 if it is empty.
    pools: np.ndarray
    novelty: np.ndarray

    @classmethod
    @step("Comparing with the reference")
    def of(
        cls, fit: StoredFit, cells: NewCells, batches: np.ndarray, labels: np.ndarray | None
    ) -> "Query":
        counts, profiles, in_full = cells.counts, fit.profiles, isinstance(fit, Integration)
        assert profiles is not None
        rng, genes = np.random.default_rng(0), summed_genes(counts)
        clusters = profiles.clusters_of(fit.scores if labels is None else fit.scores[labels >= 0])
        labels = clusters if labels is None else labels[labels >= 0]
        batches = _without_small(batches, counts.totals > 0)
        pools, offsets = _pooled(counts, Labels(batches, np.arange(batches.max() + 1)), rng)
        shape = len(offsets) - 1, counts.n_genes
        require_for_groups(shape[0], 8 * shape[0] * shape[1])

        factors, found = np.ones(shape, np.float32), list[Comparison]()
        with single_threaded_blas():  # so that the result is the same on any number of threads
            reference = Reference.of(profiles, cells.fitted_genes[genes], clusters, labels)
        summed = _summed(counts, genes, pools, offsets, rng)
        while some := list(islice(summed, BATCHES_AT_ONCE)):
            for each in CpuDevice().map(lambda own: compare(own, reference, in_full=in_full), some):
                factors[len(found), genes] = each.factors
                found.append(replace(each, marked=scipy.sparse.csr_array(each.marked)))
        excess = _excess_of_cells(counts, genes, pools, found)
        return cls(batches, factors, pools, (excess / (1 + excess)).astype(np.float32))

    def scores(self, model: Model, cells: NewCells) -> np.ndarray:
        """The scores that the cells would have in the reference's protocol."""
        counts, factors, batches = cells.counts, self.factors, self.batches
        if model.batch_names is not None:  # a model allows for its own batches already
            factors = np.vstack([factors, np.ones_like(factors[0])])
            is_fitted = cells.batches < len(model.batch_names)
            batches = np.where(is_fitted, np.int32(len(factors) - 1), batches)

        def divided_totals(gene_weights: np.ndarray) -> np.ndarray:
            weights_of = (gene_weights.astype(np.float32) / factors).__getitem__
            return counts.stack(lambda rows, own: _totals(rows, own, weights_of), batches)

        # A size changes as the total does that it stands for, which may be a weighted one.
        before, after = counts.totals, (totals := divided_totals(counts.genes))
        if model.sizes is not None and model.sizes.moments is not None:
            weights = np.maximum(model.sizes.gene_weights(cells.fitted_genes), 0)
            before, after = counts.weighted_totals(weights), divided_totals(weights)
        sizes = cells.sizes * np.divide(after, before, out=np.ones(len(after)), where=before > 0)
        divided = divided_by_gene(counts, factors, batches, cells.columns >= 0)
        return model.scores(replace(cells, counts=replace(divided, totals=totals), sizes=sizes))


def _totals(rows: Rows, groups: Array, weights_of: Callable[[int], np.ndarray]) -> Array:
    """Each row's sum of count times weight, where each group has its own weights for the genes."""
    device, (order, runs) = rows.device, by_batch(rows.device, groups)
    totals, row_totals = device.xp.empty(len(rows)), device.kernels(_cpu, _cuda).row_totals
    for group, run in runs:
        totals[order[run]] = row_totals(rows[order[run]], device.asarray(weights_of(group)))
    return totals


def _without_small(batches: np.ndarray, has_counts: np.ndarray) -> np.ndarray:
    """Codes from 0, each of which has some cell with counts."""
    sizes = np.bincount(batches[has_counts], minlength=batches.max() + 1)
    merged = np.where(sizes < FEWEST_IN_BATCH, len(sizes), np.arange(len(sizes)))
    kept = np.unique(merged[sizes > 0])
    return np.searchsorted(kept, merged).clip(max=len(kept) - 1).astype(np.int32)[batches]


def _pooled(
    counts: Counts, batches: Labels, rng: np.random.Generator
) -> tuple[np.ndarray, list[int]]:
    """Each cell's pool, numbered batch by batch; and the offsets of the batches among the pools.

    They come from the query's own embedding, since the reference's lacks a new type's markers.
    """
    try:
        scores = embed(counts).scores
    except InputError:  # too few cells or genes differ
        scores = np.zeros((counts.n_cells, 1), np.float32)
    has_counts, height = counts.totals > 0, height_of(scores, "euclidean")
    size = max(CELLS_PER_POOL, int(has_counts.sum()) // MOST_POOLS)
    pools, offsets = np.full(counts.n_cells, -1, np.int32), [0]
    for own in batches.members(has_counts):
        centres, clusters = small_clusters(scores[own], height, size, rng)
        pools[own] = offsets[-1] + clusters
        offsets.append(offsets[-1] + len(centres))
    return pools, offsets


def _summed(
    counts: Counts, genes: np.ndarray, pools: np.ndarray, offsets: list, rng: np.random.Generator
) -> Iterator[Pools]:
    """The sums of one batch after another, from one reading of some of their cells."""

    def add_up(rows: Rows, own: np.ndarray) -> list[np.ndarray]:
        device, bounds, ones = rows.device, offsets_in(own), rows.device.xp.ones(len(rows))

        def of_pools(some: slice) -> np.ndarray:
            sums = powers_of_rows(rows, ones, bounds[some.start : some.stop + 1])
            return device.to_host(sums.astype(np.float32)).take(genes, axis=1)

        per_tile = device.tile_bytes() // (32 * rows.n_genes)
        return device.map(of_pools, slices_of(len(bounds) - 1, per_tile))

    cells = np.flatnonzero(pools >= 0)
    cells = cells[drawn_from_each(pools[cells], MOST_SUMMED, rng)]
    n_cells, pools_per_batch = np.bincount(pools[cells]), np.diff(offsets)
    batch, table = 0, np.zeros((2, pools_per_batch[0], len(genes)), np.float32)
    for own, part in map_clusters(counts, cells, pools[cells], add_up):
        for pool, sums in enumerate(chain(*part), own[0]):
            if pool == offsets[batch + 1]:
                yield Pools(table[0], table[1], n_cells[offsets[batch] : pool])
                batch += 1
                table = np.zeros((2, pools_per_batch[batch], len(genes)), np.float32)
            table[:, pool - offsets[batch]] += sums.T
    yield Pools(table[0], table[1], n_cells[offsets[batch] :])


def _excess_of_cells(
    counts: Counts, genes: np.ndarray, pools: np.ndarray, batches: list[Comparison]
) -> np.ndarray:
    """A pool's excess, times the chance that the cell has the pool's marked genes too.

    So known cells stay known when they share a pool with a few of a new type.
    """
    of_pools = np.concatenate([each.excess for each in batches])
    excess = np.where(pools >= 0, of_pools[pools], np.nan)
    cells = np.flatnonzero(excess > LEAST_EXCESS)
    if not len(cells):
        return excess
    cells = cells[np.argsort(pools[cells], kind="stable")]
    suspects, places = np.unique(pools[cells], return_inverse=True)
    marked = scipy.sparse.vstack([each.marked for each in batches], format="csr")[suspects]
    n_genes = counts.n_genes

    def mask_of(suspect: int) -> np.ndarray:
        mask = np.zeros(n_genes, bool)
        mask[genes[marked.indices[marked.indptr[suspect] : marked.indptr[suspect + 1]]]] = True
        return mask

    def in_marked_genes(rows: Rows, own: np.ndarray) -> np.ndarray:
        return rows.device.to_host(_totals(rows, rows.device.asarray(own), mask_of))

    parts = map_clusters(counts, cells, places, in_marked_genes)
    own_counts = np.concatenate([part for _, part in parts])
    gain, loss = np.concatenate([each.evidence for each in batches])[pools[cells]].T
    excess[cells] *= expit(PRIOR_LOG_ODDS + gain * own_counts - loss * counts.totals[cells])
    return excess


# The neighbours' vote.


def _as_compared(
    known: np.ndarray, new: np.ndarray, pools: np.ndarray | None, metric: str
) -> tuple[np.ndarray, np.ndarray]:
    """The cells' directions. New ones go up to halfway to their pool's mean, which has less noise.

    The pull fades fast with the angle between them, so a rare cell among others keeps its place.
    """
    height = height_of(known, metric)
    known, new = directions(known, height), directions(new, height)
    if pools is not None:
        ones, rows = np.ones(len(pools), np.float32), pools + 1  # the first is of empty cells
        members = scipy.sparse.csr_array((ones, rows, np.arange(len(pools) + 1)))
        means = members.T @ new / np.maximum(members.sum(axis=0), 1)[:, None]
        units = means / np.maximum(np.linalg.norm(means, axis=1, keepdims=True), 1e-30)
        for part in slices_of(len(new), CELLS_PER_VOTE):
            cosines = (new[part] * units[rows[part]]).sum(axis=1, keepdims=True)
            new[part] += np.maximum(cosines, 0) ** 4 * means[rows[part]]
    return known, new


def _vote(voters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The commonest label of each row, and its share. On a tie, the nearer voters win."""
    winners, k = np.empty(len(voters), np.intp), voters.shape[1]
    for part in slices_of(len(voters), CELLS_PER_VOTE):
        weights = np.tile(1 + np.linspace(0.5, 0, k) / k, part.stop - part.start)
        offsets = np.arange(0, len(weights) + 1, k)
        votes = scipy.sparse.csr_array((weights, voters[part].flatten(), offsets))
        votes.sum_duplicates()
        starts = votes.indptr[:-1]  # SciPy's own argmax goes through the rows in Python
        most = np.maximum.reduceat(votes.data, starts).repeat(np.diff(votes.indptr))
        best = np.flatnonzero(votes.data == most)
        winners[part] = votes.indices[best[best.searchsorted(starts)]]
    return winners, (voters == winners[:, None]).mean(axis=1)
