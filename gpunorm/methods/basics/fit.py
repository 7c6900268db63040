"""BASiCS from the counts to its estimates, with the limits of its size and its chain's checks."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import scipy.fft

from gpunorm.base import options
from gpunorm.base.errors import ConvergenceError, InputError, warn
from gpunorm.base.settings import in_words
from gpunorm.device import Array, CpuDevice, Device, slices_of
from gpunorm.factors.pooling.pooled import pooled_size_factors
from gpunorm.factors.simple import SpikeIns, as_concentrations, as_spike_ins
from gpunorm.matrix import Counts, Entries, Entrywise, View, as_counts, stored
from gpunorm.matrix.memory import BYTES_PER_ENTRY as POOLING_BYTES_PER_ENTRY
from gpunorm.methods.basics.model import Likelihood, Model, Point, modal_s, prior_centres
from gpunorm.methods.basics.sampler import find_mode, sample
from gpunorm.stats.fit import (
    FactorAndValueFit,
    InObs,
    InUns,
    InVar,
    cells_with_counts,
    centred,
    in_genes,
)

FEWEST_CELLS, FEWEST_GENES, FEWEST_DRAWS = 3, 3, 20

#: An interval holds this share of the draws.
LEVEL = 0.95
#: R-hat compares this many consecutive parts of the chain.
N_PARTS = 4
VALUES_PER_TILE = 1 << 18

# The dense counts in float32; on the host also a sorted copy, masks, and the distinct counts.
DEVICE_BYTES_PER_ENTRY, HOST_BYTES_PER_ENTRY = 4, 16
#: The priors come from pooled factors, for which this many cells are read at once.
CELLS_POOLED_AT_ONCE = 3000
#: Cells x genes x sweeps: about a quarter of an hour on one CPU thread.
LONG_RUN = 2e11
FEWEST_EFFECTIVE_DRAWS, LARGEST_RHAT = 50, 1.1
#: Among thousands of parameters, a few fail any diagnostic by chance.
TOLERATED_SHARE = 0.01


@dataclass(frozen=True)
class BasicsFit(FactorAndValueFit):
    """Estimates are posterior medians, or the mode. They are NaN for what was not fitted.

    Only sampling gives an `_interval`, the two ends of the shortest one that holds 95% of the
    draws, and an `_ess`, the number of independent draws that the chain is worth.
    """

    #: Counts over phi nu, and spike-ins over nu: amounts, in the unit of the concentrations.
    normalized: View
    #: Phi nu, scaled to average 1.
    size_factors: np.ndarray
    converged: InUns[bool]
    #: The centre of the prior of log mu.
    prior_log_mu: InVar
    #: The gene's mean amount.
    mu: InVar
    #: The gene's biological overdispersion.
    delta: InVar
    #: The cell's mRNA content, which averages 1.
    phi: InObs
    #: The cell's counts for each unit of amount.
    nu: InObs
    #: The expected nu.
    s: InObs
    phi_nu: InObs
    #: Each batch's technical overdispersion, in the order of `batches`.
    theta: InUns[np.ndarray]
    batches: InUns[np.ndarray] | None = None

    mu_interval: InVar | None = None
    delta_interval: InVar | None = None
    phi_interval: InObs | None = None
    nu_interval: InObs | None = None
    s_interval: InObs | None = None
    phi_nu_interval: InObs | None = None
    theta_interval: InUns[np.ndarray] | None = None

    mu_ess: InVar | None = None
    delta_ess: InVar | None = None
    phi_ess: InObs | None = None
    nu_ess: InObs | None = None
    s_ess: InObs | None = None
    phi_nu_ess: InObs | None = None
    theta_ess: InUns[np.ndarray] | None = None

    #: By parameter, the largest split R-hat. It is near 1 where the parts of the chain agree.
    rhat: InUns[dict[str, float]] | None = None


def basics(
    counts: Counts,
    *,
    spike_ins: options.SpikeInOption = None,
    spike_concentration: options.ConcentrationOption = None,
    batch: options.CellOption = None,
    genes: options.GeneOption = None,
    estimate: Literal["mcmc", "mode"] = "mcmc",
    n_draws: int = 1000,
    burn_in: int = 200,
    thin: int = 1,
    rng: options.Seed = 0,
    log: bool = True,
) -> BasicsFit:
    """A Bayesian model of the genes' and the spike-ins' counts, without the regression on means.

    Vallejos, Marioni and Richardson (2015), PLoS Computational Biology 11:e1004333.
    """
    options.require_choice(estimate, ("mcmc", "mode"), "estimate")
    n_draws = options.as_count(n_draws, "n_draws", FEWEST_DRAWS)
    burn_in, thin = options.as_count(burn_in, "burn_in", 0), options.as_count(thin, "thin")
    generator = options.as_generator(rng)
    spikes = as_spike_ins(counts, spike_ins, "basics")
    amount = as_concentrations(spike_concentration, spikes, "basics").sum()
    own = in_genes(spikes.own, genes)
    cells, columns = cells_with_counts(own), np.flatnonzero(own.genes)
    batches, batch_names = np.zeros(len(cells), np.intp), None
    if batch is not None:
        labels = options.as_labels(batch, counts.n_cells, "batch")
        present, batches = np.unique(labels.codes[cells], return_inverse=True)
        batch_names = labels.names[present]
    length = (n_draws, burn_in + n_draws * thin) if estimate == "mcmc" else (0, 0)
    check_size(counts.device, len(cells), len(columns), *length)

    model, start = _build_model(own, cells, spikes.totals[cells], amount, batches)
    mode = find_mode(model, start)
    if estimate == "mcmc":
        draws = sample(model, mode, n_draws, burn_in, thin, generator)
        found, overall = _from_draws(draws, n_draws)
    elif mode.converged:
        s = modal_s(mode.point.log_nu, mode.point.log_theta[model.batches])
        found = {name: np.exp(values) for name, values in mode.point.logarithms(s).items()}
        overall = {"converged": True}
    else:
        raise ConvergenceError(
            "The search for the posterior mode of 'basics' did not converge. Drop the genes and "
            'cells with hardly any counts, or use estimate="mcmc" or method="spike_in".'
        )

    fields: dict[str, Any] = {"prior_log_mu": _spread(model.prior_log_mu, columns, counts.n_genes)}
    for name, values in found.items():
        if name.startswith(("mu", "delta")):
            fields[name] = _spread(values, columns, counts.n_genes)
        else:
            fields[name] = values if "theta" in name else _spread(values, cells, counts.n_cells)
    sizes, nu = np.nan_to_num(fields["phi_nu"]), np.nan_to_num(fields["nu"])
    normalized = _denoised(counts, spikes, np.column_stack([sizes, nu]), log)
    return BasicsFit(normalized, centred(sizes), batches=batch_names, **(fields | overall))


def check_size(device: Device, n_cells: int, n_genes: int, n_draws: int, n_sweeps: int) -> None:
    """Refuses counts that are too few, or too many for the memory. Warns of a long run."""
    if n_cells < FEWEST_CELLS or n_genes < FEWEST_GENES:
        raise InputError(
            f"The method 'basics' needs at least {FEWEST_CELLS} cells with counts and "
            f"{FEWEST_GENES} genes besides the spike-ins, but has {n_cells:,} and {n_genes:,}. Use "
            'method="spike_in".'
        )
    entries, draws = n_cells * n_genes, 4 * n_draws * (2 * n_genes + 4 * n_cells)
    pooling = POOLING_BYTES_PER_ENTRY * min(n_cells, CELLS_POOLED_AT_ONCE) * n_genes
    for holder, needed in (
        (device, DEVICE_BYTES_PER_ENTRY * entries + pooling),
        (CpuDevice(), HOST_BYTES_PER_ENTRY * entries + draws),
    ):
        if needed > (free := holder.free_bytes()):
            raise InputError(
                f"The method 'basics' holds all {n_cells:,} x {n_genes:,} counts, zeros included, "
                f"and its draws in memory. That needs {in_words(needed)}, but {holder.describe()} "
                f'has {in_words(free)} free. Choose fewer `genes`, or use method="spike_in" or '
                '"pooled", which stream.'
            )
    if entries * n_sweeps > LONG_RUN:
        warn(
            f"Sampling will pass {n_sweeps:,} times over {n_cells:,} x {n_genes:,} counts, which "
            f"takes one CPU thread about {entries * n_sweeps / LONG_RUN / 4:,.1f} hours. "
            'estimate="mode" is far faster, and so is a choice of fewer `genes`.'
        )


def _build_model(
    own: Counts, cells: np.ndarray, spike_totals: np.ndarray, amount: float, batches: np.ndarray
) -> tuple[Model, Point]:
    """The model of the given cells, and where to start the search for its mode."""
    dense = stored(own).taking(np.flatnonzero(own.genes)).on_host(np.float32)[cells]
    checked = as_counts(dense, own.device, check=lambda counts, _: None)
    pooled = pooled_size_factors(checked, clusters=None, max_cluster_size=CELLS_POOLED_AT_ONCE)
    del checked
    dense, factors = np.ascontiguousarray(dense.T), pooled.size_factors
    centres = prior_centres(dense, factors, spike_totals / amount)
    model = Model(Likelihood(own.device, dense), spike_totals, amount, batches, centres)
    log_mu = np.log((model.likelihood.gene_totals + 1) / factors.sum())
    log_nu, log_theta = np.log(spike_totals / amount), np.zeros(batches.max() + 1)
    start = Point(log_mu, np.zeros(len(log_mu)), np.log(factors), log_nu, log_theta)
    return model, start.rescaled()


def _from_draws(
    draws: Iterable[tuple[Point, np.ndarray]], n_draws: int
) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """The estimates, and the diagnostics of the whole chain."""
    kept: dict[str, np.ndarray] = {}
    for index, (point, s) in enumerate(draws):
        for name, values in point.logarithms(s).items():
            if index == 0:
                kept[name] = np.empty((n_draws, len(values)), np.float32)
            kept[name][index] = values
    summaries = {name: summarize(values) for name, values in kept.items()}
    found: dict[str, np.ndarray] = {}
    for name, each in summaries.items():
        found |= {name: each.median, f"{name}_interval": each.interval, f"{name}_ess": each.ess}
    rhat = {name: float(each.rhat.max()) for name, each in summaries.items()}
    return found, {"converged": _check_mixing(summaries), "rhat": rhat}


def _spread(values: np.ndarray, places: np.ndarray, length: int) -> np.ndarray:
    result = np.full((length, *values.shape[1:]), np.nan)
    result[places] = values
    return result


def _denoised(counts: Counts, spikes: SpikeIns, divisors: np.ndarray, log: bool) -> View:
    """The counts over each cell's first divisor, the spike-ins' over its second; 0 if that is 0."""
    kinds = counts.device.asarray(options.as_gene_mask(spikes.columns, counts.n_genes), np.int32)
    multipliers = np.divide(1, divisors, out=np.zeros(divisors.shape), where=divisors > 0)

    def quotients(entries: Entries, multipliers: Array) -> Array:
        return entries.values * multipliers[entries.rows, kinds[entries.genes]]

    return View.sparse(counts, Entrywise, quotients, log, per_cell=(multipliers,))


@dataclass(frozen=True)
class Summary:
    """What the draws say of one parameter, for each gene, cell or batch."""

    median: np.ndarray
    #: Two columns: the ends of the shortest interval that holds 95% of the draws.
    interval: np.ndarray
    ess: np.ndarray
    rhat: np.ndarray


def summarize(log_draws: np.ndarray) -> Summary:
    """Summarizes the logarithms of a parameter's draws, given as draws x its values."""
    tiles = slices_of(log_draws.shape[1], VALUES_PER_TILE // len(log_draws))
    parts = [_summarize(np.ascontiguousarray(log_draws[:, tile].T, np.float64)) for tile in tiles]
    median, lower, upper, ess, rhat = np.concatenate(parts, axis=1)
    return Summary(median, np.column_stack([lower, upper]), ess, rhat)


def _summarize(chains: np.ndarray) -> np.ndarray:
    ordered = np.exp(np.sort(chains, axis=1))
    n_draws = chains.shape[1]
    span = min(round(LEVEL * n_draws), n_draws - 1)
    first = np.argmin(ordered[:, span:] - ordered[:, :-span], axis=1)
    rows = np.arange(len(chains))
    median = (ordered[:, (n_draws - 1) // 2] + ordered[:, n_draws // 2]) / 2
    lower, upper = ordered[rows, first], ordered[rows, first + span]
    return np.stack([median, lower, upper, _effective_sizes(chains), _split_rhat(chains)])


def _effective_sizes(chains: np.ndarray) -> np.ndarray:
    """How many independent draws each row is worth, by Geyer's initial monotone sequence."""
    n_draws = chains.shape[1]
    length = scipy.fft.next_fast_len(2 * n_draws, real=True)
    spectrum = scipy.fft.rfft(chains - chains.mean(axis=1, keepdims=True), length)
    covariances = scipy.fft.irfft(spectrum.real**2 + spectrum.imag**2, length)[:, :n_draws]
    pairs = covariances[:, 0 : n_draws - 1 : 2] + covariances[:, 1::2]
    summed = np.minimum.accumulate(np.maximum(pairs, 0), axis=1).sum(axis=1)
    moved = np.ptp(chains, axis=1) > 0
    times = 2 * summed / np.where(moved, covariances[:, 0], 1) - 1
    return np.where(moved, n_draws / np.maximum(times, 1), 1)


def _split_rhat(chains: np.ndarray) -> np.ndarray:
    length = chains.shape[1] // N_PARTS
    parts = chains[:, : N_PARTS * length].reshape(len(chains), N_PARTS, length)
    within = parts.var(axis=2, ddof=1).mean(axis=1)
    between = parts.mean(axis=2).var(axis=1, ddof=1)
    ratio = np.divide(between, within, out=np.full(len(chains), np.inf), where=within > 0)
    return np.sqrt((length - 1) / length + ratio)


def _check_mixing(summaries: dict[str, Summary]) -> bool:
    """Whether the chain has converged. Warns if it has not."""
    for name, summary in summaries.items():
        poor = (summary.ess < FEWEST_EFFECTIVE_DRAWS) | (summary.rhat > LARGEST_RHAT)
        if poor.mean() > TOLERATED_SHARE:
            warn(
                f"The chain of 'basics' has not converged: {np.count_nonzero(poor):,} of "
                f"{poor.size:,} values of {name} have under {FEWEST_EFFECTIVE_DRAWS} effective "
                f"draws or an R-hat over {LARGEST_RHAT}, so their intervals are unreliable. Raise "
                '`n_draws`, `thin` or `burn_in`, or use estimate="mode" or method="spike_in".'
            )
            return False
    return True
