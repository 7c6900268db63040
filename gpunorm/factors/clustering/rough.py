"""k-means on the leading components of the most deviant genes, fitted on a seeded sample.

All of it is in float64, so that rounding does not move a cell and both devices give one answer.
"""

from collections.abc import Callable

import numpy as np

from gpunorm.base.options import Seed, as_generator
from gpunorm.device import Array, Device
from gpunorm.device.blas import single_threaded_blas
from gpunorm.device.summing import sum_over
from gpunorm.factors.clustering.kmeans import fit_centres, nearest_centre
from gpunorm.factors.clustering.merging import MIN_SIZE, merge_small
from gpunorm.matrix import Counts, Rows
from gpunorm.matrix.sampling import map_sample
from gpunorm.matrix.scaling.normalize import divided
from gpunorm.matrix.view import Chunk, View
from gpunorm.stats.deviance.sums import null_log_likelihood, saturated_sums

N_GENES = 1000
N_COMPONENTS = 20
POWER_ITERATIONS = 3
MOST_CENTRES = 40
# A tenth of the cells are sampled, within these limits.
SMALLEST_SAMPLE, LARGEST_SAMPLE = 3000, 20_000


def rough_clusters(
    counts: Counts, rng: Seed, n_batches: int = 1, cells: np.ndarray | None = None
) -> np.ndarray:
    """Each cell's cluster, numbered by falling size; -1 for a cell without counts.

    `cells` are those with counts, in the order that the random draws refer to.
    """
    labels = np.where(counts.totals > 0, 0, -1)
    cells = np.flatnonzero(counts.totals > 0) if cells is None else cells
    if len(cells) < 2 * MIN_SIZE:
        return labels
    device, rng = counts.device, as_generator(rng)
    n_sampled = min(int(np.clip(len(cells) // 10, SMALLEST_SAMPLE, LARGEST_SAMPLE)), len(cells))
    drawn = cells[np.sort(rng.choice(len(cells), n_sampled, replace=False))]
    sample = np.sort(drawn)

    factors = counts.totals / np.median(counts.totals[sample])
    features = divided(counts, factors, log=True).taking(_most_deviant(counts, sample))
    tiles = _sample_tiles(features, sample)
    with single_threaded_blas():  # on matrices this small its threads only get in the way
        mean, loadings = _leading_components(device, tiles, rng)
        origin = mean @ loadings
        points = device.map(lambda t: device.to_host(device.asarray(t) @ loadings - origin), tiles)
        del tiles
        # More centres than the data is likely to need: merging takes back those without use.
        n_centres = min(int(np.sqrt(len(cells) / 20)), MOST_CENTRES)
        sample_scores = np.concatenate(points)[np.searchsorted(sample, drawn)]
        centres = fit_centres(sample_scores, n_centres, rng)
        device_centres = device.asarray(centres)

        def assign(tile: Array) -> Array:
            return nearest_centre(tile @ loadings - origin, device_centres)

        nearest = features.stack_tiles(assign, np.float64)
        labels[cells] = merge_small(nearest[cells], centres, sample_scores, n_batches)
    return labels


def _most_deviant(counts: Counts, sample: np.ndarray) -> np.ndarray:
    def add_up(rows: Rows, totals: Array) -> Array:
        sums = saturated_sums(rows, totals, np.array([0, len(rows)]), binomial=False)
        return rows.device.to_host(sums[0])

    gene_totals, saturated = np.transpose(sum(map_sample(counts, sample, add_up, counts.totals)))
    deviance = saturated - null_log_likelihood(gene_totals, counts.totals[sample].sum(), False)
    candidates = np.flatnonzero(counts.genes & (gene_totals > 0))
    # In order of deviance, so that the result does not depend on the order of genes.
    return candidates[np.argsort(-deviance[candidates], kind="stable")[:N_GENES]]


def _sample_tiles(features: View, sample: np.ndarray) -> list[Array]:
    """On the device if they fit there, and otherwise on the host."""
    fits = 8 * len(sample) * features.shape[1] <= features.device.chunk_bytes()

    def tiles_of(chunk: Chunk) -> list[Array]:
        device = chunk.rows.device
        keep = device.asarray if fits else device.to_host
        return device.map(lambda part: keep(chunk[part].tile(np.float64)), chunk.parts(np.float64))

    parts = map_sample(features.matrix, sample, features.on_rows(tiles_of), *features.per_cell)
    return [tile for part in parts for tile in part]


def _leading_components(
    device: Device, tiles: list[Array], rng: np.random.Generator
) -> tuple[Array, Array]:
    """The features' mean, and a basis of their leading subspace by power iteration."""
    n_cells, width = sum(len(tile) for tile in tiles), tiles[0].shape[1]

    def over_tiles(function: Callable[[Array], Array]) -> Array:
        return sum_over(device, lambda tile: function(device.asarray(tile)), tiles)

    mean = over_tiles(lambda tile: tile.sum(axis=0)) / n_cells
    basis = device.asarray(rng.standard_normal((width, min(N_COMPONENTS, width))))

    def scatter_times(basis: Array) -> Array:
        uncentred = over_tiles(lambda tile: tile.T @ (tile @ basis))
        return uncentred - n_cells * mean[:, None] * (mean @ basis)

    for _ in range(POWER_ITERATIONS):
        basis = device.asarray(np.linalg.qr(device.to_host(scatter_times(basis)))[0])
    return mean, basis
