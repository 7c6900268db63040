"""Reads each sample once, for all that outliers and doublets are judged by."""

from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from types import SimpleNamespace

import numpy as np

from gpunorm.base.errors import InputError
from gpunorm.base.progress import step
from gpunorm.device import offsets_of
from gpunorm.embeddings.default import Plan
from gpunorm.matrix import Counts, Rows, map_sample
from gpunorm.matrix.row_ops import columns_of_mask, selected
from gpunorm.matrix.source import Source
from gpunorm.quality.doublets import doublet_scores
from gpunorm.quality.outliers import levels_of_neighbours, mito_shares
from gpunorm.stats import _cpu_tallies, _cuda
from gpunorm.stats.moments import as_batches

# A larger sample is dealt into parts that are each like the whole, which bounds the memory.
MOST_CELLS = 10_000
# Among fewer cells, no types can be told apart.
FEWEST_CELLS = 20
N_GENES, N_COMPS = 1000, 20
#: No sound sample has a larger share of outliers.
MOST_LOST = 1 / 3


@dataclass(frozen=True)
class Task:
    #: The masks of the genes that count, and of the mitochondrial ones among them.
    genes: np.ndarray
    mito: np.ndarray
    neighbours: bool
    doublets: bool
    #: All samples start from this, so none depends on which others are there.
    seed: int


@step("Judging the cells")
def measure(counts: Counts, samples: list[np.ndarray], task: Task) -> tuple[np.ndarray, ...]:
    """The metrics of all barcodes, as rows of the total, the number of genes and the mitochondrial
    total; the `levels_of_neighbours` of these samples' cells; and their doublet scores. What the
    task does not ask for, or cannot be found, is NaN."""
    parts = []
    for cells in samples:
        if len(cells) >= FEWEST_CELLS and (task.neighbours or task.doublets):
            n_parts = -(-len(cells) // MOST_CELLS)
            parts += [cells[first::n_parts] for first in range(n_parts)]
    table = np.full((counts.n_cells, 7), np.nan)
    if parts:
        cells, offsets = np.concatenate(parts), offsets_of(np.array(list(map(len, parts))))
        found = counts.map_groups(partial(_of_parts, task, offsets), cells, offsets)
        table[cells] = np.concatenate(list(found))
    if len(others := np.flatnonzero(np.isnan(table[:, 0]))):
        table[others, :3] = np.concatenate(map_sample(counts, others, partial(_metrics, task)))
    return table[:, :3], table[:, 3:6], table[:, 6]


def _of_parts(task: Task, offsets: np.ndarray, rows: Rows, parts: slice) -> np.ndarray:
    bounds = pairwise(offsets[parts.start : parts.stop + 1] - offsets[parts.start])
    return np.vstack(rows.device.map(partial(_of_part, task), [rows[a:b] for a, b in bounds]))


def _of_part(task: Task, rows: Rows) -> np.ndarray:
    table = np.full((len(rows), 7), np.nan)
    table[:, :3] = metrics = _metrics(task, rows)
    # Without the mitochondrial genes, a damaged cell lies among the sound ones of its type.
    sizes = metrics[:, 0] - metrics[:, 2]
    if len(used := np.flatnonzero(sizes > 0)) < FEWEST_CELLS:
        return table
    rows, rng = rows[rows.device.asarray(used)], np.random.default_rng(task.seed)
    counts = Counts(_HeldRows(rows), task.genes & ~task.mito, sizes[used])
    counts.verdicts["empty droplets"] = None  # these are cells, however few their counts
    try:
        plan = Plan.of(counts, None, N_GENES, as_batches(None, len(used)), None)
    except InputError:  # no gene varies
        return table
    scores = plan.embedded(min(N_COMPS, plan.n_comps(None)), rng)["scores"]
    if task.neighbours:
        table[used, 3:6] = levels_of_neighbours(scores, metrics[used], rows.device)
    if task.doublets:
        depths = metrics[used, 0] / np.median(metrics[used, 0])
        table[used, 6] = doublet_scores(rows, plan.genes, scores, depths, rng)
    return table


def _metrics(task: Task, rows: Rows) -> np.ndarray:
    if (columns := columns_of_mask(rows.device, task.genes)) is not None:
        rows = selected(rows, columns, int(task.genes.sum()))
    request = _cpu_tallies.Request(True, True, sets=task.mito[None, task.genes])
    tally_rows = rows.device.kernels(_cpu_tallies, _cuda).tally_rows
    return rows.device.to_host(tally_rows(rows, request, False)[0])


class _HeldRows(Source):
    """Rows that are already on their device, as a matrix of their own."""

    shows_progress = False

    def __init__(self, rows: Rows) -> None:
        matrix = SimpleNamespace(shape=(len(rows), rows.n_genes), dtype=np.dtype(np.float32))
        super().__init__(matrix, rows.device, rows.device)
        self._rows = rows

    def row_bytes(self) -> np.ndarray:
        return np.zeros(len(self._rows), np.int64)  # reading copies nothing

    def read(self, cells: slice | np.ndarray) -> Rows:
        return self._rows[cells if isinstance(cells, slice) else self.device.asarray(cells)]


def failures(
    metrics: np.ndarray, samples: list[np.ndarray], is_outlier: np.ndarray, doubtful: np.ndarray
) -> dict[str, np.ndarray]:
    """Each sample's medians, and whether and why it failed: by itself, or beside the others."""
    figures = np.zeros((len(samples), 5))
    for row, cells in zip(figures, samples, strict=True):
        if len(cells := cells[metrics[cells, 0] > 0]):
            own = np.column_stack([metrics[cells, :2], 100 * mito_shares(metrics[cells])])
            row[:] = len(cells), is_outlier[cells].mean(), *np.median(own, axis=0)
    n_cells, lost, totals, n_genes, mito = figures.T
    typical = np.median(figures[n_cells > 0], axis=0) if n_cells.any() else np.zeros(5)
    tests = {
        "no cells": n_cells == 0,
        "its cells may be empty droplets": doubtful,
        "over a third of its cells are outliers": lost > MOST_LOST,
        "most cells have a high mitochondrial share": mito > np.clip(3 * typical[4], 15, 50),
        "under a tenth of the typical sample's cells": n_cells < typical[0] / 10,
        "under a fifth of the typical sample's genes a cell": n_genes < typical[3] / 5,
    }
    failure = np.select(list(tests.values()), list(tests), "")
    medians = {"median_counts": totals, "median_genes": n_genes, "median_pct_mt": mito}
    return medians | {"failed": failure != "", "failure": failure.astype(object)}
