"""Explains a query batch's counts by the reference's profiles, and a factor for each gene.

The batch comes as pools of like cells. A pool's counts are taken to be

    a mixture of the reference's profiles  x  the batch's factor for each gene

since a protocol catches each gene with its own efficiency, in all types alike. The mixtures and the
factors are fitted in turn. What a pool still has in excess marks a type that the reference lacks.

Factors could explain any one type away. So they are bounded by how far the batch departs from the
reference in the genes that hardly differ between types. Only a gene that departs in unlike types
may have any factor.
"""

from dataclasses import dataclass

import numpy as np

from gpunorm.embeddings.profiles import Profiles, counts_per_molecule

N_ROUNDS, N_MIXING_STEPS, N_FACTOR_STEPS = 3, 10, 4
# The mixtures are fitted to the genes that differ most between profiles.
N_MIXED_GENES = 1000
# The pools that fit best, with this share of the cells, are the measure of the others.
TRUSTED_SHARE = 0.1
# Pooled counts vary by this much beyond Poisson noise, so that no abundant gene decides a fit.
DISPERSION = 0.1
# In a fit, a count is cut off at this many times its expectation, and this many counts more.
LARGEST_RATIO, SPARE_COUNTS = 3, 3
# A gene with fewer counts in a batch, both found and expected, tells nothing.
FEWEST_COUNTS = 5
# A gene's log factor stays within this many times the spread.
LARGEST_DEVIATION = 4
# Pools are of unlike types from this share of the reference's variance on.
LEAST_DIVERSITY = 0.15
# A mixture may miss a gene by this share of its variance between profiles.
# Such errors mostly cancel in a batch that has this share of the reference's variance.
MISMATCH, FULL_BREADTH = 0.25, 0.5
# Counts are corrected by at most this factor, up or down.
LARGEST_CORRECTION = 8
# A gene is in excess from this many times its expectation on, in the reference's own protocol.
# In another, that widens by twice the spread of the log factors, up to the usual one.
LEAST_FOLD, USUAL_SPREAD = 1.75, 0.4
# The excess from which a pool is unknown, in the reference's own protocol. Another, from this
# spread on, gets an allowance. That grows as the pool's patchwork falls, down to the least.
OWN_LIMIT, FOREIGN_SPREAD, ALLOWANCE, LEAST_PATCHWORK = 0.0007, 0.25, 0.0007, 0.25
# With more counts a molecule than this on either side, they are reads, which get more allowance.
MOST_PER_MOLECULE, ALLOWANCE_FOR_READS = 4, 2.5
# A profile is filled up to this many cells, or to this share of its label if that is less.
FILLED_CELLS, FILLED_SHARE = 60, 0.15


@dataclass(frozen=True)
class Pools:
    """A batch's pools of like cells."""

    #: Pools x genes: the sums of the counts, and of their squares.
    sums: np.ndarray
    squares: np.ndarray
    n_cells: np.ndarray


@dataclass(frozen=True)
class Comparison:
    #: What each gene's counts are to be divided by, to be like the reference's.
    factors: np.ndarray
    #: Each pool's excess, over that from which it is unknown.
    excess: np.ndarray
    #: Pools x genes: the mask of the genes in excess.
    marked: np.ndarray
    #: Pools x 2. A count in those genes adds the first to the log odds that a cell is like its
    #: pool, and not like the mixture. Every count takes off the second.
    evidence: np.ndarray


def compare(pools: Pools, reference: "Reference", *, in_full: bool) -> Comparison:
    """The factors of a batch, and what its pools have in excess of the reference.

    With `in_full`, a batch of many types has its markers corrected too. It then mixes better with
    the reference, but a model that does not level off high counts gives worse labels.
    """
    unit = counts_per_molecule(pools.sums, pools.squares, pools.n_cells)
    pools = Pools(pools.sums / unit, pools.squares / unit**2, pools.n_cells)
    totals, n_genes = pools.sums.sum(axis=0), pools.sums.shape[1]
    is_used = np.maximum(totals, reference.overall * totals.sum()) >= FEWEST_COUNTS
    used = np.flatnonzero(is_used if is_used.any() else totals >= 0)
    batch = _Batch(pools, reference, used, in_full)
    factors = _Factors(np.zeros(len(used), np.float32), np.zeros(len(used)), 0)
    batch.mix(factors)  # the first mixtures start from nothing, and take twice as many steps
    for _ in range(N_ROUNDS):
        batch.mix(factors)
        factors = batch.factors(factors, _trust(batch.excess(factors)[0], pools.n_cells))
    batch.mix(factors)
    excess, is_marked = batch.excess(factors)

    # Another protocol, donor or handling leaves some excess in every type. But a known type's pool
    # is a mixture of like profiles, while a new type is patched together from unlike ones.
    patchwork = _variances(batch.mixtures, reference.places)
    allowance = ALLOWANCE / np.maximum(patchwork, LEAST_PATCHWORK) ** 2
    if max(unit, reference.counts_per_molecule) > MOST_PER_MOLECULE:
        allowance *= ALLOWANCE_FOR_READS
    limits = OWN_LIMIT + allowance * min(factors.spread / FOREIGN_SPREAD, 1) ** 2
    corrections, marked = np.ones(n_genes, np.float32), np.zeros(pools.sums.shape, bool)
    corrections[used] = np.exp(factors.cautious).clip(1 / LARGEST_CORRECTION, LARGEST_CORRECTION)
    marked[:, used] = is_marked
    found = (batch.sums * is_marked).sum(axis=1) + 1e-9
    expected = (batch.mixed * np.exp(factors.logs) * is_marked).sum(axis=1) + 1e-9
    evidence = np.log(found / expected), (found - expected) / pools.sums.sum(axis=1)
    return Comparison(corrections, excess / limits, marked, np.column_stack(evidence) / unit)


def _trust(excess: np.ndarray, n_cells: np.ndarray) -> np.ndarray:
    """The pools' weights for the factors: next to none if they fit far worse than the best."""
    order = np.argsort(excess, kind="stable")
    best = excess[order[np.searchsorted(np.cumsum(n_cells[order]), TRUSTED_SHARE * n_cells.sum())]]
    return (1 / (1 + (excess / (OWN_LIMIT + 2 * best)) ** 2) ** 2).astype(np.float32)


@dataclass(frozen=True)
class Reference:
    """The profiles of a reference's labelled cells, in the genes that a query has."""

    #: Profiles x genes, as shares of the counts; and the shares over all clusters.
    shares: np.ndarray
    overall: np.ndarray
    #: Profiles x clusters: where each profile's counts come from. And the clusters' molecules.
    sources: np.ndarray
    depths: np.ndarray
    #: Each profile's share of the cells, and its place. The places have a variance of 1.
    weights: np.ndarray
    places: np.ndarray
    #: Each gene's variance of log shares between the profiles, less that of counting noise.
    variances: np.ndarray
    #: The genes in order of how much they differ between the profiles.
    ranks: np.ndarray
    counts_per_molecule: float

    @classmethod
    def of(
        cls, profiles: Profiles, genes: np.ndarray, clusters: np.ndarray, labels: np.ndarray
    ) -> "Reference":
        """`clusters` and `labels` are those of the labelled cells that the reference now has."""
        n_labels = int(labels.max()) + 1
        pairs = clusters.astype(np.int64) * n_labels + labels
        table = np.bincount(pairs, minlength=len(profiles.centres) * n_labels).reshape(-1, n_labels)
        present = np.flatnonzero(table.any(axis=1))
        table, centres = table[present], profiles.centres[present]
        means = profiles.means(genes)[present]
        per_cell = np.maximum(means.sum(axis=1), np.float32(1e-3))
        summed = (profiles.n_summed[present] / profiles.counts_per_molecule).astype(np.float32)
        depths = per_cell * summed
        weights = (table.sum(axis=1) / table.sum()).astype(np.float32)
        overall = weights @ means / (weights @ per_cell)

        expected = depths[:, None] * overall
        deviations = (means * (depths / per_cell)[:, None] - expected) ** 2
        deviations /= expected + DISPERSION * expected**2 + 0.5
        ranks = np.argsort(np.argsort(-deviations.sum(axis=0), kind="stable"))

        sources = _filled(table, centres) * per_cell
        sources /= sources.sum(axis=1, keepdims=True)
        evidence = 1 / (sources**2 @ (1 / depths))[:, None]
        sums = sources / per_cell @ means * evidence
        logs = np.log((sums + 1) / (evidence * overall + 1))
        noise = weights @ (sums / (sums + 1) ** 2)
        variances = np.maximum(weights @ logs**2 - (weights @ logs) ** 2 - noise, 0)
        # A twentieth of a count for each gene, so that nothing is impossible.
        prior = (0.95 * len(genes) * overall + 0.05) / 20
        shares = (sums + prior) / (evidence + prior.sum())
        places = centres - weights @ centres
        places /= np.sqrt(weights @ (places**2).sum(axis=1)) + 1e-6
        of_genes = variances, ranks, profiles.counts_per_molecule
        return cls(shares, overall, sources, depths, weights, places, *of_genes)


def _filled(table: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """Profiles x clusters: the cells that each takes, first its own and then its label's nearest.

    A few stray cells under another type's label do not make their own type a known one, since they
    are outnumbered in their profile. A rare type with a label of its own is left as it is.
    """
    sizes, labels = table.sum(axis=1), table.argmax(axis=1)
    wanted = np.maximum(np.minimum(FILLED_SHARE * table.sum(axis=0)[labels], FILLED_CELLS), sizes)
    order = np.argsort(((centres[:, None] - centres) ** 2).sum(axis=2), axis=1, kind="stable")
    offered = sizes[order] * (labels[order] == labels[:, None])
    taken = np.clip(wanted[:, None] - (offered.cumsum(axis=1) - offered), 0, offered)
    return np.take_along_axis(taken, np.argsort(order, axis=1), axis=1).astype(np.float32)


@dataclass(frozen=True)
class _Factors:
    #: The log factors under which excess is judged.
    logs: np.ndarray
    #: Those by which counts are corrected. A type's markers are shrunk further, since a mixture
    #: that is slightly off would pass for a factor, and would draw the cells toward itself.
    cautious: np.ndarray
    #: The standard deviation of the log factors, among genes that hardly differ between types.
    spread: float


class _Batch:
    """Some genes of a batch's pools, and the mixtures that have been fitted to them so far."""

    def __init__(
        self, pools: Pools, reference: Reference, genes: np.ndarray, in_full: bool
    ) -> None:
        self.in_full = in_full
        self.reference, self.n_cells = reference, pools.n_cells.astype(np.float32)
        self.sums = pools.sums.take(genes, axis=1)
        self.shares = reference.shares.take(genes, axis=1)
        self.variances = reference.variances[genes]
        self.telling = np.argsort(reference.ranks[genes])[:N_MIXED_GENES]
        # A sum less two standard errors, as if two more cells had none. So it is 0 for what one
        # or two cells have, however much.
        scatter = pools.squares.take(genes, axis=1) - self.sums**2 / (self.n_cells[:, None] + 2)
        self.least = np.maximum(self.sums - 2 * np.sqrt(np.maximum(scatter, self.sums)), 0)
        roots = np.sqrt(self.sums)
        self.gene_weights = roots / np.maximum(roots.sum(axis=1, keepdims=True), 1)
        #: Pools x profiles, in counts; and the pools x genes that those give without factors.
        self.mixtures = (self.sums.sum(axis=1, keepdims=True) + 1) * reference.weights
        self.mixed = self.mixtures @ self.shares

    def mix(self, factors: _Factors) -> None:
        """Multiplicative steps toward the negative binomial's likeliest mixtures."""
        multipliers, mixtures = np.exp(factors.logs), self.mixtures
        shares = self.shares[:, self.telling] * multipliers[self.telling]
        sums = self.sums[:, self.telling]
        for _ in range(N_MIXING_STEPS):
            expected = mixtures @ shares
            weights = 1 / (1 + DISPERSION * expected)
            ratios = (_cut(sums, expected) / expected * weights) @ shares.T / (weights @ shares.T)
            # The power takes longer steps. The floor keeps a profile from being lost for good.
            mixtures = np.maximum(mixtures * ratios**1.5, np.float32(1e-4))
        mixed = mixtures @ self.shares
        expected = mixed * multipliers
        weights = 1 / (1 + DISPERSION * expected)
        found = (_cut(self.sums, expected) * weights).sum(axis=1, keepdims=True)
        scales = (found + 1e-3) / (expected * weights).sum(axis=1, keepdims=True)
        self.mixtures, self.mixed = mixtures * scales, mixed * scales

    def excess(self, factors: _Factors) -> tuple[np.ndarray, np.ndarray]:
        """Each pool's share of counts beyond the most that is explained, and the genes with any.

        Genes weigh by the roots of their counts, so that many markers outweigh an abundant gene.
        One gene makes no type, so it counts for at most three times the others.
        """
        reference, expected = self.reference, self.mixed * np.exp(factors.logs)
        # What one count of the reference amounts to in the pool, which sets the profiles' error.
        unit = (self.mixtures @ (reference.sources**2 @ (1 / reference.depths)))[:, None]
        fold = np.float32(LEAST_FOLD * np.exp(2 * min(factors.spread, USUAL_SPREAD)))
        most = fold * (expected + np.sqrt(expected * unit) + unit)
        beyond = 1 - most / np.maximum(self.least, most)
        shares = beyond * self.gene_weights
        whole = shares.sum(axis=1)
        return np.minimum(whole, 4 * (whole - shares.max(axis=1))), beyond > 0

    def factors(self, before: _Factors, trust: np.ndarray) -> _Factors:
        logs, noise = self._ratios(np.exp(before.logs), trust)
        is_sure = noise <= max(0.05, np.quantile(noise, min(100 / len(noise), 1)))
        is_steady = is_sure & (self.variances <= np.median(self.variances[is_sure]))
        logs -= np.median(logs[is_steady])
        observed = (1.48 * np.median(np.abs(logs[is_steady]))) ** 2
        variance = max(float(observed - np.median(noise[is_steady])), 1e-4)

        priors = variance + np.clip(self._diversity(trust) / LEAST_DIVERSITY - 1, 0, 1)
        bounds = LARGEST_DEVIATION * np.sqrt(priors)
        lenient = np.clip(logs * priors / (priors + noise / 4), -bounds, bounds)
        breadth = _variances((trust * self.n_cells)[None], self._places())[0] * self.in_full
        mismatch = MISMATCH * max(1 - breadth / FULL_BREADTH, 0) * self.variances
        cautious = logs * priors / (priors + noise + mismatch)
        return _Factors(lenient.astype(np.float32), cautious, float(np.sqrt(variance)))

    def _ratios(self, start: np.ndarray, trust: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each gene's log ratio of found to mixed counts, in most pools; and its variance."""
        for _ in range(N_FACTOR_STEPS):
            weights = trust[:, None] / (1 + DISPERSION * (expected := self.mixed * start))
            found = (weights * _cut(self.sums, expected)).sum(axis=0)
            mixed = (weights * self.mixed).sum(axis=0)
            start = (found + 0.1) / (mixed + 0.1)
        whole = trust @ self.mixed
        half_count = mixed / whole / 2
        drawn_on = trust @ self.mixtures @ self.reference.sources
        in_query = np.maximum(whole, trust @ self.sums)
        in_reference = in_query * drawn_on.sum() / (drawn_on**2 @ (1 / self.reference.depths))
        noise = 1 / (in_query + 0.5) + 1 / (in_reference + 0.5)
        return np.log((found + half_count) / (mixed + half_count)), noise

    def _diversity(self, trust: np.ndarray) -> np.ndarray:
        """For each gene, the variance of the places of those pools that have twice too much."""
        weights = (self.least > 2 * self.mixed) * (trust * self.n_cells)[:, None]
        return _variances(weights.T, self._places())

    def _places(self) -> np.ndarray:
        return self.mixtures @ self.reference.places / self.mixtures.sum(axis=1, keepdims=True)


def _variances(weights: np.ndarray, points: np.ndarray) -> np.ndarray:
    """The points' variance under each row of weights."""
    weights = weights / (weights.sum(axis=1, keepdims=True) + np.float32(1e-9))
    return weights @ (points**2).sum(axis=1) - ((weights @ points) ** 2).sum(axis=1)


def _cut(sums: np.ndarray, expected: np.ndarray) -> np.ndarray:
    return np.minimum(sums, LARGEST_RATIO * expected + SPARE_COUNTS)
