"""The plots of quality control, and the barcodes that they and a run's page show."""

from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.figure import Figure

from gpunorm.base.docstrings import documented
from gpunorm.base.errors import InputError, listed
from gpunorm.matrix import evenly
from gpunorm.pl.methods import PLAIN, sized
from gpunorm.pp._qc import by_sample
from gpunorm.pp.options import samples_of

#: Each panel's columns across and up, and its name. The first is the barcode-rank curve.
PANELS = {
    ("rank", "total_counts"): "counts against rank",
    ("total_counts", "n_genes_by_counts"): "genes against counts",
    ("total_counts", "pct_counts_mt"): "mitochondrial % against counts",
    ("total_counts", "doublet_score"): "doublet score against counts",
}
#: The other axes are logarithmic.
LINEAR = ("pct_counts_mt", "doublet_score")
#: Of the reasons of `qc` and of a command's filters, in the order of drawing.
COLOURS = {"empty_droplet": "#b8b8b8", "pass": "#56b4e9", "min_counts": "#e69f00"}
COLOURS |= {"min_genes": "#8c6d31", "max_mito": "#e377c2", "doublet": "#000000"}
COLOURS |= {"few_genes": "#009e73", "low_counts": "#8e44ad", "high_mito": "#d55e00"}
MOST_SAMPLES, MOST_POINTS, N_RANKS = 10, 3000, 100


@documented
def qc(adata: AnnData, samples: Any = None, *, figure: Figure | None = None) -> Figure:
    """Each sample's barcode-rank curve, and its cells' genes, mitochondrial shares and doublet
    scores against their counts, coloured by the reason for which they failed.

    Parameters
    ----------
    adata
        After `gpunorm.pp.qc` and before anything is dropped, or the output of `--qc`.
    samples
        The names of the samples, which get a row each. By default the first ten.

    Examples
    --------
    >>> gn.pp.qc(adata, mito=adata.var_names[:13])
    >>> figure = gn.pl.qc(adata)
    """
    if "qc" not in (notes := getattr(adata, "uns", {}).get("gpunorm", {})):
        raise InputError("This plot takes an AnnData after gpunorm.pp.qc.")
    labels = samples_of(adata.obs, notes["qc"]["params"].get("batch"))
    barcodes = adata.obs.filter([up for _, up in PANELS]).assign(sample=labels)
    removed = [notes["filter"]["removed"]] if "removed" in notes.get("filter", {}) else []
    barcodes = pd.concat([barcodes.assign(reason=adata.obs["qc_reason"]), *removed])
    points = points_of(barcodes, MOST_POINTS)
    thresholds = by_sample(adata, "find_doublets", "threshold")
    known = list(dict.fromkeys([*labels.categories, *points["sample"]]))
    names = known[:MOST_SAMPLES] if samples is None else list(map(str, np.atleast_1d(samples)))
    if not names or set(names) - set(known):
        raise InputError(f"`samples` must name some of {listed(known)}.")
    figure, panels = sized(figure, 12, 2.4 * len(names) + 0.6), panels_of(points)
    rows = figure.subplots(len(names), len(panels), sharex="col", sharey="col", squeeze=False)
    dots = {}
    for name, row in zip(names, rows, strict=True):
        row[0].set_title(name, loc="left", **PLAIN)
        for (x, y), panel in zip(panels, row, strict=True):
            for reason, own in shown_in(points[points["sample"] == name], x).items():
                dots[reason] = panel.scatter(own[x], own[y], 6, COLOURS[reason], linewidths=0)
            if y == "doublet_score" and name in thresholds:
                panel.axhline(thresholds[name], color="0.3", linestyle="--", linewidth=1)
            panel.set(xscale="log", yscale="linear" if y in LINEAR else "log", xlabel=PANELS[x, y])
    figure.legend(dots.values(), dots, loc="outside upper center", ncols=len(dots), markerscale=3)
    return figure


def points_of(barcodes: pd.DataFrame, most: int) -> pd.DataFrame:
    """The barcodes to draw, with their ranks: up to about `most` of each sample and reason."""
    ranked = barcodes[barcodes["total_counts"] > 0].sort_values("total_counts", ascending=False)
    ranked["rank"] = ranked.groupby("sample", observed=True).cumcount().to_numpy() + 1
    # Even steps alone would leave gaps in the curve, whose axis of ranks is logarithmic.
    is_drawn = np.isin(ranked["rank"], np.geomspace(1, len(ranked) + 1, N_RANKS).round())
    for own in ranked.groupby(["sample", "reason"], observed=True).indices.values():
        is_drawn[evenly(np.asarray(own), most)] = True
    return ranked[is_drawn]


def panels_of(points: pd.DataFrame) -> list[tuple[str, str]]:
    return [(across, up) for across, up in PANELS if up in points and (points[up] > 0).any()]


def shown_in(points: pd.DataFrame, across: str) -> dict[str, pd.DataFrame]:
    """The points of a panel, by reason. Empty droplets are only on the curve."""
    found = dict(list(points.groupby("reason", observed=True)))
    hidden = "empty_droplet" if across != "rank" else None
    return {reason: found[reason] for reason in COLOURS if reason in found and reason != hidden}
