"""The page that shows a run of `normalize` or `preprocess`. It draws a sample of the cells."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter, MaxNLocator

from gpunorm.pl import markup, samples
from gpunorm.pl.panels import label_colours, sized

MOST_CELLS, N_NAMED_GENES, MOST_ROWS_ON_TOP = 6000, 40, 12
BLUE, GREY = "#0072b2", "#b8b8b8"


@dataclass(frozen=True)
class Run:
    adata: AnnData
    #: `sample`, `total` and `kept`: for the cells of `adata`, and then for the filtered ones.
    cells: pd.DataFrame
    n_dropped_genes: int
    #: The key in `obsm`, if the run made an embedding.
    embedding: str | None
    notes: Sequence[str]


def run_report(run: Run, title: str) -> str:
    cells, record = run.cells, run.adata.uns["gpunorm"]
    method = record["normalize"]["params"]["method"]
    if record.get("size_factors", {}).get("params", {}).get("method") == method:
        cells = cells.assign(factor=pd.Series(run.adata.obs["size_factors"].to_numpy()))
    summary = "".join(markup.text("p", sentence) for sentence in _summary(run, method))
    parts = [f'<section class="verdict">{summary}</section>', samples.table(cells)]
    if run.embedding is not None:
        scores = np.asarray(run.adata.obsm[run.embedding])
        parts += [_genes(run.adata.var), _variance(run, scores), _embedding(cells, scores)]
    if cells["sample"].nunique() > MOST_ROWS_ON_TOP:  # a long table would bury the pictures
        parts.append(parts.pop(1))
    return markup.page(title, parts, samples.STYLE)


def _summary(run: Run, method: str) -> Iterator[str]:
    adata, record = run.adata, run.adata.uns["gpunorm"]
    yield f"{adata.n_obs:,} cells and {adata.n_vars:,} genes, normalized by the method “{method}”."
    factors = record.get("size_factors", {})
    if "reason" in factors and factors["params"]["method"] == method:
        yield f"Why this method: {factors['reason']}."
    if not run.cells["kept"].all() or run.n_dropped_genes:
        limits = record["filter"]["params"].items()
        flags = ", ".join(f"--{name.replace('_', '-')} {value}" for name, value in limits)
        n_cells = (~run.cells["kept"]).sum()
        yield f"The filters ({flags}) left out {n_cells:,} cells and {run.n_dropped_genes:,} genes."
    else:
        yield "No cell or gene was filtered out."
    yield from (f"{note[0].upper()}{note[1:].rstrip('.')}." for note in run.notes)


def _genes(var: pd.DataFrame) -> str:
    if "binomial_deviance" not in var or "highly_variable" not in var:
        return ""
    ranked = var[var["binomial_deviance"] > 0].sort_values("binomial_deviance", ascending=False)
    chosen, ranks = ranked["highly_variable"].to_numpy(bool), np.arange(1, len(ranked) + 1)
    figure = sized(Figure(), 6, 3)
    panel = figure.subplots()
    for mask, colour, label in (chosen, BLUE, "chosen"), (~chosen, GREY, "others"):
        panel.plot(ranks[mask], ranked["binomial_deviance"][mask], ".", ms=3, c=colour, label=label)
    panel.set(xscale="log", yscale="log", xlabel="Rank of the gene", ylabel="Deviance")
    panel.legend(frameon=False, markerscale=3)
    names = ranked.get("feature_name", ranked.index)[chosen][:N_NAMED_GENES]
    lead = (
        f"{chosen.sum():,} genes were chosen. A gene's deviance says how far its share of the "
        f"counts differs between cells. The highest are {', '.join(map(str, names))}."
    )
    return markup.picture("Chosen genes", figure, markup.text("p", lead))


def _variance(run: Run, scores: np.ndarray) -> str:
    shares = (
        run.adata.uns.get("pca", {}).get("variance_ratio") if run.embedding == "X_pca" else None
    )
    heights = (
        scores[_drawn(len(scores))].var(axis=0) if shares is None else 100 * np.asarray(shares)
    )
    figure = sized(Figure(), 6, 2.6)
    panel = figure.subplots()
    panel.bar(np.arange(1, len(heights) + 1), heights, color=BLUE)
    panel.set(xlabel="Component", ylabel="Variance" if shares is None else "Share of variance (%)")
    panel.xaxis.set_major_locator(MaxNLocator(integer=True))
    lead = "Components beyond the point where the bars level off hold mostly noise."
    return markup.picture("Variance of the components", figure, markup.text("p", lead))


def _drawn(n_cells: int) -> np.ndarray:
    """In a random order, so that no sample covers the others."""
    return np.random.default_rng(0).choice(n_cells, min(n_cells, MOST_CELLS), replace=False)


def _embedding(cells: pd.DataFrame, scores: np.ndarray) -> str:
    drawn, names = _drawn(len(scores)), cells["sample"].cat.categories
    points, cells = scores[drawn], cells.iloc[drawn]
    pairs = [(first, first + 1) for first in (0, 2) if first + 1 < scores.shape[1]] or [(0, 0)]
    figure = sized(Figure(), 10, 4 * len(pairs))
    colours, totals = label_colours(len(names))[cells["sample"].cat.codes], cells["total"].clip(1)
    depths = LogNorm(*np.quantile(totals, [0.01, 0.99]) * [0.99, 1.01])
    rows = figure.subplots(len(pairs), 2, squeeze=False)
    for (x, y), (left, right) in zip(pairs, rows, strict=True):
        style = {"s": np.clip(2e4 / len(points), 4, 25), "linewidths": 0}
        left.scatter(points[:, x], points[:, y], c=colours, **style)
        dots = right.scatter(points[:, x], points[:, y], c=totals, norm=depths, **style)
        bar = figure.colorbar(dots, label="Counts in the cell", format="{x:,.0f}")
        bar.minorformatter = LogFormatter(minor_thresholds=(2, 0.5))
        for panel, title in (left, "By sample"), (right, "By depth"):
            panel.set(title=title, xlabel=f"Component {x + 1}", ylabel=f"Component {y + 1}")
    lead = f"A random {len(drawn):,} of the cells. " * (len(drawn) < len(scores)) + (
        "Samples of like cells that lie apart need integrating. Depth may differ between cell "
        "types, but should make no gradient within one."
    )
    return markup.picture("The embedding", figure, markup.text("p", lead) + markup.legend(names))
