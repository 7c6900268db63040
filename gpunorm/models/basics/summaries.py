"""Medians, intervals and convergence diagnostics of a chain's draws."""

from dataclasses import dataclass

import numpy as np
import scipy.fft

from gpunorm.base.slices import slices_of

LEVEL = 0.95
#: R-hat compares this many consecutive parts of the chain.
N_PARTS = 4
VALUES_PER_TILE = 1 << 18


@dataclass(frozen=True)
class Summary:
    """Of one parameter for each gene, cell or batch."""

    median: np.ndarray
    #: Two columns: the ends of the shortest interval that holds 95% of the draws.
    interval: np.ndarray
    ess: np.ndarray
    rhat: np.ndarray


def summarize(log_draws: np.ndarray) -> Summary:
    """From logarithms, draws x parameters."""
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
    return np.stack([median, lower, upper, effective_sizes(chains), split_rhat(chains)])


def effective_sizes(chains: np.ndarray) -> np.ndarray:
    """For each row, by Geyer's initial monotone sequence. At most the number of draws."""
    n_draws = chains.shape[1]
    length = scipy.fft.next_fast_len(2 * n_draws, real=True)
    spectrum = scipy.fft.rfft(chains - chains.mean(axis=1, keepdims=True), length)
    covariances = scipy.fft.irfft(spectrum.real**2 + spectrum.imag**2, length)[:, :n_draws]
    pairs = covariances[:, 0 : n_draws - 1 : 2] + covariances[:, 1::2]
    summed = np.minimum.accumulate(np.maximum(pairs, 0), axis=1).sum(axis=1)
    moved = np.ptp(chains, axis=1) > 0
    times = 2 * summed / np.where(moved, covariances[:, 0], 1) - 1
    return np.where(moved, n_draws / np.maximum(times, 1), 1)


def split_rhat(chains: np.ndarray) -> np.ndarray:
    length = chains.shape[1] // N_PARTS
    parts = chains[:, : N_PARTS * length].reshape(len(chains), N_PARTS, length)
    within = parts.var(axis=2, ddof=1).mean(axis=1)
    between = parts.mean(axis=2).var(axis=1, ddof=1)
    ratio = np.divide(between, within, out=np.full(len(chains), np.inf), where=within > 0)
    return np.sqrt((length - 1) / length + ratio)
