"""What sctransform needs to know of each gene's raw counts, from one pass."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from gpunorm.base.options import Labels
from gpunorm.device import Array
from gpunorm.matrix import Counts, Rows
from gpunorm.matrix.disk.budget import require_for_groups
from gpunorm.matrix.sampling import map_sample, rows_on_host
from gpunorm.matrix.scaling.normalize import stored
from gpunorm.matrix.segments import sums_by_group
from gpunorm.models.sctransform import _cpu, _cuda
from gpunorm.stats.group_sums import sums_in_passes

#: A gene is kept if so many cells detect it.
FEWEST_CELLS = 5
#: Below this mean, a gene is taken as Poisson.
SMALLEST_MEAN = 0.001
#: For each sample and gene, of all the tables that a fit holds.
BYTES_PER_ENTRY = 160


@dataclass(frozen=True)
class Survey:
    """Of some cells with counts. Each array has all columns of the matrix."""

    means: np.ndarray
    variances: np.ndarray
    #: exp(mean log(1 + count)) - 1
    geometric_means: np.ndarray
    kept: np.ndarray
    #: Whether most non-zero counts of the kept genes are 1.
    mostly_ones: bool

    @classmethod
    def of(cls, sums: np.ndarray, n_cells: int, genes: np.ndarray) -> "Survey":
        totals, squares, logs, detections, ones = sums.T
        # In this order, it is exact for whole counts whose variance equals their mean.
        variances = (n_cells * squares - totals**2) / (n_cells * max(n_cells - 1, 1))
        kept = genes & (detections >= FEWEST_CELLS)
        mostly_ones = bool(2 * ones[kept].sum() > detections[kept].sum())
        return cls(totals / n_cells, variances, np.expm1(logs / n_cells), kept, mostly_ones)

    @property
    def overdispersed(self) -> np.ndarray:
        return self.kept & (self.variances > self.means)

    @property
    def poisson(self) -> np.ndarray:
        return self.kept & (~self.overdispersed | (self.means < SMALLEST_MEAN))


def survey_samples(counts: Counts, samples: Labels, n_cells: np.ndarray) -> list[Survey]:
    require_for_groups(len(n_cells), BYTES_PER_ENTRY * len(n_cells) * counts.n_genes)
    passes = sums_in_passes(stored(counts), samples, _gene_survey, np.ones(counts.n_cells))
    tables = (sums for part in passes for sums in part)
    return [Survey.of(sums, int(n), counts.genes) for sums, n in zip(tables, n_cells, strict=True)]


def survey_cells(counts: Counts, cells: np.ndarray) -> Survey:
    def drawn_cells(rows: Rows) -> np.ndarray:
        sums = _gene_survey(rows, rows.device.xp.ones(len(rows)), np.array([0, len(rows)]))
        return rows.device.to_host(sums[0])

    sums = np.sum(map_sample(counts, cells, drawn_cells), axis=0)
    return Survey.of(sums, len(cells), counts.genes)


def variance_floor(counts: Counts, survey: Survey, drawn: np.ndarray) -> float:
    """(median non-zero count / 5)^2. Unless that median is 1, it is of the drawn cells."""
    if survey.mostly_ones:
        return 1 / 25
    X = rows_on_host(counts, drawn)
    return float(np.median(X.data[survey.kept[X.indices]]) / 5) ** 2


def _gene_survey(rows: Rows, weights: Array, offsets: np.ndarray) -> Array:
    add_up = partial(rows.device.kernels(_cpu, _cuda).survey_sums, rows, weights)
    return sums_by_group(rows.device, offsets, (rows.n_genes, _cpu.N_SURVEY_SUMS), add_up)
