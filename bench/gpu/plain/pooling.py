"""Pooled size factors, a group at a time and without the lower bound; and clusters for them."""

import numpy as np

from bench.gpu.plain.count_models import gene_deviance, principal_components
from bench.gpu.plain.rows import dense, dense_columns, totals_of

POOL_SIZES = range(21, 102, 5)
MIN_MEAN, MAX_GROUP, RIDGE = 0.1, 3000, 1e-6


def size_factors(xp, X, labels):
    totals, factors, rings, profiles = totals_of(xp, X), xp.empty(X.shape[0]), [], []
    for label in np.unique(labels):
        members = xp.asarray(np.flatnonzero(labels == label))
        n_groups = -(-len(members) // MAX_GROUP)
        for cells in (members[first::n_groups] for first in range(n_groups)):
            by_total = cells[xp.argsort(totals[cells], kind="stable")]
            ring = xp.concatenate([by_total[0::2], by_total[1::2][::-1]])
            scales = totals[ring] / totals[ring].mean()
            scaled = dense(xp, X[ring]) / scales[:, None]
            profile = scaled.mean(axis=0)
            kept = xp.flatnonzero(profile >= MIN_MEAN)
            factors[ring] = scales * _deconvolve(xp, scaled[:, kept] / profile[kept])
            rings.append(ring)
            profiles.append(profile)
    reference = max(profiles, key=lambda profile: int((profile > 0).sum()))
    for ring, profile in zip(rings, profiles, strict=True):
        a, b = profile.sum(), reference.sum()
        used = (profile / a + reference / b) * (a + b) / 4 >= MIN_MEAN
        factors[ring] = factors[ring] * xp.median(profile[used] / reference[used])
    return factors / factors.mean()


def _deconvolve(xp, ratios):
    """The pools' least-squares system is circulant, so an FFT solves it."""
    n = len(ratios)
    prefix = xp.cumsum(xp.concatenate([ratios[-1:], ratios, ratios[: POOL_SIZES[-1]]]), axis=0)
    above, below = xp.zeros(n // 2 + 1, complex), RIDGE
    for size in (size for size in POOL_SIZES if size <= n):
        medians = xp.median(prefix[size : size + n] - prefix[:n], axis=1)
        window = xp.fft.rfft(xp.ones(size), n)
        above += window * xp.fft.rfft(medians - size)
        below = below + xp.abs(window) ** 2
    return 1 + xp.fft.irfft(above / below, n)


def clusters(device, X):
    """k-means on 20 components of the 1,000 most deviant genes, without clusters under 100."""
    xp, totals = device.xp, totals_of(device.xp, X)
    genes = xp.argsort(-gene_deviance(xp, X))[:1000]
    scales = (totals / totals.mean()).astype(np.float32)
    logs = xp.log1p(dense_columns(xp, X, genes) / scales[:, None])
    points, _ = principal_components(xp, logs - logs.mean(axis=0), 20)
    n_centres = min(max(len(points) // 200, 1), 20)
    centres = points[xp.asarray(np.random.default_rng(0).choice(len(points), n_centres, False))]
    for _ in range(25):
        labels = (points @ centres.T - (centres**2).sum(axis=1) / 2).argmax(axis=1)
        members = (labels[:, None] == xp.arange(len(centres))).astype(np.float32)
        sizes = members.sum(axis=0)
        large = sizes >= xp.minimum(sizes.max(), 100)
        centres = (members.T @ points)[large] / sizes[large][:, None]
    return device.to_host(labels)
