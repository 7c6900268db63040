"""Fits GLM-PCA: from its start, through growing samples, to the sweeps over all cells."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from gpunorm.base import options
from gpunorm.base.errors import InputError, warn
from gpunorm.base.progress import progress
from gpunorm.device import Array, Device, DeviceLike, on_gpu_of_data, single_threaded_blas
from gpunorm.device.cuda import product
from gpunorm.embeddings.fit import Sizes
from gpunorm.embeddings.glmpca import _cpu, _cuda, steps
from gpunorm.embeddings.glmpca.model import (
    FIRST_LENGTHS,
    BatchSums,
    Cells,
    Genes,
    History,
    State,
    Task,
    ThetaSearch,
    Tile,
    as_covariates,
    first_thetas,
    make_design,
    sum_over_cells,
    sum_over_tiles,
)
from gpunorm.embeddings.glmpca.result import GLMPCA, Fitted, as_result
from gpunorm.matrix import Matrix, RowMatrix, Rows, as_counts, columns_of, stored
from gpunorm.matrix.subset import restricted, restricted_sample
from gpunorm.stats.fit import cell_sizes, chosen_genes, require_any_counts
from gpunorm.stats.moments import as_batches, group_sums
from gpunorm.stats.pca.components import as_n_comps, leading_by_passes

# Each component is one more number to estimate for every cell and gene. With less data for each,
# the fit follows the noise.
N_COMPS, GENES_PER_COMPONENT, CELLS_PER_COMPONENT = 30, 3, 15
# From here on, the time that approximate information matrices save is worth a few more sweeps.
MANY_CELLS = 10_000

# The total that a gene without counts in a batch is expected to have there.
ABSENT_TOTAL = 1e-6
# With fewer passes of the SVD, the number of sweeps and the optimum reached depend on the seed.
PASSES = 4
# Keeps the noise of rare genes from becoming large loadings.
SMALLEST_MEAN = 0.1


@on_gpu_of_data
def glm_pca(
    X: Matrix,
    n_comps: int | None = None,
    *,
    family: str = "poisson",
    theta: Any = None,
    genes: options.GeneOption = None,
    size_factors: options.CellOption = None,
    batch: options.CellOption = None,
    covariates: options.CellOption = None,
    penalty: float = 1.0,
    max_iter: int = 200,
    tol: float = 3e-5,
    rng: options.Seed = 0,
    device: DeviceLike = "auto",
) -> GLMPCA:
    """Embed the cells by GLM-PCA, which is fitted to the counts themselves and needs no logs.

    It finds the scores and loadings that make the counts most likely, and can allow for batches and
    covariates. Townes, Hicks, Aryee and Irizarry (2019), Genome Biology 20:295.

    Parameters
    ----------
    n_comps
        The number of components. By default 30, but no more than one for every 3 chosen genes that
        a typical cell detects, nor one for every 15 cells.
    family
        `"poisson"` or `"negative_binomial"`, whose variance is mean + mean^2 / theta.
    theta
        For the negative binomial: `"shared"` (the default) or `"per_gene"` to estimate it, or a
        number, or one number a gene.
    genes
        A boolean mask or column numbers: the genes to model.
    size_factors
        Each cell's size. By default its total over all genes.
    batch
        One label a cell. Each gene gets an intercept in each batch.
    covariates
        Cells x covariates, as numbers. Each gene gets a coefficient for each.
    penalty
        How strongly scores and loadings are kept small. With 0, the model also fits noise.
    max_iter
        The most sweeps, each of which improves all scores and loadings once.
    tol
        It stops when a sweep improves the fit by less than this share.
    rng
        The seed of the starting point. From 200,000 cells on, that is a fit to samples of them.

    Examples
    --------
    >>> gn.glm_pca(counts, 3).scores.shape
    (200, 3)
    """
    options.require_choice(family, ("poisson", "negative_binomial"), "family")
    if family == "poisson" and theta is not None:
        raise InputError('`theta` belongs to family="negative_binomial".')
    theta = "shared" if theta is None and family != "poisson" else theta
    penalty, tol = options.as_number(penalty, "penalty"), options.as_number(tol, "tol")
    max_iter = options.as_count(max_iter, "max_iter")
    counts = as_counts(X, device)
    require_any_counts(counts)
    chosen, sizes = chosen_genes(counts, genes), cell_sizes(counts, size_factors)
    thetas = first_thetas(theta, chosen, counts.n_genes)
    batches = as_batches(batch, counts.n_cells)
    values, names = as_covariates(covariates, counts.n_cells)
    design = make_design(sizes, batches, values, names)

    matrix = restricted(counts, chosen)
    gene_totals = group_sums(stored(matrix).taking(chosen), batches).T
    # A gene without counts has no optimum, and tells nothing about the cells.
    seen = np.flatnonzero(gene_totals.any(axis=1))
    supported = _supported_n_comps(gene_totals.sum(axis=1), counts.totals)
    n_comps = as_n_comps(n_comps, counts.n_cells, len(seen), supported)
    known = design.known_terms(sizes, batches.codes, values).astype(np.float32)
    cells = Cells(counts.device.asarray(np.pad(known, [(0, 0), (0, n_comps)])), batches.codes)
    intercepts = _null_intercepts(gene_totals, sizes, batches.codes)
    parameters = np.pad(intercepts, [(0, 0), (0, design.whitening.shape[1] + n_comps)])
    columns, put = columns_of(chosen, counts.n_genes), counts.device.asarray
    null = Genes(columns, parameters, len(batches.names), n_comps, thetas)
    model = null.moved(put).only(counts.device, put(seen), put(parameters[seen]))
    search = ThetaSearch(theta == "shared") if isinstance(theta, str) else None

    totals, n_live = gene_totals[seen].sum(axis=1), np.count_nonzero(sizes)
    task = Task(penalty, max_iter, tol, search, totals / n_live if n_live >= MANY_CELLS else None)
    generator = options.as_generator(rng)
    # Between the passes, BLAS's own threads would only make the rounding depend on their number.
    with single_threaded_blas():
        if samples := nested_samples(known, batches.codes, generator):
            model, cells, task = _from_samples(matrix, model, cells, task, samples, generator)
        else:
            model = _with_first_loadings(matrix, model, cells, totals, generator)
        history = _sweep(matrix, model, cells, task)
    if not history.converged:
        warn(f"GLM-PCA has not converged after {max_iter} sweeps. Raise `max_iter` or `penalty`.")
    # The other genes are summed where they lie, rather than sent to a GPU for that.
    whole = replace(counts, source=on_host) if (on_host := counts.source.on_host()) else counts
    fitted = Fitted(
        genes=history.last.genes.moved(counts.device.to_host),
        design=design,
        genes_in_totals=counts.genes,
        with_size_factors=size_factors is not None,
        with_batch=batch is not None,
        estimated_theta=search is not None,
        penalty=penalty,
        strengths=history.last.strengths,
        sizes=Sizes.of(whole, None if size_factors is None else sizes),
        batch_shares=np.bincount(batches.codes, counts.totals) / counts.totals.sum(),
    )
    return as_result(counts.device, history, fitted, chosen, null)


def _supported_n_comps(gene_totals: np.ndarray, cell_totals: np.ndarray) -> int:
    cell_totals = cell_totals[cell_totals > 0]
    n_detected = -np.expm1(-gene_totals * np.median(cell_totals) / cell_totals.sum()).sum()
    supported = min(n_detected / GENES_PER_COMPONENT, len(cell_totals) / CELLS_PER_COMPONENT)
    return int(np.clip(round(supported), 2, N_COMPS))


def _null_intercepts(gene_totals: np.ndarray, sizes: np.ndarray, batches: np.ndarray) -> np.ndarray:
    """The null model's intercepts, as genes x batches, from totals of that shape."""
    batch_sizes = np.bincount(batches, sizes, gene_totals.shape[1])
    batch_sizes = np.where(batch_sizes > 0, batch_sizes, sizes.sum())
    return np.log(np.maximum(gene_totals, ABSENT_TOTAL) / batch_sizes).astype(np.float32)


def _with_first_loadings(
    counts: RowMatrix, genes: Genes, cells: Cells, gene_totals: np.ndarray, rng: np.random.Generator
) -> Genes:
    """Loadings from a truncated SVD of sqrt(count + 3/8) - sqrt(mean + 3/8), less the covariates.

    These residuals have about equal noise, and so weigh the genes as the likelihood does.
    """
    device, n_comps = counts.device, genes.n_comps
    n_cells = float(cells.terms[:, 1].sum(dtype=np.float64))
    shift = float(cells.terms[:, 0].max())  # sizes may be on any scale
    shares = device.xp.exp(genes.intercepts(device) + shift)

    def scatter_times(vectors: Array) -> Array:
        narrow = vectors.astype(np.float32)

        def products(tile: Tile, terms: Array) -> Array:
            device, xp, excess = tile.device, tile.device.xp, tile.counts
            # Only the sizes and the intercepts are set so far.
            sizes = terms[:, 1] * xp.exp(terms[:, 0] - shift)
            device.kernels(_cpu, _cuda).root_excess(device, excess, sizes, shares, tile.codes)
            projected = [product(device, excess, narrow), terms[:, 1:-n_comps]]
            return product(device, excess.T, xp.concatenate(projected, axis=1)).astype(np.float64)

        sums = sum_over_cells(products, counts, genes, cells)
        raw, known = sums[:, : vectors.shape[1]], sums[:, vectors.shape[1] :]
        return raw - known @ (known.T @ vectors) / n_cells

    values, directions = leading_by_passes(device, scatter_times, len(genes), n_comps, rng, PASSES)
    # A change of the log mean moves the root by about sqrt(mean) / 2 times as much.
    slopes = np.sqrt(gene_totals / n_cells + SMALLEST_MEAN) / 2
    on_log_scale = directions * np.sqrt(np.maximum(values, 1)) / slopes[:, None]
    directions, strengths, _ = np.linalg.svd(on_log_scale, full_matrices=False)
    parameters = genes.parameters.copy()
    parameters[:, -n_comps:] = device.asarray(directions * np.sqrt(strengths), np.float32)
    return replace(genes, parameters=parameters)


def _sweep(counts: RowMatrix, genes: Genes, cells: Cells, task: Task) -> History:
    """Alternates between cells and genes until the objective stops falling."""
    penalty, search, history = task.penalty, task.search, History(task.max_iter, task.tol)
    # Deviances under different thetas do not compare. So where theta is estimated, the objective
    # is the log-likelihood's distance from that of the saturated Poisson model.
    fixed = genes if search is None else replace(genes, thetas=genes.thetas[:0])
    by_gene = sum_over_cells(lambda tile, _: tile.constants()[0], counts, fixed, cells)
    origin = saturated = float(by_gene.sum())
    normalizer, length, passed = 0.0, FIRST_LENGTHS[0], None
    # Cells that come with components have them from a sample's genes, whose steps will be short.
    whole = is_warm = bool(cells.terms[:, -genes.n_comps :].any())
    may_run_ahead = search is None
    kept: steps.Curvature | None = None
    with progress("GLM-PCA", history.max_iter, "sweeps") as advance:
        while not history.finished:
            cells, sums = passed or steps.step_cells(
                counts, genes, cells, task, length, kept is None
            )
            curvature = kept or steps.Curvature.of(sums)
            step = steps.GeneStep.of(counts.device, genes, sums, curvature, penalty)
            history.note_slope(float(step.slopes.sum()))
            keep = partial(curvature.after, step.slopes, length) if task.means is not None else None
            ahead = _NextPass(counts, cells, sums, task, history.next_length(), keep)
            goes_on = history.will_go_on() or (is_warm and history.has_just_begun())
            # Under kept information, some gene often refuses a step that overshoots far.
            is_safe = whole and (keep is None or length <= FIRST_LENGTHS[-1])
            first_trial = ahead.run if may_run_ahead and is_safe and goes_on else None
            genes, losses, whole = step.take(counts, cells, length, first_trial)
            if first_trial and not whole:  # a wasted pass costs as much as several runs ahead save
                may_run_ahead = False

            loss = float(losses.sum())
            if search is not None:
                search, genes, totals = search.step(counts, genes, cells)
                loss, saturated, normalizer = totals.sum(axis=1)
            genes, cells, strengths, change = steps.rebalance(counts.device, genes, cells, sums)
            kept = keep(change) if keep else None
            length, passed = ahead.length, ahead.result if whole else None
            objective = loss + normalizer - origin + penalty * strengths.sum()
            deviance = max(2 * (loss - saturated), 0)
            history.record(State(genes, cells, strengths), deviance, objective)
            advance(1)
    return history


@dataclass
class _NextPass:
    """The next sweep's pass over the cells, which finds the genes' losses on its way.

    Run on the genes' first trial, it spares that a pass of its own; but it counts only if every
    gene keeps its step.
    """

    counts: RowMatrix
    cells: Cells
    sums: steps.GeneSums
    task: Task
    length: float
    #: The information that the next sweep keeps after a balancing, if any.
    keep: Callable[[steps.Change], steps.Curvature | None] | None
    result: tuple[Cells, steps.GeneSums] | None = None

    def run(self, trial: Genes) -> Array:
        genes, cells, _, change = steps.rebalance(self.counts.device, trial, self.cells, self.sums)
        renews = self.keep is None or self.keep(change) is None
        self.result = steps.step_cells(self.counts, genes, cells, self.task, self.length, renews)
        return self.result[1].earlier_losses


# For many cells: growing samples, on which the genes are fitted before all cells join in.


# With fewer cells, a sample finds other weak components than all do, and so saves no time.
FEWEST_CELLS = 200_000
SMALLEST, LARGEST, GROWTH = 15_000, 1 << 18, 4
# A sample has at least about this many cells of each batch, and this share from a rare covariate.
FEWEST_OF_A_BATCH, SHARE_OF_A_COVARIATE = 8, 1 / 256


def nested_samples(
    known: np.ndarray, batches: np.ndarray, rng: np.random.Generator
) -> list[np.ndarray]:
    """The ascending cell numbers of each sample, from the largest down. Few cells get none.

    `known` is cells x (log size, 1, covariates with mean squares of 1).
    """
    live = np.flatnonzero(known[:, 1])
    if len(live) < FEWEST_CELLS:
        return []
    order = rng.permutation(live)
    order = order[np.argsort(batches[order], kind="stable")]
    sizes = np.bincount(batches[order])
    ranks = np.arange(len(order)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    # The share of all cells from which on a sample takes each.
    shares = np.where(ranks < FEWEST_OF_A_BATCH, 0, ranks / np.repeat(sizes, sizes))
    shares /= (SHARE_OF_A_COVARIATE * known[:, 2:] ** 2).max(axis=1, initial=1)[order]

    samples, size = [live], min(len(live) // GROWTH, LARGEST)
    while size >= SMALLEST:
        if 2 * len(sample := order[shares * len(live) < size]) <= len(samples[-1]):
            samples.append(np.sort(sample))
        size //= GROWTH
    return samples[1:]


# What gains slowly in a sample does so in all cells, where sweeps are dear. So a sample gets a
# share of the tolerance. Fitting it more closely, or with less penalty, only follows its noise.
SHARE_OF_TOL, LEAST_TOL, LEAST_PENALTY = 2 / 3, 2e-5, 1.0


def _from_samples(
    matrix: RowMatrix,
    genes: Genes,
    cells: Cells,
    task: Task,
    samples: list[np.ndarray],
    rng: np.random.Generator,
) -> tuple[Genes, Cells, Task]:
    """Fits growing samples from the null model, so that few sweeps over all cells are left to do.

    Returns where those sweeps start. The samples are nested, and the largest comes first.
    """
    device, (sample, *smaller) = matrix.device, samples
    part = restricted_sample(matrix, np.flatnonzero(device.to_host(genes.columns) >= 0), sample)
    some = Cells(cells.terms[device.asarray(sample)], cells.batches[sample])
    # The loss grows with the number of cells, but the balanced factors' squares with its root.
    penalty = max(task.penalty * (len(sample) / matrix.n_cells) ** 0.5, LEAST_PENALTY)
    own = replace(task, penalty=penalty, tol=max(SHARE_OF_TOL * task.tol, LEAST_TOL))
    if smaller:
        inside = [np.searchsorted(sample, each) for each in smaller]
        genes, some, own = _from_samples(part, genes, some, own, inside, rng)
    else:
        genes, totals = _null_of_sample(part, genes, some)
        genes = _with_first_loadings(part, genes, some, totals, rng)
    state = _sweep(part, genes, some, own).last
    del part  # and its copy of the counts
    fitted, terms = _balanced_for(state, matrix.n_cells), cells.terms.copy()
    terms[device.asarray(sample)] = fitted.cells.terms
    if task.search is not None:
        assert task.means is not None
        search, genes = task.search.resumed(device, fitted.genes, task.means)
        task, fitted = replace(task, search=search), replace(fitted, genes=genes)
    return *_placed(matrix, fitted, replace(cells, terms=terms), task), task


def _null_of_sample(sample: RowMatrix, genes: Genes, cells: Cells) -> tuple[Genes, np.ndarray]:
    """The null model with the sample's own intercepts, and its genes' totals."""
    device, columns = sample.device, sample.device.to_host(genes.columns)
    in_order = np.argsort(columns)[-len(genes) :]
    batches = options.Labels(cells.batches, np.arange(genes.n_batches))
    totals = group_sums(stored(sample).taking(in_order), batches).T
    sizes = np.exp(device.to_host(cells.terms[:, 0]).astype(np.float64))
    parameters = genes.parameters.copy()
    intercepts = _null_intercepts(totals, sizes, cells.batches)
    parameters[:, : genes.n_batches] = device.asarray(intercepts)
    return replace(genes, parameters=parameters), totals.sum(axis=1)


def _balanced_for(state: State, n_cells: int) -> State:
    """The same means, split between the factors as balancing will split them for more cells."""
    genes, cells, n_comps = state.genes, state.cells, state.genes.n_comps
    factor = (n_cells / len(cells.terms)) ** 0.25
    parameters, terms = genes.parameters.copy(), cells.terms.copy()
    parameters[:, -n_comps:] *= factor
    terms[:, -n_comps:] /= factor
    strengths = state.strengths * factor**2
    return State(replace(genes, parameters=parameters), replace(cells, terms=terms), strengths)


N_LANDMARKS = 512
# In units of log-likelihood: landmarks about this close to the likeliest are averaged with it,
# which takes out their noise; and after a step that gains less, the sweeps do the rest.
NEAR, SMALLEST_GAIN = 10.0, 3.0
MOST_STEPS = 4
# Far from its optimum, a cell gains little from exact information.
POOLED_SHARE = 0.12
# Far above any real total, and far below the ranges of float32 and of its exponential.
LARGEST_TOTAL, LARGEST_LOG = 1e20, 50.0
# The rounding of a sum of residuals in float32, as a share of the sum of the means.
ROUNDING = 1e-5


@dataclass(frozen=True)
class Landmarks:
    """The origin and some fitted cells, among the likeliest of which a new cell starts."""

    #: Landmarks x (covariates, components).
    terms: Array
    #: Batches x landmarks: the sum of the means, for a cell whose log size is `log_size`.
    totals: Array
    log_size: float

    @classmethod
    def of(cls, device: Device, state: State) -> "Landmarks":
        xp, genes, fitted = device.xp, state.genes, state.cells.terms
        terms = fitted[:: -(-len(fitted) // N_LANDMARKS), 2:].copy()
        terms[0], log_size = 0, float(fitted[:, 0].max())  # sizes may be on any scale
        logs = product(device, genes.parameters[:, genes.n_batches :], terms.T)
        means = xp.exp(genes.intercepts(device).astype(np.float64) + log_size)
        totals = means @ xp.exp(xp.minimum(logs, LARGEST_LOG)).astype(np.float64)
        return cls(terms, xp.minimum(totals, LARGEST_TOTAL).astype(np.float32), log_size)

    def likeliest(self, tile: Tile, log_sizes: Array) -> Array:
        """Each cell's likeliest terms, by a Poisson likelihood that takes one thin product."""
        device, xp = tile.device, tile.device.xp
        fits = product(device, product(device, tile.counts, tile.side[:, 2:]), self.terms.T)
        fits -= xp.exp(log_sizes - self.log_size)[:, None] * self.totals[tile.codes]
        fits -= fits.max(axis=1, keepdims=True)
        weights = xp.exp(xp.maximum(fits / NEAR, -LARGEST_LOG))
        return product(device, weights, self.terms) / weights.sum(axis=1, keepdims=True)


def _placed(matrix: RowMatrix, state: State, cells: Cells, task: Task) -> tuple[Genes, Cells]:
    """Carries a sample's fit over to more cells, and suits the intercepts to them. Cells
    whose components are still 0 start from the landmarks.

    A gene that the sample missed in a batch has an intercept near minus infinity there, from where
    Newton's step would be far too long.
    """
    device, genes, n_comps = matrix.device, state.genes, state.genes.n_comps
    landmarks = Landmarks.of(device, state)
    pool = steps.Pool.of(device, genes, task.means, POOLED_SHARE)
    scoring = steps.CellScoring.of(device, genes, task.penalty, 1.0, pool)

    def on_chunk(rows: Rows, terms: Array, batches: Array) -> tuple[Array, BatchSums]:
        moved, xp, kernels = terms.copy(), rows.device.xp, rows.device.kernels(_cpu, _cuda)

        def on_tile(tile: Tile) -> BatchSums:
            own = terms[tile.places]
            start = landmarks.likeliest(tile, own[:, 0])[:, -n_comps:] * own[:, 1:2]
            is_fitted = (own[:, -n_comps:] != 0).any(axis=1, keepdims=True)
            moved[tile.places, -n_comps:] = xp.where(is_fitted, own[:, -n_comps:], start)
            scoring.settle(tile, moved, SMALLEST_GAIN, MOST_STEPS)
            there = tile.evaluate(moved[tile.places], derivatives=True)
            arrays = there.residuals, there.weights, tile.device.asarray(own[:, 1:2].T)
            tables = kernels.batch_sums(tile.device, *arrays, tile.offsets)
            return BatchSums(tile.device, [(tile.batches, tables)])

        return moved, sum_over_tiles(on_tile, genes, rows, batches)

    xp, (parts, sums) = device.xp, matrix.map_and_sum(on_chunk, cells.terms, cells.batches)
    excess, weights = sums.tables()
    expected = xp.maximum(weights[:, 0].astype(np.float64), ROUNDING * ABSENT_TOTAL)
    least = xp.maximum(xp.minimum(expected, ABSENT_TOTAL), ROUNDING * expected)
    # For the Poisson, this is the optimum.
    changes = xp.log(xp.maximum(expected + excess, least) / expected)
    parameters = genes.parameters.copy()
    parameters[:, : genes.n_batches] += changes.T.astype(np.float32)
    return replace(genes, parameters=parameters), replace(cells, terms=xp.concatenate(parts))
