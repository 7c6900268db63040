"""Plots with a point for each gene, in which the chosen ones are marked."""

from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from gpunorm.base.docstrings import documented
from gpunorm.base.errors import InputError
from gpunorm.base.options import as_count, require_choice
from gpunorm.pl.methods import PLAIN, sized
from gpunorm.pp.options import gene_column, gene_names

CHOSEN, OTHER, TREND = "#d55e00", "0.6", "#0072b2"
FAMILIES = ("binomial", "poisson")
#: The genes' names lie at least this share of the panel's height apart.
LINE_HEIGHT = 0.04


@documented
def gene_variance(adata: AnnData, *, n_names: int = 10, figure: Figure | None = None) -> Figure:
    """Each gene's variance against its mean, with the trend and the highly variable genes.

    With batches the trend is an average of several, and is drawn as a point for each gene.

    Parameters
    ----------
    adata
        After `gpunorm.pp.model_gene_variance`.
    n_names
        This many of the genes furthest above the trend are named.

    Examples
    --------
    >>> gn.pp.model_gene_variance(adata, n_top_genes=50)
    >>> figure = gn.pl.gene_variance(adata)
    """
    n_names = as_count(n_names, "n_names", 0)
    columns = {"x": "variance_mean", "y": "variance_total", "trend": "variance_tech"}
    genes = _genes(adata, columns | {"chosen": "highly_variable"}, "model_gene_variance")
    figure, panel = _points(genes, figure)
    trend = genes.sort_values("x")
    if "batch" in adata.uns.get("gpunorm", {}).get("model_gene_variance", {}).get("params", {}):
        panel.scatter(trend["x"], trend["trend"], 2, TREND, linewidths=0, label="batches' trend")
    else:
        panel.plot(trend["x"], trend["trend"], color=TREND, label="trend")
    panel.set(xlabel="mean of log2 expression", ylabel="variance of log2 expression")
    _name(panel, genes.iloc[np.argsort(genes["trend"] - genes["y"])[:n_names]])
    return figure


@documented
def gene_deviance(
    adata: AnnData, *, family: str | None = None, n_names: int = 10, figure: Figure | None = None
) -> Figure:
    """The genes' deviances from the highest down, with the highly deviant genes.

    Where the curve flattens, further genes add mostly noise.

    Parameters
    ----------
    adata
        After `gpunorm.pp.highly_deviant_genes`.
    family
        `"binomial"` or `"poisson"`. By default the one by which the genes were chosen.
    n_names
        This many of the most deviant genes are named.

    Examples
    --------
    >>> gn.pp.highly_deviant_genes(adata, n_top_genes=50)
    >>> figure = gn.pl.gene_deviance(adata)
    """
    n_names = as_count(n_names, "n_names", 0)
    if family is None:
        step = getattr(adata, "uns", {}).get("gpunorm", {}).get("highly_deviant_genes", {})
        family = step.get("params", {}).get("family", FAMILIES[0])
    require_choice(family, FAMILIES, "family")
    columns = {"y": f"{family}_deviance", "chosen": "highly_deviant"}
    genes = _genes(adata, columns, "highly_deviant_genes")
    genes = genes[genes["y"] > 0].sort_values("y", ascending=False, kind="stable")
    genes["x"] = np.arange(1, len(genes) + 1)
    figure, panel = _points(genes, figure)
    panel.set(xlabel="rank", ylabel=f"{family} deviance", yscale="log")
    _name(panel, genes[:n_names])
    return figure


def _genes(adata: AnnData, columns: dict[str, str], step: str) -> pd.DataFrame:
    if not isinstance(adata, AnnData):
        raise InputError(f"This plot takes an AnnData, not {type(adata).__name__}.")
    for name in columns.values():
        if name not in adata.var:
            raise InputError(f"var has no column {name!r}. Run gpunorm.pp.{step} first.")
    values = {role: gene_column(adata, name, role).to_numpy() for role, name in columns.items()}
    return pd.DataFrame(values, gene_names(adata)).dropna().astype({"chosen": bool})


def _points(genes: pd.DataFrame, figure: Figure | None) -> tuple[Figure, Axes]:
    figure = sized(figure, 6.5, 4.4)
    panel = figure.subplots()
    for marked, colour, kind in (False, OTHER, "other"), (True, CHOSEN, "chosen"):
        part = genes[genes["chosen"] == marked]
        label = f"{len(part):,} {kind} genes"
        panel.scatter(part["x"], part["y"], 7, colour, linewidths=0, label=label, rasterized=True)
    return figure, panel


def _name(panel: Axes, genes: pd.DataFrame) -> None:
    """Add the legend, and name the genes beside their points, each on a line of its own."""
    panel.figure.legend(loc="outside upper center", ncols=3, frameon=False, markerscale=2)
    panel.autoscale_view()
    to_shares, height = panel.transScale + panel.transLimits, 1.0
    line = {"arrowstyle": "-", "color": "0.75", "linewidth": 0.5, "relpos": (0, 0.5)}
    style: dict[str, Any] = {"textcoords": "axes fraction", "va": "center", "fontsize": 8, **PLAIN}
    for name, gene in genes.sort_values("y", ascending=False).iterrows():
        point = gene["x"], gene["y"]
        across, up = to_shares.transform(point)
        height = min(up, height - LINE_HEIGHT)
        panel.annotate(str(name), point, (across + 0.05, height), arrowprops=line, **style)
