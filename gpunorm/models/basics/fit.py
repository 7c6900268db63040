"""BASiCS, step by step."""

from collections.abc import Iterable
from typing import Any, Literal

import numpy as np

from gpunorm.base.errors import ConvergenceError
from gpunorm.base.options import (
    CellOption,
    ConcentrationOption,
    GeneOption,
    Seed,
    SpikeInOption,
    as_count,
    as_gene_mask,
    as_generator,
    as_labels,
    require_choice,
)
from gpunorm.device import Array
from gpunorm.factors.pooling import pooled_size_factors
from gpunorm.factors.spike_ins import as_concentrations, as_spike_ins
from gpunorm.matrix import Counts, as_counts
from gpunorm.matrix.entries import Entries
from gpunorm.matrix.scaling.normalize import stored
from gpunorm.matrix.transform import Entrywise
from gpunorm.matrix.view import View
from gpunorm.models.basics import limits
from gpunorm.models.basics.capture import modal_s
from gpunorm.models.basics.likelihood import Likelihood
from gpunorm.models.basics.mode import Mode, find_mode
from gpunorm.models.basics.model import Model, Point, prior_centres, starting_point
from gpunorm.models.basics.result import BasicsFit
from gpunorm.models.basics.sampler import sample
from gpunorm.models.basics.summaries import summarize
from gpunorm.stats.sizes import cells_with_counts, centred, in_genes

FEWEST_DRAWS = 20


def basics(
    counts: Counts,
    *,
    spike_ins: SpikeInOption = None,
    spike_concentration: ConcentrationOption = None,
    batch: CellOption = None,
    genes: GeneOption = None,
    estimate: Literal["mcmc", "mode"] = "mcmc",
    n_draws: int = 1000,
    burn_in: int = 200,
    thin: int = 1,
    rng: Seed = 0,
    log: bool = True,
) -> BasicsFit:
    """A Bayesian model of the genes' and the spike-ins' counts, without the regression on means.

    Vallejos, Marioni and Richardson (2015), PLoS Computational Biology 11:e1004333.

    Parameters
    ----------
    spike_ins
        A mask or column numbers.
    spike_concentration
        Each spike-in's amount in a cell. The priors are made for numbers of molecules.
    batch
        One label a cell. Each batch has its own technical overdispersion, theta.
    genes
        A mask or column numbers: the genes to fit. All genes are normalized.
    estimate
        `"mcmc"` for posterior medians with intervals, or `"mode"` for the posterior mode alone.
    n_draws, burn_in, thin
        The draws to keep, the sweeps before the first, and the sweeps from one to the next.
    rng
        The seed of the chain.
    log
        Give log(1 + normalized value).
    """
    require_choice(estimate, ("mcmc", "mode"), "estimate")
    n_draws = as_count(n_draws, "n_draws", FEWEST_DRAWS)
    burn_in, thin = as_count(burn_in, "burn_in", 0), as_count(thin, "thin")
    generator = as_generator(rng)
    spikes = as_spike_ins(counts, spike_ins, "basics")
    amount = as_concentrations(spike_concentration, spikes, "basics").sum()
    own = in_genes(spikes.own, genes)
    cells, columns = cells_with_counts(own), np.flatnonzero(own.genes)
    batches, batch_names = _resolve_batches(batch, counts.n_cells, cells)
    limits.require_enough(len(cells), len(columns))
    length = (n_draws, burn_in + n_draws * thin) if estimate == "mcmc" else (0, 0)
    limits.check_size(counts.device, len(cells), len(columns), *length)

    model, start = build_model(own, cells, spikes.totals[cells], amount, batches)
    mode = find_mode(model, start)
    overall: dict[str, Any]
    if estimate == "mode":
        found, overall = _at_mode(model, mode), {"converged": True}
    else:
        found, overall = _from_draws(
            sample(model, mode, n_draws, burn_in, thin, generator), n_draws
        )

    fields: dict[str, Any] = {"prior_log_mu": _spread(model.prior_log_mu, columns, counts.n_genes)}
    for name, values in found.items():
        if name.startswith(("mu", "delta")):
            fields[name] = _spread(values, columns, counts.n_genes)
        else:
            fields[name] = values if "theta" in name else _spread(values, cells, counts.n_cells)
    sizes, nu = np.nan_to_num(fields["phi_nu"]), np.nan_to_num(fields["nu"])
    normalized = _denoised(counts, spikes.columns, sizes, nu, log)
    return BasicsFit(normalized, centred(sizes), batches=batch_names, **(fields | overall))


def _resolve_batches(
    batch: Any, n_cells: int, cells: np.ndarray
) -> tuple[np.ndarray, np.ndarray | None]:
    if batch is None:
        return np.zeros(len(cells), np.intp), None
    labels = as_labels(batch, n_cells, "batch")
    present, batches = np.unique(labels.codes[cells], return_inverse=True)
    return batches, labels.names[present]


def build_model(
    own: Counts, cells: np.ndarray, spike_totals: np.ndarray, amount: float, batches: np.ndarray
) -> tuple[Model, Point]:
    """The model of the given cells, and where to start the search for its mode."""
    dense = stored(own).taking(np.flatnonzero(own.genes)).on_host(np.float32)[cells]
    checked = as_counts(dense, own.device, check=lambda counts, _: None)
    factors = pooled_size_factors(
        checked, clusters=None, max_cluster_size=limits.CELLS_POOLED_AT_ONCE
    ).size_factors
    del checked
    dense = np.ascontiguousarray(dense.T)
    centres = prior_centres(dense, factors, spike_totals / amount)
    model = Model(Likelihood(own.device, dense), spike_totals, amount, batches, centres)
    return model, starting_point(model, factors)


def _at_mode(model: Model, mode: Mode) -> dict[str, np.ndarray]:
    if not mode.converged:
        raise ConvergenceError(
            "The search for the posterior mode of 'basics' did not converge. Drop the genes and "
            'cells with hardly any counts, or use estimate="mcmc" or method="spike_in".'
        )
    s = modal_s(mode.point.log_nu, mode.point.log_theta[model.batches])
    return {name: np.exp(values) for name, values in mode.point.logarithms(s).items()}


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
    return found, {"converged": limits.check_mixing(summaries), "rhat": rhat}


def _spread(values: np.ndarray, places: np.ndarray, length: int) -> np.ndarray:
    result = np.full((length, *values.shape[1:]), np.nan)
    result[places] = values
    return result


def _denoised(
    counts: Counts, spike_ins: np.ndarray, sizes: np.ndarray, nu: np.ndarray, log: bool
) -> View:
    """Cells with a size of 0 become 0."""
    kinds = counts.device.asarray(as_gene_mask(spike_ins, counts.n_genes), np.int32)
    divisors = np.column_stack([sizes, nu])
    multipliers = np.divide(1, divisors, out=np.zeros(divisors.shape), where=divisors > 0)

    def quotients(entries: Entries, multipliers: Array) -> Array:
        return entries.values * multipliers[entries.rows, kinds[entries.genes]]

    return View.sparse(counts, Entrywise, quotients, log, per_cell=(multipliers,))
