"""The figures of docs/reference/papers.md: `python -m bench.papers [PAPER ...]`."""

import argparse
import warnings
from io import BytesIO
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from PIL import Image

import gpunorm as gn
from bench.grown import DATA
from gpunorm.cli.demo import plot_against_truth
from gpunorm.comparison.scores import LEAST_MEAN, rejected_share, testable
from gpunorm.methods.registry import MADE_FOR, dividing_methods
from gpunorm.simulation import SCENARIOS, draw, estimation_error

N_SEEDS = 5
#: The first three are those of figure 1, and "pooled" is that of figure 4.
LUN_METHODS = {"deseq": {"variant": "nonzero"}, "tmm": {}, "library": {}}
LUN_METHODS |= {n: {} for n in dividing_methods() if n not in (*LUN_METHODS, *MADE_FOR, "spike_in")}
SURVEY_METHODS = {
    "none": {},
    "LogNormalize": {"method": "library", "target_sum": 1e4},
    "pooled": {},
    "linnorm": {},
    "scnorm": {},
    "scnorm, given the labels": {"method": "scnorm", "conditions": "label"},
    "samstrt": {},
    "grm": {"spike_concentration": "spike_concentration_estimated"},
    "basics": {"spike_concentration": "spike_concentration_estimated"},
}
TOWNES_METHODS = {
    "log CPM": {"method": "library", "target_sum": 1e6},
    "library": {},
    "residual_pca": {},
    "glm_pca": {},
}


def lun():
    """Size factors against the truth. The plot shows the first seed."""
    figure = Figure(figsize=(2.1 * len(LUN_METHODS), 8), layout="constrained")
    panels = figure.subplots(len(SCENARIOS), len(LUN_METHODS), sharex=True, sharey=True)
    errors = pd.DataFrame(0.0, list(SCENARIOS), list(LUN_METHODS))
    for scenario, row in zip(SCENARIOS, panels, strict=True):
        for seed in range(N_SEEDS):
            drawn = draw(scenario, rng=seed)
            for (method, options), panel in zip(LUN_METHODS.items(), row, strict=True):
                factors = gn.size_factors(drawn.counts, method=method, **options)
                errors.loc[scenario, method] += estimation_error(factors, drawn.size_factors)
                if seed == 0:
                    plot_against_truth(panel, drawn, factors, f"{scenario}: {method}")
    figure.supxlabel("true size factor (colours are populations)")
    figure.supylabel("estimated size factor")
    return errors / N_SEEDS, figure


def brain():
    """Genes that need one method's factors as a covariate, when another's are the offsets."""
    adata = anndata.read_h5ad(DATA / "zeisel_subset.h5ad")
    X = adata.X[:, ~adata.var["spike_in"].to_numpy()]
    X = X[:, X.mean(axis=0).A1 >= LEAST_MEAN]
    pooled = gn.size_factors(X, method="pooled", clusters="ranks")
    rivals = {
        method: gn.size_factors(X, method=method, **LUN_METHODS[method])
        for method in ("deseq", "tmm", "library", "refined")
    }
    types, tables = adata.obs["label"].value_counts().index, {}
    figure, rows = Figure(figsize=(9, 2.9), layout="constrained"), np.arange(len(rivals))
    for name, panel in zip(types, figure.subplots(1, len(types), sharey=True), strict=True):
        cells = (adata.obs["label"] == name).to_numpy()
        counts = X[cells][:, testable(X[cells])].toarray().astype(float)
        pairs = [(pooled[cells], factors[cells]) for factors in rivals.values()]
        shares = {
            "pooled as offsets": [rejected_share(counts, ours, other) for ours, other in pairs],
            "the other as offsets": [rejected_share(counts, other, ours) for ours, other in pairs],
        }
        table = (pd.DataFrame(shares, list(rivals)) * counts.shape[1]).round().astype(int)
        tables[name, *counts.shape] = table
        for role, shift, colour in zip(table, (-0.2, 0.2), ("#0072b2", "#d55e00"), strict=True):
            panel.bar_label(panel.barh(rows + shift, table[role], 0.4, color=colour), padding=2)
        panel.set(title=name, xlim=(0, 1.1 * counts.shape[1]), ylim=(len(rows) - 0.5, -0.5))
        panel.set_yticks(rows, list(rivals))
    figure.legend(panel.containers, list(table), loc="outside upper center", ncols=2, frameon=False)
    figure.supxlabel("genes that need the covariate", fontsize=10)
    return pd.concat(tables, names=["type", "cells", "genes", "other"]), figure


def survey():
    """Kappa, by method."""
    figure, tables = Figure(figsize=(8, 3), layout="constrained"), {}
    names, rows = ["islam2011", "pbmc3k"], np.arange(len(SURVEY_METHODS))
    for name, panel in zip(names, figure.subplots(1, 2, sharey=True), strict=True):
        adata = anndata.read_h5ad(DATA / f"{name}.h5ad")
        adata = adata[adata.obs["label"] != "unassigned"].copy()
        table = gn.compare(adata, methods=SURVEY_METHODS, labels="label")
        for method, row in table[(table["reason"] + table["notes"]) != ""].iterrows():
            print(f"{name}, {method}: {row['reason']}{row['notes']}")
        tables[name] = table[["kappa", "kappa_sd"]]
        panel.errorbar(table["kappa"], rows, xerr=table["kappa_sd"], fmt="o", color="#0072b2")
        panel.set(title=name, xlabel="kappa", ylim=(len(rows) - 0.5, -0.5))
        panel.set_yticks(rows, table.index)
        panel.grid(axis="y", color="0.9")
    return pd.concat(tables, axis=1), figure


def townes():
    """The first component against the share of zeros, in one sorted population and in all ten."""
    adata = anndata.read_h5ad(DATA / "pbmc_facs.h5ad")
    is_monocyte = adata.obs["label"].str.contains("Monocyte")
    subsets = {"monocytes": adata[is_monocyte].copy(), "all cells": adata}
    figure = Figure(figsize=(9, 4.6), layout="constrained")
    panels = figure.subplots(len(subsets), len(TOWNES_METHODS), sharex="row")
    correlations = pd.DataFrame(np.nan, list(subsets), list(TOWNES_METHODS))
    for (name, subset), row in zip(subsets.items(), panels, strict=True):
        details = gn.compare(subset, methods=TOWNES_METHODS).details
        zeros = details.cells["zero_share"]
        for (method, components), panel in zip(details.components.items(), row, strict=True):
            correlations.loc[name, method] = abs(np.corrcoef(zeros, components[:, 0])[0, 1])
            panel.scatter(zeros, components[:, 0], s=3, linewidths=0, color="#0072b2")
            panel.set_title(f"{name}: {method}", fontsize=10)
            panel.set_yticks([])
    figure.supxlabel("share of zeros")
    figure.supylabel("first component")
    correlations.insert(0, "cells", [subset.n_obs for subset in subsets.values()])
    return correlations, figure


def genes():
    """The plots of docs/reference/gene-variance.md, and how far their choices of genes agree."""
    adata = anndata.read_h5ad(DATA / "pbmc3k.h5ad")
    gn.pp.highly_deviant_genes(adata)
    gn.pp.model_gene_variance(adata)
    figure = Figure(figsize=(11, 3.75))
    panels = figure.subplots(
        1, 2, gridspec_kw={"left": 0, "right": 1, "top": 1, "bottom": 0, "wspace": 0}
    )
    for plot, panel in zip((gn.pl.gene_variance, gn.pl.gene_deviance), panels, strict=True):
        plot(adata, figure=Figure()).savefig(png := BytesIO(), format="png", dpi=170)
        panel.imshow(Image.open(png))
        panel.set_axis_off()
    return pd.crosstab(adata.var["highly_variable"], adata.var["highly_deviant"]), figure


def save_small(figure, path):
    png = BytesIO()
    figure.savefig(png, format="png", dpi=85)
    Image.open(png).convert("RGB").quantize(32, Image.Quantize.FASTOCTREE).save(path, optimize=True)


PAPERS = {paper.__name__: paper for paper in (lun, brain, survey, townes, genes)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("papers", nargs="*", metavar="PAPER", help=f"of {', '.join(PAPERS)}")
    parser.add_argument("-o", "--output", type=Path, default=Path(__file__).parents[1] / "docs/img")
    arguments = parser.parse_args()
    if unknown := set(arguments.papers) - set(PAPERS):
        parser.error(f"no paper {unknown.pop()!r}")
    arguments.output.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore", gn.GpunormWarning)  # the bulk methods are known not to suit
    for name in arguments.papers or PAPERS:
        print(f"\n{name}", flush=True)
        if name != "lun" and not DATA.is_dir():
            print(f"Skipped: it needs the data sets in {DATA}, or under GPUNORM_SHARED.")
            continue
        table, figure = PAPERS[name]()
        print(table.round(3).to_string(), flush=True)
        save_small(figure, arguments.output / f"{name}.png")
