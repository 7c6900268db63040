"""Pooled size factors on the CPU: beside scran, on two threads, at scale, and their accuracy."""

from functools import partial

import numpy as np

import gpunorm as gn
from bench.grown import grow
from bench.measure import best_seconds, peak_megabytes, report
from bench.r import run_r
from gpunorm.models.simulation import SCENARIOS, draw, estimation_error

SCRAN = """
labels <- given("labels")
pooled <- scuttle::pooledSizeFactors
keep("seconds", system.time(factors <- pooled(counts, clusters = labels))[["elapsed"]])
keep("factors", factors)
"""
pooled = partial(gn.size_factors, method="pooled", device="cpu")


def run():
    X, labels = grow(20_000)
    scran = run_r(SCRAN, X, labels=labels)
    given, auto = partial(pooled, X, clusters=labels), partial(pooled, X)
    one, two, automatic = best_seconds(given), best_seconds(given, 2), best_seconds(auto)
    peer = scran["seconds"][0]
    report("20,000 cells, given clusters: scran", f"{peer:.1f} s")
    report("  gpunorm, one thread", f"{one:.3f} s", f"{peer / one:.0f} times as fast")
    report("  gpunorm, two threads", f"{two:.3f} s", f"{one / two:.2f} times one thread")
    report("  largest relative difference", f"{np.abs(given() / scran['factors'] - 1).max():.1e}")
    report("  automatic clusters, one thread", f"{automatic:.3f} s", f"{automatic / one:.2f} times")

    X, labels = grow(200_000)
    for name, clusters, small in ("given", labels, one), ("automatic", "auto", automatic):
        call = partial(pooled, X, clusters=clusters)
        seconds, peak = best_seconds(call, repeats=3), peak_megabytes(call)
        note = f"{seconds / small:.1f} times 20,000; {peak:.0f} MB beyond the input"
        report(f"200,000 cells, {name} clusters, one thread", f"{seconds:.2f} s", note)

    report_batches(X)

    for scenario in SCENARIOS:
        drawn = (draw(scenario, rng=seed) for seed in range(10))
        errors = [estimation_error(pooled(each.counts), each.size_factors) for each in drawn]
        note = f"mean of 10 seeds; worst {max(errors):.3f}"
        report(f"error with automatic clusters, {scenario}", f"{np.mean(errors):.3f}", note)


def report_batches(X):
    for n_batches in 10, 1000:
        batch = np.random.default_rng(0).integers(n_batches, size=X.shape[0])
        seconds = best_seconds(partial(pooled, X, batch=batch), repeats=2)
        report(f"  in {n_batches:,} batches", f"{seconds:.2f} s")
