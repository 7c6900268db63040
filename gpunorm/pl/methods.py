"""Plots of the methods in a comparison: of their cells, and of their scores."""

from collections.abc import Container
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogFormatter, NullFormatter
from sklearn.manifold import TSNE
from threadpoolctl import threadpool_limits

from gpunorm.base.docstrings import documented
from gpunorm.base.errors import InputError, listed
from gpunorm.base.options import Seed, as_count, as_generator
from gpunorm.comparison.table import SCORES, Details
from gpunorm.comparison.trial import FEWEST_CELLS
from gpunorm.device import CpuDevice

#: t-SNE maps this many cells by default, in this many steps.
TSNE_CELLS, TSNE_STEPS = 1000, 500
LABELS_PER_COLUMN, MOST_LABELS_IN_LEGEND = 12, 48
#: These options keep matplotlib from taking a pair of dollar signs in users' text for a formula.
PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}
#: A row of a figure has at most this many panels.
MOST_COLUMNS = 5
TAKES_THE_TABLE = "The plots take the table that gpunorm.compare returns, or rows of it"


@documented
def pca(table: pd.DataFrame, *, legend: bool = True, figure: Figure | None = None) -> Figure:
    """Each method's first two components, coloured by label, or else by library size.

    Examples
    --------
    >>> table = gn.compare(adata, methods=["none", "library"], labels="label", max_cells=40)
    >>> figure = gn.pl.pca(table)
    """
    details = details_of(table)
    methods = _methods_with(table, details.components, "components")
    points = {name: details.components[name][:, :2] for name in methods}
    return _maps(points, details.cells, "components 1 and 2", legend, figure)


@documented
def tsne(
    table: pd.DataFrame,
    *,
    max_cells: int = TSNE_CELLS,
    rng: Seed = 0,
    legend: bool = True,
    figure: Figure | None = None,
) -> Figure:
    """A t-SNE of each method's components, for the same random `max_cells` cells.

    Parameters
    ----------
    max_cells, rng
        Of more cells, a sample of this many is mapped; and its seed.

    Examples
    --------
    >>> table = gn.compare(adata, methods=["none", "library"], labels="label", max_cells=40)
    >>> figure = gn.pl.tsne(table)
    """
    details = details_of(table)
    methods = _methods_with(table, details.components, "components")
    max_cells = as_count(max_cells, "max_cells", FEWEST_CELLS)
    chosen = as_generator(rng).permutation(len(details.cells))[:max_cells]
    maps = CpuDevice().map(_mapped, [details.components[name][chosen] for name in methods])
    points = dict(zip(methods, maps, strict=True))
    caption = f"t-SNE of {len(chosen):,} of the {len(details.cells):,} compared cells"
    return _maps(points, details.cells.iloc[chosen], caption, legend, figure)


@documented
def size_factors(
    table: pd.DataFrame, *, legend: bool = True, figure: Figure | None = None
) -> Figure:
    """Each method's size factors against the library sizes. The line is proportionality.

    Examples
    --------
    >>> table = gn.compare(adata, methods=["none", "library"], labels="label", max_cells=40)
    >>> figure = gn.pl.size_factors(table)
    """
    details = details_of(table)
    methods = _methods_with(table, details.size_factors, "size factors")
    sizes = details.cells["library_size"].to_numpy()
    ends = np.array([sizes.min(), sizes.max()])
    figure, panels = _grid(figure, methods, sharey=True)
    for name, panel in zip(methods, panels, strict=True):
        panel.plot(ends, ends / sizes.mean(), color="0.4", linewidth=0.8)
        _scatter(panel, np.column_stack([sizes, details.size_factors[name]]), details.cells)
        panel.set_xscale("log")
        panel.set_yscale("log", base=2)
        panel.yaxis.set_major_formatter("{x:g}")
        panel.yaxis.set_minor_formatter(NullFormatter())
        panel.xaxis.set_major_formatter("{x:,.0f}")
        panel.xaxis.set_minor_formatter(LogFormatter(minor_thresholds=(1, 0)))
        panel.tick_params(which="both", labelsize=8)
    figure.supxlabel("library size", fontsize=10)
    figure.supylabel("size factor", fontsize=10)
    if legend and "label" in details.cells:
        _add_legend(figure, details.cells["label"])
    return figure


@documented
def scores(table: pd.DataFrame, *, figure: Figure | None = None) -> Figure:
    """A panel for each score, and a point for each method. Kappa has bars of its spread.

    Examples
    --------
    >>> table = gn.compare(adata, methods=["none", "library"], labels="label", max_cells=40)
    >>> figure = gn.pl.scores(table)
    """
    _require_table(table)
    known = table[[name for name in SCORES if name in table]].dropna(how="all")
    shown = known.drop(columns="kappa_sd", errors="ignore").dropna(how="all", axis=1)
    if shown.empty:
        raise InputError("No method in the table has scores to plot.")
    titles = [SCORES[name].title for name in shown]
    figure, panels = _grid(figure, titles, 0.7 + 0.2 * len(shown), sharey=True)
    rows = np.arange(len(shown))
    for name, panel in zip(shown, panels, strict=True):
        spread = known.get("kappa_sd") if name == "kappa" else None
        panel.errorbar(shown[name], rows, xerr=spread, fmt="o", markersize=4, color="#0072b2")
        panel.set_yticks(rows, list(shown.index), **PLAIN)
        panel.set_ylim(len(rows) - 0.5, -0.5)
        panel.grid(axis="y", color="0.9")
        panel.locator_params(axis="x", nbins=4)
        panel.tick_params(labelsize=8)
    return figure


@documented
def de_overlap(table: pd.DataFrame, *, figure: Figure | None = None) -> Figure:
    """For each pair of methods, how far they find the same differentially expressed genes.

    Examples
    --------
    >>> table = gn.compare(adata, methods=["none", "library"], labels="label", max_cells=40)
    >>> figure = gn.pl.de_overlap(table)
    """
    overlaps = details_of(table).de_overlaps
    methods = _methods_with(table, overlaps, "differentially expressed genes")
    shares, places = overlaps.loc[methods, methods].to_numpy(), range(len(methods))
    side = 1.5 + 0.42 * len(methods)
    figure = sized(figure, side, side)
    panel = figure.subplots()
    panel.imshow(shares, vmin=0, vmax=1, cmap="Blues")
    panel.set_xticks(places, methods, rotation=45, ha="right", fontsize=9, **PLAIN)
    panel.set_yticks(places, methods, fontsize=9, **PLAIN)
    for row, column in np.argwhere(np.isfinite(shares)):
        share = shares[row, column]
        colour = "white" if share > 0.6 else "black"
        panel.text(column, row, f"{share:.2f}", ha="center", va="center", fontsize=8, color=colour)
    return figure


def _mapped(components: np.ndarray) -> np.ndarray:
    if not np.ptp(components, axis=0).any():  # t-SNE would divide by their spread
        return components[:, :2]
    perplexity = min(30, (len(components) - 1) / 3)
    mapper = TSNE(perplexity=perplexity, max_iter=TSNE_STEPS, random_state=0)
    # Its own threads meet at every step, which on a busy machine takes longer than the work.
    with threadpool_limits(1, "openmp"):
        return mapper.fit_transform(components)


def _maps(
    points: dict[str, Any], cells: pd.DataFrame, caption: str, legend: bool, figure: Figure | None
) -> Figure:
    figure, panels = _grid(figure, list(points))
    for coordinates, panel in zip(points.values(), panels, strict=True):
        drawn = _scatter(panel, coordinates, cells)
        panel.set(xticks=[], yticks=[])
    figure.supxlabel(caption, fontsize=10)
    if "label" not in cells:
        figure.colorbar(drawn, ax=panels, label="library size", shrink=0.8)
    elif legend:
        _add_legend(figure, cells["label"])
    return figure


def _scatter(panel: Axes, points: np.ndarray, cells: pd.DataFrame) -> Any:
    order = np.random.default_rng(0).permutation(len(cells))  # or the last label would hide others
    colours: dict[str, Any] = {"c": cells["library_size"].to_numpy()[order], "norm": LogNorm()}
    if "label" in cells:
        labels = cells["label"].array
        colours = {"c": label_colours(len(labels.categories))[labels.codes[order]]}
    size = np.clip(5000 / len(cells), 2, 16)
    x, y = points[order].T
    return panel.scatter(x, y, s=size, linewidths=0, rasterized=True, **colours)


def _add_legend(figure: Figure, labels: pd.Series) -> None:
    names = labels.cat.categories
    if len(names) > MOST_LABELS_IN_LEGEND:
        return
    marks = [Line2D([], [], marker="o", linestyle="", color=c) for c in label_colours(len(names))]
    n_columns = -(-len(names) // LABELS_PER_COLUMN)
    style: dict[str, Any] = {"loc": "outside right upper", "frameon": False, "fontsize": 8}
    # Named afterwards, since a legend drops names that start with an underscore.
    legend = figure.legend(marks, [""] * len(names), ncols=n_columns, **style)
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=name, **PLAIN)
    figure.set_figwidth(figure.get_figwidth() + legend.get_window_extent().width / figure.dpi)


def _require_table(table: pd.DataFrame) -> None:
    if not isinstance(table, pd.DataFrame):
        raise InputError(
            f"{TAKES_THE_TABLE}, not {type(table).__name__}. For one row, use "
            "table.loc[[name]]; to plot an AnnData, use scanpy.pl."
        )


def details_of(table: pd.DataFrame) -> Details:
    _require_table(table)
    details = getattr(table, "details", None)
    if not isinstance(details, Details):
        raise InputError(f"{TAKES_THE_TABLE}; this one has no `details`.")
    if unknown := [name for name in table.index if name not in details.methods]:
        raise InputError(
            f"The rows {listed(unknown)} are not among the compared methods. Keep the table's "
            'index, and name rows in gpunorm.compare: methods={"name": {"method": "pooled"}}.'
        )
    return details


def _methods_with(table: pd.DataFrame, results: Container[str], what: str) -> list[str]:
    if methods := [name for name in table.index if name in results]:
        return methods
    raise InputError(f"No method in the table has {what} to plot.")


def sized(figure: Figure | None, width: float, height: float) -> Figure:
    """The given figure, or else a new one of pyplot's, at this size in inches."""
    if figure is None:
        from matplotlib import pyplot  # chooses a backend, which a report does not need

        figure = pyplot.figure()
    if not isinstance(figure, Figure):
        raise InputError(f"`figure` must be a whole Figure, not {type(figure).__name__}.")
    figure.set_size_inches(width, height)
    figure.set_layout_engine("constrained")
    return figure


def _grid(
    figure: Figure | None, titles: list[str], height: float = 2.5, **shared: Any
) -> tuple[Figure, list[Axes]]:
    n_rows = -(-len(titles) // MOST_COLUMNS)
    n_columns = -(-len(titles) // n_rows)
    figure = sized(figure, 2.4 * n_columns + 1, height * n_rows + 0.3)
    panels = list(figure.subplots(n_rows, n_columns, squeeze=False, **shared).flat)
    for panel in panels[len(titles) :]:
        panel.remove()
    for panel, title in zip(panels, titles, strict=False):
        panel.set_title(title, fontsize=10, **PLAIN)
    return figure, panels[: len(titles)]


def label_colours(n_labels: int) -> np.ndarray:
    if n_labels > 20:
        return colormaps["turbo"](np.linspace(0, 1, n_labels))
    return colormaps["tab20"](np.r_[0:20:2, 1:20:2][:n_labels])  # the dark shades first
