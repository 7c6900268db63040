"""Doublets: cells that look like the sum of two others of their sample.

A small neural network learns to tell the cells from random pairs of them, by their place in the
embedding, their total, and their number of genes. The embedding is nearly linear in the counts, so
a pair lies at the weighted mean of its two cells, and no counts need to be added up and placed.
"""

import numpy as np
from scipy.special import expit, logit

from gpunorm.device import Array, Device, slices_of
from gpunorm.matrix import Rows, columns_of
from gpunorm.matrix.scaling import fill_as_stored

# 10x Genomics' rate. It stops at that of a full well, since more cells mean several wells.
RATE_PER_CELL, HIGHEST_RATE = 0.008 / 1000, 0.08
# No cell is called unless it is three times as like a pair as a single cell.
LEAST_SCORE = 0.75
N_ROUNDS, N_PAIRS = 2, 5000
# Two cells share a droplet's reagents, so they yield from this share of their sum to all of it.
LEAST_YIELD = 0.65
# The standard deviation of the log ratio of the two cells' yields.
IMBALANCE = 0.4
# The spreads of the network's inputs: of all components together, and of the number of genes.
# That of the log total is 1.
SPREAD_OF_SCORES, SPREAD_OF_GENES = 3, 0.4
N_UNITS, N_STEPS, PER_STEP, STEP_SIZE, DECAY = 48, 200, 128, 0.02, 0.001
# Noise on the inputs keeps the network from learning single cells by heart. This much is added
# among a thousand cells, and less among more.
NOISE, NOISE_POWER = 0.22, -0.5
# The share of the cells that training takes to be doublets. The scores hardly depend on it.
ASSUMED_RATE = 0.04


def doublet_scores(
    rows: Rows, genes: np.ndarray, scores: np.ndarray, sizes: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """How like a pair each cell is, from 0 to 1. `genes` and `scores` are the embedding's."""
    counts, chances, rounds = _counts_up_to_two(rows, genes), None, []
    # Shallow cells are mostly noise, and must not set the scale.
    spread = np.sqrt(np.average((scores**2).sum(axis=1), weights=np.minimum(sizes, 1)))
    scores = scores * (SPREAD_OF_SCORES / max(spread, 1e-12))
    for _ in range(N_ROUNDS):
        pairs = rng.choice(len(sizes), (2, N_PAIRS), p=chances)
        inputs = _inputs(rows.device, counts, scores, sizes, pairs, rng)
        rounds.append(_log_ratios(inputs, len(sizes), rng))
        singlet = expit(-rounds[-1] - logit(ASSUMED_RATE))  # the next pairs hold few doublets
        chances = singlet / singlet.sum()
    return expit(np.mean(rounds, axis=0))


def rate_and_threshold(scores: np.ndarray, rate: float | None) -> tuple[float, float]:
    """A sample's expected rate, and the score above which at most that share of its cells lie."""
    rate = min(RATE_PER_CELL * len(scores), HIGHEST_RATE) if rate is None else rate
    ranked = np.append(np.sort(scores)[::-1], 0)
    return rate, max(float(ranked[round(rate * len(scores))]), LEAST_SCORE)


def _counts_up_to_two(rows: Rows, genes: np.ndarray) -> Array:
    """The counts of these genes as cells x genes on the device, with 2 for any above 1."""
    device, columns = rows.device, rows.device.asarray(columns_of(genes, rows.n_genes))

    def of_tile(part: slice) -> Array:
        tile = device.xp.empty((part.stop - part.start, len(genes)), np.float32)
        fill_as_stored(rows[part], columns, tile)
        return (tile > 0).astype(np.uint8) + (tile > 1)

    tiles = slices_of(len(rows), device.tile_bytes() // (4 * len(genes)))
    return device.xp.concatenate(device.map(of_tile, tiles))


def _inputs(
    device: Device,
    counts: Array,
    scores: np.ndarray,
    sizes: np.ndarray,
    pairs: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """For the cells and then the pairs: the place, the log total, the number of genes beyond what
    that total predicts, and a 1."""
    (first, second), yields = pairs, rng.uniform(LEAST_YIELD, 1, N_PAIRS)
    # Totals differ partly by the droplets' luck, which two cells in one droplet share.
    odds = np.sqrt(sizes[first] / sizes[second]) * rng.lognormal(0, IMBALANCE, N_PAIRS)
    places = scores[second] + (odds / (1 + odds))[:, None] * (scores[first] - scores[second])
    depths = _standardized(np.log(np.append(sizes, (sizes[first] + sizes[second]) * yields)))

    sums = counts[device.asarray(first)] + counts[device.asarray(second)]
    in_cells, in_pairs, lone = (
        device.to_host(found.sum(axis=1, dtype=np.uint16))
        for found in (counts > 0, sums > 0, sums == 1)
    )
    n_genes = np.log1p(np.append(in_cells, in_pairs - rng.binomial(lone, 1 - yields)))
    trend = np.vander(depths, 3)
    surplus = _standardized(n_genes - trend @ np.linalg.lstsq(trend, n_genes, rcond=None)[0])
    columns = np.vstack([scores, places]), depths, surplus * SPREAD_OF_GENES, np.ones(len(depths))
    return np.column_stack(columns).astype(np.float32)


def _standardized(values: np.ndarray) -> np.ndarray:
    return (values - values.mean()) / max(values.std(), 1e-6)


def _log_ratios(inputs: np.ndarray, n_cells: int, rng: np.random.Generator) -> np.ndarray:
    """For the first rows, which are cells: the log of the density of pairs over that of singlets.

    The network has one hidden layer, and is trained by Adam. Its likelihood takes the cells to be
    a mixture of singlets and pairs, so the doublets among them do not teach it to pass doublets.
    """
    width = inputs.shape[1]
    weights = rng.standard_normal((width + 1, N_UNITS), np.float32) / np.float32(np.sqrt(width))
    weights[-1] /= 10
    hidden, output = weights[:-1], weights[-1]
    gradient, mean, square = np.zeros((3, *weights.shape), np.float32)
    noise = rng.standard_normal((N_PAIRS + 2 * PER_STEP, width), np.float32)
    noise *= NOISE * (n_cells / 1000) ** NOISE_POWER * (np.arange(width) < width - 1)
    cells = rng.integers(n_cells, size=(N_STEPS, PER_STEP))
    drawn = np.hstack([cells, rng.integers(n_cells, len(inputs), cells.shape)])
    prior, overall = np.log([ASSUMED_RATE, 1 + ASSUMED_RATE]) - np.log1p(-ASSUMED_RATE)

    for step, start in enumerate(rng.integers(N_PAIRS, size=N_STEPS), 1):
        batch = inputs[drawn[step - 1]] + noise[start : start + 2 * PER_STEP]
        units = np.maximum(batch @ hidden, 0)
        errors = expit((ratios := units @ output) + np.float32(overall))
        errors[:PER_STEP] -= expit(ratios[:PER_STEP] + np.float32(prior))
        errors[PER_STEP:] -= 1
        errors /= len(batch)
        gradient[:-1] = (batch * errors[:, None]).T @ (units > 0).astype(np.float32) * output
        gradient[-1] = errors @ units
        gradient += DECAY * weights
        mean += 0.1 * (gradient - mean)
        square += 0.01 * (gradient**2 - square)
        size = STEP_SIZE * (1 - step / N_STEPS) * (1 - 0.99**step) ** 0.5 / (1 - 0.9**step)
        weights -= size * mean / (np.sqrt(square) + 1e-8)
    return (np.maximum(inputs[:n_cells] @ hidden, 0) @ output).astype(np.float64)
