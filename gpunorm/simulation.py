"""The simulated counts of Lun, Bach and Marioni (2016), whose true size factors are known."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import scipy.sparse

from gpunorm.base import __version__
from gpunorm.base.options import Seed, as_count, as_generator, as_number, require_choice
from gpunorm.base.progress import progress
from gpunorm.device import CpuDevice, DeviceLike, resolve_device, slices_of

if TYPE_CHECKING:
    from anndata import AnnData

N_POPULATIONS, DISPERSION, LOG2_FACTOR_SD = 3, 0.1, 0.5
ENTRIES_PER_BLOCK, BLOCKS_PER_ROUND = 1 << 20, 16


@dataclass(frozen=True)
class Scenario:
    #: The share of all genes that each of the three populations changes.
    changed: float
    #: For each population, the share of its changed genes that are raised; the rest are silent.
    raised: tuple[float, float, float] = (0.2, 0.5, 0.8)
    folds: tuple[float, float, float] = (5, 5, 5)


SCENARIOS = {
    "no_de": Scenario(0),
    "moderate": Scenario(0.1),
    "strong": Scenario(0.3),
    "varying": Scenario(0.3, raised=(0.5, 0.5, 0.5), folds=(2, 5, 10)),
}


@dataclass(frozen=True)
class Simulation:
    counts: scipy.sparse.csr_matrix
    populations: np.ndarray
    size_factors: np.ndarray
    #: Populations x genes: the mean count of a cell whose factor is 1.
    means: np.ndarray


def simulate(
    scenario: str = "moderate",
    *,
    n_cells: int = 750,
    n_genes: int = 10_000,
    depth: float = 1.0,
    rng: Seed = 0,
    device: DeviceLike = "auto",
) -> "AnnData":
    """Make up counts of three cell populations with known size factors, to try methods on.

    The simulation of Lun, Bach and Marioni (2016), Genome Biology 17:75, whose size is the default.

    Parameters
    ----------
    scenario
        `"no_de"`: the populations do not differ. `"moderate"` and `"strong"`: each changes its own
        10% or 30% of the genes, raising 20%, 50% or 80% of them fivefold and silencing the rest.
        `"varying"`: each changes 30%, raising half of them 2, 5 or 10 times.
    n_cells, n_genes
        The size of the matrix.
    depth
        The average count of an unchanged gene. At 1, half of the counts are zero; 0.1 is like
        droplet data.
    rng
        The seed.
    device
        Checked like any other. The draws are made on the host, so a seed gives one result.

    Returns
    -------
    Counts in `X`, with `obs["true_size_factors"]` (mean 1), `obs["label"]` (the population) and
    `varm["true_means"]` (genes x populations).

    Examples
    --------
    >>> import gpunorm as gn
    >>> adata = gn.simulate("strong", n_cells=200, n_genes=500)
    >>> adata.obs["label"].nunique()
    3
    """
    import anndata
    import pandas as pd

    resolve_device(device)
    drawn = draw(scenario, n_cells=n_cells, n_genes=n_genes, depth=depth, rng=rng)
    names = [f"population_{number + 1}" for number in range(N_POPULATIONS)]
    obs = {
        "label": pd.Categorical.from_codes(drawn.populations, names),
        "true_size_factors": drawn.size_factors,
    }
    return anndata.AnnData(
        drawn.counts,
        obs=pd.DataFrame(obs, index=[f"cell_{number}" for number in range(n_cells)]),
        var=pd.DataFrame(index=[f"gene_{number}" for number in range(n_genes)]),
        varm={"true_means": drawn.means.T},
        uns={"simulation": {"scenario": scenario, "depth": depth, "version": __version__}},
    )


def draw(
    scenario: str, *, n_cells: int = 750, n_genes: int = 10_000, depth: float = 1.0, rng: Seed = 0
) -> Simulation:
    """The counts and the truth that `simulate` returns, as plain arrays."""
    require_choice(scenario, SCENARIOS, "scenario")
    n_cells, n_genes = as_count(n_cells, "n_cells"), as_count(n_genes, "n_genes")
    depth, rng = as_number(depth, "depth", zero=False), as_generator(rng)
    means = depth * _population_means(SCENARIOS[scenario], n_genes, rng)
    populations = np.arange(n_cells) * N_POPULATIONS // n_cells
    factors = 2 ** rng.normal(0, LOG2_FACTOR_SD, n_cells)

    def draw_block(task: tuple[slice, np.random.Generator]) -> scipy.sparse.csr_matrix:
        cells, generator = task
        expected = factors[cells, None] * means[populations[cells]]
        rates = expected * generator.gamma(1 / DISPERSION, DISPERSION, expected.shape)
        return scipy.sparse.csr_matrix(generator.poisson(rates).astype(np.int32))

    cell_blocks = slices_of(n_cells, ENTRIES_PER_BLOCK // n_genes)
    tasks, blocks = list(zip(cell_blocks, rng.spawn(len(cell_blocks)), strict=True)), []
    with progress("Simulating", len(tasks), "blocks") as advance:
        for part in slices_of(len(tasks), BLOCKS_PER_ROUND):
            blocks += CpuDevice().map(draw_block, tasks[part])
            advance(part.stop - part.start)
    counts = scipy.sparse.vstack(blocks, format="csr")
    return Simulation(counts, populations, factors / factors.mean(), means * factors.mean())


def _population_means(scenario: Scenario, n_genes: int, rng: np.random.Generator) -> np.ndarray:
    means = np.tile(rng.gamma(2, 1 / 2, n_genes), (N_POPULATIONS, 1))
    n_changed = int(scenario.changed * n_genes)
    changed = rng.permutation(n_genes)[: N_POPULATIONS * n_changed].reshape(N_POPULATIONS, -1)
    for population, genes in enumerate(changed):
        n_raised = round(scenario.raised[population] * n_changed)
        means[population, genes[:n_raised]] *= scenario.folds[population]
        means[population, genes[n_raised:]] = 0
    return means


def estimation_error(estimates: np.ndarray, truth: np.ndarray) -> float:
    """The standard deviation of log2(estimate / truth)."""
    return float(np.std(np.log2(np.asarray(estimates) / np.asarray(truth)), ddof=1))
