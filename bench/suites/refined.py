"""Refined size factors beside pooled ones and library sizes; and the standard errors of both."""

import warnings
from functools import partial

import numpy as np

import gpunorm as gn
from bench.grown import grow
from bench.measure import best_seconds, report
from gpunorm.methods.registry import method_named
from gpunorm.simulation import SCENARIOS, draw, estimation_error
from tests.factors.pooling.measures import split_half, spread_over_repeats
from tests.matrices import SHARED

METHODS = "refined", "pooled", "library"
FILES = (
    "pbmc_facs",
    "pbmc3k",
    "worm_neurons",
    "zeisel_subset",
    "osmfish_cortex",
    "mixology_celseq2",
)
factors = partial(gn.size_factors, device="cpu")


def run():
    warnings.filterwarnings("ignore", ".*cells are empty")
    print(f"Figures are for {', '.join(METHODS)}.")
    report_simulations()
    if SHARED.exists():
        report_real_data()
    report_standard_errors()
    report_times()


def report_each(what, figures, note=""):
    report(what, "  ".join(f"{figure:.3f}" for figure in figures), note)


def report_simulations():
    for size, n_seeds in ({}, 10), ({"depth": 0.1}, 5), ({"depth": 0.02}, 3), ({"n_cells": 150}, 3):
        for scenario in SCENARIOS:
            drawn = (draw(scenario, rng=seed, **size) for seed in range(n_seeds))
            errors = np.array([errors_of(each.counts, each.size_factors) for each in drawn])
            note = f"mean of {n_seeds} seeds; refined at worst {errors[:, 0].max():.3f}"
            report_each(f"error, {scenario} {size or ''}", errors.mean(axis=0), note)


def errors_of(X, truth):
    return [estimation_error(factors(X, method=method), truth) for method in METHODS]


def report_real_data():
    for name in FILES:
        adata = own_genes(name)
        for kind, clusters in ("automatic", "auto"), ("given", adata.obs["label"]):
            splits = np.array([split_half(adata.X, clusters, seed) for seed in range(5)])
            noise, distance = splits.mean(axis=0)
            worst = (splits[:, 0, 0] / splits[:, 0, 1]).max()
            note = f"{noise[0] / noise[1]:.2f} of pooled; at worst {worst:.2f} in 5 splits"
            report_each(f"split-half noise, {name}, {kind} clusters", noise, note)
            closer = np.count_nonzero(splits[:, 1, 0] < splits[:, 1, 2])
            note = f"closer than library size in {closer} of 5"
            report_each("  distance to the other half's pooled factors", distance, note)
    adata = own_genes("mixology_rnamix_celseq2")
    report_each("error against RNA amounts", errors_of(adata.X, adata.obs["rna_amount_pg"]))


def own_genes(name):
    adata = gn.read(SHARED / "data" / f"{name}.h5ad")
    return adata[:, ~adata.var["spike_in"]].copy() if "spike_in" in adata.var else adata


def report_standard_errors():
    for scenario, depth in [(name, 1) for name in SCENARIOS] + [("strong", 0.1), ("moderate", 20)]:
        drawn = draw(scenario, depth=depth, n_genes=4000 if depth > 1 else 10_000)
        spreads = spread_over_repeats(
            lambda X: [factors(X, method=method) for method in METHODS[:2]], drawn, 20
        )
        for method, spread in zip(METHODS[:2], spreads, strict=True):
            fit = method_named(method).function(drawn.counts, standard_errors=True, device="cpu")
            ratios = fit.standard_errors / spread
            what = f"standard error / spread, {method}, {scenario}, depth {depth}"
            note = "median cell; 10% and 90%: {:.2f}, {:.2f}".format(
                *np.quantile(ratios, [0.1, 0.9])
            )
            report(what, f"{np.median(ratios):.2f}", note)


def report_times():
    for n_cells in 3000, 20_000:
        X, labels = grow(n_cells)
        for kind, clusters in ("automatic", "auto"), ("given", labels):
            refined, pooled = (
                best_seconds(partial(factors, X, method=method, clusters=clusters))
                for method in METHODS[:2]
            )
            what = f"{n_cells:,} cells, {kind} clusters, one thread"
            report(what, f"{refined:.3f} s", f"{refined / pooled:.2f} times pooled")
    with_errors = partial(gn.pooled_size_factors, X, standard_errors=True, device="cpu")
    report("  pooled with standard errors", f"{best_seconds(with_errors, repeats=1):.1f} s")
