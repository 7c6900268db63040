"""The scores of a method: of its embedding, its size factors and its differential expression."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import fdtrc
from scipy.stats import false_discovery_control, ttest_ind_from_stats
from sklearn.metrics import cohen_kappa_score, silhouette_score
from sklearn.model_selection import ShuffleSplit
from sklearn.utils.sparsefuncs import mean_variance_axis

from gpunorm.base.errors import InputError, listed
from gpunorm.simulation import estimation_error
from gpunorm.stats.neighbours import nearest

# Kappa is averaged over this many random splits, each of which tests this share of the cells.
N_SPLITS, TEST_SHARE = 100, 0.3
# The chance that too few of the searched neighbours are training cells is below 1e-18.
MOST_NEIGHBOURS, SEARCHED_NEIGHBOURS = 15, 75
# A label is rare below this share of the cells, and is scored if it has enough to win a vote.
RARE_SHARE, FEWEST_RARE_CELLS = 0.025, 10
# This many components are correlated with depth.
N_LEADING = 3
# The offsets are tested on genes with this mean and so many detections, in a type of so many cells.
LEAST_MEAN, FEWEST_DETECTIONS, FEWEST_IN_TYPE = 0.2, 5, 20
# In `compare`, that test is to take a fraction of a second.
MOST_CELLS, MOST_GENES = 500, 1000
MOST_STEPS, TOLERANCE, LEAST_DISPERSION = 50, 1e-3, 1e-6
# Genes are called at this rate, between groups of at least so many cells.
FALSE_DISCOVERY_RATE, FEWEST_CELLS = 0.05, 2


def label_scores(components: np.ndarray, labels: np.ndarray, seed: int) -> dict[str, float]:
    found = kappas(components, labels, seed)
    return {
        "silhouette": float(silhouette_score(components, labels)),
        "rare_recall": rare_recall(components, labels),
    } | ({"kappa": found.mean(), "kappa_sd": found.std()} if found.size else {})


def kappas(components: np.ndarray, labels: np.ndarray, seed: int) -> np.ndarray:
    """The kappa of Lytal, Ran and An (2020), for each split that tests more than one label."""
    # One search serves all splits, where a classifier would search anew for each.
    near = nearest(components, None, SEARCHED_NEIGHBOURS).indices
    splits, found = ShuffleSplit(N_SPLITS, test_size=TEST_SHARE, random_state=seed), []
    for train, test in splits.split(labels):
        if np.ptp(labels[test]) > 0:
            in_training = np.isin(near[test], train)
            is_near = in_training.cumsum(1) <= _n_neighbours(len(train))
            cells, ranks = np.nonzero(in_training & is_near)
            votes = np.zeros((len(test), labels.max() + 1), int)
            np.add.at(votes, (cells, labels[near[test[cells], ranks]]), 1)
            found.append(cohen_kappa_score(labels[test], votes.argmax(axis=1)))
    return np.array(found)


def rare_recall(components: np.ndarray, labels: np.ndarray) -> float:
    """The share of a rare label's cells that their neighbours vote into it, on average."""
    sizes = np.bincount(labels)
    is_rare = (sizes >= FEWEST_RARE_CELLS) & (sizes < RARE_SHARE * len(labels))
    if not is_rare.any():
        return np.nan
    own, voters = labels[is_rare[labels]], labels[_neighbours(components)[is_rare[labels]]]
    # Of labels with equal votes, that of the nearest cell wins.
    winners = (voters[:, :, None] == voters[:, None]).sum(axis=2).argmax(axis=1)
    hits = voters[np.arange(len(own)), winners] == own
    return float((np.bincount(own, hits, len(sizes))[is_rare] / sizes[is_rare]).mean())


def leading_correlation(components: np.ndarray, values: np.ndarray) -> float:
    leading = [each for each in components.T[:N_LEADING] if np.ptp(each) > 0]
    if not leading or np.ptp(values) == 0:
        return np.nan
    return float(np.abs(np.corrcoef(values, leading)[0, 1:]).max())


def neighbour_overlap(first: np.ndarray, second: np.ndarray) -> float:
    if len(first) < 2:
        return np.nan
    return (_neighbours(first)[:, :, None] == _neighbours(second)[:, None]).any(axis=2).mean()


def mixing(components: np.ndarray, shallow: np.ndarray) -> float:
    """The share of neighbours that have the other depth, over the share that chance would give."""
    n_cells, n_shallow = len(shallow), int(shallow.sum())
    if not 0 < n_shallow < n_cells:
        return np.nan
    across = shallow[_neighbours(components)] != shallow[:, None]
    return across.mean() * n_cells * (n_cells - 1) / (2 * n_shallow * (n_cells - n_shallow))


def log_ratio_spread(factors: np.ndarray, others: np.ndarray) -> float:
    both = (factors > 0) & (others > 0)
    return estimation_error(factors[both], others[both]) if both.sum() > 1 else np.nan


def _neighbours(components: np.ndarray) -> np.ndarray:
    return nearest(components, None, _n_neighbours(len(components))).indices


def _n_neighbours(n_cells: int) -> int:
    return min(MOST_NEIGHBOURS, int(np.sqrt(n_cells)))


@dataclass(frozen=True)
class OneType:
    """The cells and genes of one type, for the test of Lun, Bach and Marioni (2016).

    That needs no true factors: within a type, good ones leave nothing for library sizes to explain.
    So one set is the offset of a negative binomial model, and the other its covariate.
    """

    cells: np.ndarray
    #: The dense counts of those cells in the tested genes.
    counts: np.ndarray
    totals: np.ndarray

    def scores(self, factors: np.ndarray) -> dict[str, float]:
        usable = (factors := factors[self.cells]) > 0
        counts, factors, totals = self.counts[usable], factors[usable], self.totals[usable]
        counts = counts[:, testable(counts)]
        if len(counts) < FEWEST_IN_TYPE or not counts.size:
            return {}
        misfit = rejected_share(counts, factors, totals)
        switched = rejected_share(counts, totals, factors)
        return {"offset_misfit": misfit, "offset_gain": switched - misfit}


def largest_type(X: Any, own: np.ndarray, cells: pd.DataFrame, seed: int) -> OneType:
    """A sample of the largest label's cells and genes. `cells` is `Details.cells`, with labels."""
    rng, codes = np.random.default_rng(seed), cells["label"].cat.codes.to_numpy()
    chosen = rng.permutation(np.flatnonzero(codes == np.bincount(codes).argmax()))[:MOST_CELLS]
    genes = rng.permutation(np.flatnonzero(own & testable(X[chosen])))[:MOST_GENES]
    counts = X[chosen][:, genes].toarray().astype(np.float64)
    return OneType(chosen, counts, cells["library_size"].to_numpy()[chosen])


def testable(counts: Any) -> np.ndarray:
    """The mask of the genes with enough counts, for a dense or a sparse matrix."""
    totals, n_cells = (np.asarray(each.sum(axis=0)).ravel() for each in (counts, counts > 0))
    return (totals >= LEAST_MEAN * counts.shape[0]) & (n_cells >= FEWEST_DETECTIONS)


def rejected_share(counts: np.ndarray, offsets: np.ndarray, covariate: np.ndarray) -> float:
    """The share of genes that need the covariate. NaN if that is the same for all cells."""
    if np.ptp(np.log(covariate)) < 1e-9:
        return np.nan
    rates = false_discovery_control(covariate_p_values(counts, offsets, covariate))
    return float(np.mean(rates <= FALSE_DISCOVERY_RATE))


def covariate_p_values(
    counts: np.ndarray, offsets: np.ndarray, covariate: np.ndarray
) -> np.ndarray:
    """Each gene's likelihood ratio test, at its dispersion under the model with the covariate.

    Both sets of factors are positive, and enter as logarithms.
    """
    logs = np.log(covariate)
    design = np.column_stack([np.ones(len(logs)), (logs - logs.mean()) / logs.std()])
    start = np.outer(offsets, counts.sum(axis=0) / offsets.sum())
    full, dispersions = fit_means(counts, design, start)
    null, _ = fit_means(counts, design[:, :1], start, dispersions)
    widening = np.log1p(dispersions * full) - np.log1p(dispersions * null)
    gains = counts * np.log(full / null) - (counts + 1 / dispersions) * widening
    # The F distribution allows for the dispersion's own error, which matters among few cells.
    return fdtrc(1, len(counts) - 2, np.maximum(2 * gains.sum(axis=0), 0))


def fit_means(
    counts: np.ndarray, design: np.ndarray, start: np.ndarray, dispersions: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Fit the means by Newton's method, and in turn the dispersions, unless they are given."""
    means, (n_cells, n_terms) = start.copy(), design.shape
    pairs = (design[:, :, None] * design[:, None, :]).reshape(n_cells, -1)
    fitted = np.full(counts.shape[1], 0.1) if dispersions is None else dispersions.copy()
    active = np.arange(counts.shape[1])
    for _ in range(MOST_STEPS):
        y, mu, phi = counts[:, active], means[:, active], fitted[active]
        inflation = 1 + phi * mu
        hessians = (pairs.T @ (mu * (1 + phi * y) / inflation**2)).T.reshape(-1, n_terms, n_terms)
        gradients = (design.T @ ((y - mu) / inflation)).T[:, :, None]
        steps = np.linalg.solve(hessians + 1e-9 * np.eye(n_terms), gradients)[:, :, 0].T
        # Far from the optimum the likelihood is nearly straight, and a whole step would overshoot.
        changes = np.abs(steps).max(axis=0)
        means[:, active] = mu = mu * np.exp(design @ (steps / np.maximum(changes, 1)))
        if dispersions is None:
            fitted[active] = _nearer_dispersions(y, mu, phi, n_cells - n_terms)
            changes = np.maximum(changes, np.abs(fitted[active] - phi) / (phi + 0.01))
        if not (active := active[changes > TOLERANCE]).size:
            break
    return means, fitted


def _nearer_dispersions(
    counts: np.ndarray, means: np.ndarray, dispersions: np.ndarray, n_free: int
) -> np.ndarray:
    """Step towards the dispersions at which Pearson's statistic equals its degrees of freedom."""
    inflation = 1 + dispersions * means
    terms = (counts - means) ** 2 / (means * inflation)
    statistic, slope = terms.sum(axis=0), (terms * means / inflation).sum(axis=0)
    # Newton's step for the statistic's inverse, which is nearly straight in the dispersion.
    step = statistic * (statistic / n_free - 1) / np.maximum(slope, 1e-300)
    return np.maximum(dispersions + step, LEAST_DISPERSION)


@dataclass(frozen=True)
class Contrast:
    """Two labels, between which the genes are tested for differential expression."""

    groups: tuple[str, str]
    #: The mask of each group's cells.
    cells: list[np.ndarray]
    #: The mask of the cells' own genes that either group has counts of.
    genes: np.ndarray

    def calls(self, values: Any) -> np.ndarray:
        """For each tested gene: 1 if it is higher in the first group, -1 if lower, or else 0."""
        first, second = (_summary(values[cells][:, self.genes]) for cells in self.cells)
        with np.errstate(divide="ignore", invalid="ignore"):
            test = ttest_ind_from_stats(*first, *second, equal_var=False)
        # For a constant gene, the test would find the rounding of its means.
        p_values = np.where(np.isclose(first[0], second[0], atol=0), 1, test.pvalue)
        found = false_discovery_control(p_values) <= FALSE_DISCOVERY_RATE
        return (found * np.sign(first[0] - second[0])).astype(np.int8)


def _summary(values: Any) -> tuple[np.ndarray, np.ndarray, int]:
    n_cells = values.shape[0]
    mean, variance = mean_variance_axis(values.astype(float), axis=0)
    return mean, np.sqrt(np.maximum(variance, 0) * n_cells / (n_cells - 1)), n_cells


def choose_contrast(X: Any, own: np.ndarray, labels: pd.Series, groups: Any) -> Contrast | None:
    """The contrast of two `groups`; by default of the two largest, if they are large enough."""
    sizes = labels.value_counts(sort=False).sort_values(ascending=False, kind="stable")
    testable = list(sizes.index[sizes >= FEWEST_CELLS])
    if groups is None and len(testable) < 2:
        return None
    names = testable[:2] if groups is None else [str(name) for name in np.ravel(groups)]
    if len(names) != 2 or names[0] == names[1] or not set(names) <= set(testable):
        raise InputError(
            f"`groups` must be two different labels that each have {FEWEST_CELLS} or more of the "
            f"{len(labels):,} compared cells, not {groups!r}. Such labels are: {listed(testable)}."
        )
    cells = [(labels == name).to_numpy() for name in names]
    return Contrast((names[0], names[1]), cells, own & (X[cells[0] | cells[1]].getnnz(axis=0) > 0))


def overlaps(calls: pd.DataFrame) -> pd.DataFrame:
    """For each pair of methods, Jaccard's index of their calls; NaN if neither has any."""
    first, second = calls.to_numpy()[:, :, None], calls.to_numpy()[:, None, :]
    shared, either = ((first == second) & (first != 0)), ((first != 0) | (second != 0))
    return pd.DataFrame(shared.sum(axis=0), calls.columns, calls.columns) / either.sum(axis=0)
