"""Corrects each cluster's weighted totals, as far as its genes agree that they are off."""

import numpy as np

from gpunorm.clustering.merging import MIN_SIZE
from gpunorm.device import CpuDevice
from gpunorm.pooling.batches import combined
from gpunorm.pooling.rescaling import average_profiles, group_levels
from gpunorm.pooling.within import WithinGroups
from gpunorm.refined.common_ratio import common_ratios

# The few genes that reach `min_mean` in shallow cells are mostly the raised ones.
LEAST_GENES = 1000
# Pooling's level brings its noise along: this share of it brings a ninth of the variance.
POOLED_SHARE = 1 / 3
# A few abundant genes hardly move a weighted total. Genes that ask for more than this are thus the
# stray counts of clusters that have none in common, such as those of two species.
LARGEST_CORRECTION = np.log(8)


def group_corrections(
    within: WithinGroups, weights: np.ndarray, dispersions: np.ndarray
) -> np.ndarray:
    """The log of each group's multiplier."""
    units = _units(within)
    if not units.any():
        return np.zeros(len(units))
    sizes = np.bincount(units, within.groups.sizes)
    shares = sizes / sizes.sum()
    profiles = average_profiles(within.profiles, within.groups.sizes, units)
    fullest = np.argmax(np.diff(profiles.indptr))
    reference = int(fullest if within.reference is None else units[within.reference])
    others = [unit for unit in range(len(sizes)) if unit != reference]

    levels, doubts = np.zeros((2, len(sizes), 2))
    target = profiles[reference : reference + 1].toarray()[0]

    def compare(unit: int) -> None:
        profile, entries = np.zeros(len(target)), slice(*profiles.indptr[unit : unit + 2])
        profile[profiles.indices[entries]] = profiles.data[entries]
        genes = np.flatnonzero(profile + target > 0)
        pair = np.stack([profile[genes], target[genes]])
        abundant = _abundant(pair, within.design.min_mean)
        levels[unit], doubts[unit] = common_ratios(
            pair, sizes[[unit, reference]], dispersions[genes], abundant
        )

    CpuDevice().map(compare, others)
    doubts[reference] = np.median(doubts[others], axis=0)

    design, weighted = within.design, np.log(profiles @ weights)
    plain = np.log(group_levels(design.counts.device, profiles, reference, design.min_mean))
    asked = np.column_stack([levels, plain]) - weighted[:, None]
    asked -= asked[reference]
    asked[np.abs(asked[:, 0]) > LARGEST_CORRECTION] = 0
    return _restrained(asked - shares @ asked, doubts.min(axis=1), shares)[units]


def _restrained(asked: np.ndarray, doubts: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """The columns of `asked` are the corrections by abundant genes, by all genes and by pooling."""
    # The abundant genes can be the raised ones, and the rare ones the silenced. So a correction
    # goes no further than both the abundant genes and all genes ask.
    agreed = np.median(np.column_stack([asked[:, :2], np.zeros(len(asked))]), axis=1)
    agreed -= shares @ agreed
    signal = np.maximum(agreed**2, shares @ agreed**2)
    trust = signal / (signal + doubts**2)
    # Where the genes leave the level open, it goes partway from the weighted total to pooling's.
    fallback = POOLED_SHARE * np.clip(asked[:, 2], -doubts, doubts)
    return trust * agreed + (1 - trust) * fallback


def _units(within: WithinGroups) -> np.ndarray:
    """For each group, what shares its correction: its cluster, or a large batch's part of that."""
    parts = within.groups.parts
    is_large = np.bincount(parts, within.groups.sizes)[parts] >= MIN_SIZE
    return combined(within.parts.clusters[parts], np.where(is_large, parts + 1, 0))


def _abundant(pair: np.ndarray, min_mean: float) -> np.ndarray:
    """The genes by which pooling compares two profiles, or more."""
    depths = pair.sum(axis=1, keepdims=True)
    average = (pair / depths).mean(axis=0) * depths.mean()
    lowest_rank = max(len(average) - LEAST_GENES, 0)
    return average >= min(min_mean, np.partition(average, lowest_rank)[lowest_rank])
