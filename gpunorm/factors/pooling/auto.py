"""`method="auto"`: pooled factors where the counts support them, and sounder ones elsewhere."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpunorm.base.options import takes
from gpunorm.factors.pooling.design import Options, least_stable_size, resolve_design
from gpunorm.factors.pooling.pooled import (
    POOLED,
    Estimator,
    PooledFactors,
    WithinGroups,
    as_result,
    pool_within_groups,
)
from gpunorm.factors.pooling.refined import REFINED
from gpunorm.factors.pooling.rescaling import LEAST_GENES, group_levels
from gpunorm.factors.pooling.solver import FADING_NOISE
from gpunorm.factors.simple import default_factors
from gpunorm.matrix import Counts
from gpunorm.matrix.checks.droplets import refuse_empty_droplets
from gpunorm.stats.fit import FactorFit, in_genes

# Noise is a standard error, as a share of the factor. The first is harmless, the second too much.
# Between them, pooling must correct the totals by this many times its noise.
HARMLESS_NOISE, MOST_NOISE, LEAST_GAIN = 0.03, 0.07, 2
# Batches of fewer cells make small groups, for which the refined method tends to be chosen.
SMALL_BATCH = 5000
LIBRARY = Estimator("library", ("library_size", "library_size"), lambda within: within.totals)


@dataclass(frozen=True, kw_only=True)
class ChosenFactors(PooledFactors):
    #: The method that gave the factors, and why, as a clause.
    method: str
    reason: str

    def chosen_options(self) -> dict[str, Any]:
        return super().chosen_options() | {"method": self.method}

    def notes(self) -> dict[str, str]:
        return {"requested": "auto", "reason": self.reason}


@takes(Options)
def automatic_size_factors(counts: Counts, **options: Any) -> FactorFit:
    """Pooled, refined or library-size factors. All start from one pooling, so choosing is cheap."""
    given = Options(**options)
    if counts.feature_type != "genes":
        return default_factors(in_genes(counts, given.genes), given.batch)
    refuse_empty_droplets(counts, given.batch)
    design = resolve_design(counts, given)
    n_batches = 1 if design.batches is None else design.batches.max() + 1
    are_small = n_batches > 1 and len(design.cells) < SMALL_BATCH * n_batches
    within = pool_within_groups(replace(design, expects_dispersions=bool(are_small)))
    estimator, reason = _choose(within)
    result = as_result(within, given, estimator)
    return ChosenFactors(**vars(result), method=estimator.name, reason=reason)


def _choose(within: WithinGroups) -> tuple[Estimator, str]:
    if not within.design.positive:
        return POOLED, "`positive=False` asks for its unconstrained solution"
    if (n_genes := within.n_genes) < LEAST_GENES:
        return LIBRARY, f"too few genes ({n_genes}) to assume that most are alike in all cells"
    sizes, noise = within.groups.sizes, within.overall_noise
    n_cells, largest_pool = sizes.sum(), within.design.pool_sizes[-1]
    stable = (sizes >= least_stable_size(within.design.pool_sizes)).all()
    if 2 * sizes[sizes >= largest_pool].sum() < n_cells:
        # Without the large pools, the noise is up to twice what is foreseen.
        if stable and 2 * (typical := np.median(within.on_host().errors)) <= HARMLESS_NOISE:
            # A few failed cells are the lesser harm where pooling corrects the rest by far more.
            if noise > HARMLESS_NOISE and _correction(within) < 2 * LEAST_GAIN * noise:
                return REFINED, "the clusters are small, and some cells too shallow to be pooled"
            reason = f"the clusters are small, but so deep that pooling adds {typical:.1%} noise"
            return POOLED, reason
        if n_cells < largest_pool:  # also too few for the gene weights of the refined method
            return LIBRARY, f"too few cells ({n_cells}) to tell their composition from noise"
        return REFINED, f"most cells are in clusters of under {largest_pool}, the largest pool size"
    if within.ill_posed.any():
        return REFINED, f"pooling is unstable in a cluster of {sizes[within.ill_posed].min()} cells"
    if n_shallow := _too_shallow(within):
        return REFINED, f"{n_shallow:,} cells are too shallow to be pooled with their clusters"
    if noise > MOST_NOISE:
        return REFINED, f"with so few counts or genes, pooling would add about {noise:.0%} noise"
    if (shift := _dependence_on_genes(within)) > MOST_NOISE:
        return REFINED, f"pooled clusters would shift by {shift:.0%} with the choice of genes"

    correction = _correction(within)
    balance = f"pooling corrects the totals by about {correction:.1%}, and adds {noise:.1%} noise"
    if noise > HARMLESS_NOISE and correction < LEAST_GAIN * noise:
        return REFINED, f"{balance}, which is too little gain"
    return POOLED, balance


def _too_shallow(within: WithinGroups) -> int:
    """How many cells pooling fails although it suits most; 0 unless they add harmful noise."""
    device = within.groups.device
    errors = device.xp.minimum(within.errors, 1)
    failed = errors[errors > FADING_NOISE[1]]
    harmful = float((failed**2).sum()) > HARMLESS_NOISE**2 * len(errors)
    return len(failed) if harmful and np.median(device.to_host(errors)) <= MOST_NOISE else 0


def _correction(within: WithinGroups) -> float:
    """How far pooling moves the totals beyond its own error, judged by the cells it knows best."""
    xp, ratios = within.groups.device.xp, POOLED.factors(within) / within.totals
    changes, errors = xp.log(ratios[ratios > 0]), xp.minimum(within.errors[ratios > 0], 1)
    weights = 1 / xp.maximum(errors, MOST_NOISE) ** 2
    weights /= weights.sum()
    changes -= (weights * changes).sum()
    return float(np.sqrt(max(float((weights * (changes**2 - errors**2)).sum()), 0)))


def _dependence_on_genes(within: WithinGroups) -> float:
    """How far the clusters move against one another when `min_mean` is halved.

    In shallow cells, most of the genes that reach it can be those that a cluster has raised.
    """
    design, (_, profiles, sizes) = within.design, within.clusters
    first, second = (
        group_levels(replace(design, min_mean=least), profiles, sizes, None)
        for least in (design.min_mean, design.min_mean / 2)
    )
    return float(np.sqrt(np.cov(np.log(first / second), aweights=sizes, ddof=0)))
