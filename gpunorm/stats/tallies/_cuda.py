"""The tallies of a chunk, in CUDA."""

import numpy as np

from gpunorm.device import Array
from gpunorm.matrix._cuda import MOST_SEGMENT_THREADS, for_rows, survey_rows
from gpunorm.matrix.flags import GENE_OUT_OF_RANGE, MAYBE_DUPLICATE
from gpunorm.matrix.rows import Rows
from gpunorm.matrix.segments import sums_by_group
from gpunorm.stats.tallies.request import Request


def tally_rows(rows: Rows, request: Request, check: bool) -> tuple[Array, Array, int]:
    device, whole = rows.device, len(rows.genes) == 0
    cells = device.xp.zeros((len(rows), request.cell_columns))
    shape = request.gene_columns, rows.n_genes
    if check and not whole:
        found = device.to_host(survey_rows(rows)[1])  # synchronizes
        if flags := int(np.bitwise_or.reduce(found)) & (GENE_OUT_OF_RANGE | MAYBE_DUPLICATE):
            return cells, device.xp.zeros(shape), flags
    if request.cells:
        sets, ranks = device.asarray(request.sets), device.asarray(request.ranks, np.int32)
        arguments = whole, request.any_sign, sets, len(sets), ranks, len(ranks), cells
        for_rows("tallies.cu", "tally_cells", rows, *arguments)

    def add_up(offsets: np.ndarray, sums: Array) -> None:
        wanted = request.any_sign, request.gene_totals, request.gene_detections
        device.launch(
            "tallies.cu",
            "tally_genes",
            *(rows, whole, *wanted, device.asarray(offsets), sums),
            blocks=len(offsets) - 1,
            threads=min(32 * -(-rows.n_genes // 256), MOST_SEGMENT_THREADS),
        )

    if not request.gene_columns:
        return cells, device.xp.zeros(shape), 0
    return cells, sums_by_group(device, np.array([0, len(rows)]), shape, add_up)[0], 0
