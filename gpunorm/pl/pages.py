"""The HTML pages: the report of a comparison, and that of a run of a command.

Each holds its own pictures and style, and escapes users' text.
"""

from base64 import b64encode
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from html import escape
from io import BytesIO
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.colors import LogNorm, to_hex
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter, MaxNLocator

from gpunorm.base import __version__
from gpunorm.base.docstrings import documented
from gpunorm.comparison.table import SCORES, Details, could_not_run, verdict
from gpunorm.pl import methods, quality
from gpunorm.pl.methods import TSNE_CELLS, details_of, label_colours, sized
from gpunorm.pp._qc import by_sample

#: A run's page draws this many cells, names so many genes, and starts with a table up to so long.
MOST_CELLS, N_NAMED_GENES, MOST_ROWS_ON_TOP = 6000, 40, 12
BLUE, GREY = "#0072b2", "#b8b8b8"
#: The size and margins of a sample's drawings. As SVG, hundreds of them take under a second.
WIDTH, HEIGHT, LEFT, BELOW = 240, 130, 54, 28
#: The bins of a histogram; and the points that are drawn for one sample, and for all together.
N_BINS, MOST_POINTS, ALL_POINTS = 40, 600, 30_000
BEFORE_INTEGRATION = (
    "Samples of like cells that lie apart need integrating. Depth may differ between cell types, "
    "but should make no gradient within one."
)
INTEGRATED = "Samples should now overlap wherever they hold the same kinds of cells."
FILTERED = (
    "A barcode has the colour of the first test that it failed, and any dashed line is the "
    "threshold of doublets. Of a numerous kind only a part is drawn, so the rare ones stand out."
)
DOTS_PER_INCH, PIXELS_PER_INCH = 130, 90
STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #222; background: #fff; max-width: 1180px;
       margin: 2em auto; padding: 0 1em; overflow-wrap: break-word }
h1 { font-size: 1.6em } h2 { font-size: 1.2em; margin-top: 1.8em }
img { max-width: 100% }
.wide { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .3em .45em; border-bottom: 1px solid #ddd; text-align: right;
         vertical-align: top }
th:first-child { text-align: left }
.verdict { background: #f2f7fb; border-left: 4px solid #0072b2; padding: .1em 1em }
.verdict p:first-child { font-weight: 600 }
.reason, footer { color: #666; font-size: .9em }
dl { display: grid; grid-template-columns: fit-content(30%) 1fr; gap: .3em 1.2em }
dt { font-weight: 600 } dd { margin: 0 }
.legend span { display: inline-block; margin-right: 1.2em }
.legend i { display: inline-block; width: .7em; height: .7em; margin-right: .35em;
            border-radius: 50% }
"""
STYLE_OF_SAMPLES = """
.samples td, .samples th { vertical-align: middle }
.samples th:first-child { max-width: 18em }
.samples tr:first-child th:nth-last-child(-n+2) { text-align: center }
svg { display: block; font-size: 10px; fill: #555 }
svg .grid { stroke: #e3e3e3 }
svg .points { stroke-width: 3.2; stroke-linecap: round; stroke-opacity: .8 }
.quality svg { display: inline-block; width: 25%; height: auto; font-size: 11px }
.quality p { margin: 1em 0 .3em } strong, em { margin-right: 1.2em } em { color: #c00 }
svg .equal { stroke: #555; stroke-dasharray: 3 }
"""


@documented
def report(table: pd.DataFrame, *, title: str = "Normalization methods compared") -> str:
    """A verdict, the table and all plots, as the text of an HTML page that needs no other file.

    Parameters
    ----------
    title
        The page's heading.

    Examples
    --------
    >>> table = gn.compare(adata, methods=["none", "library"], labels="label", max_cells=40)
    >>> html = gn.pl.report(table)
    """
    details = details_of(table)
    shown = [name for name in SCORES if name in table and table[name].notna().any()]
    notes = {name: note for name, note in table.get("notes", {}).items() if note}
    meanings = {SCORES[name].title: SCORES[name].meaning for name in shown}
    parts = [
        _verdict_box(verdict(table, details)),
        _text("p", _introduction(details)),
        _table(table, shown),
        _text("p", failures, ' class="reason"') if (failures := could_not_run(table)) else "",
        _definitions("Warnings", notes),
        *_plots(table, details, has_scores=bool(shown)),
        _definitions("What the scores mean", meanings),
    ]
    return _page(title, parts)


def _introduction(details: Details) -> str:
    lead = (
        f"{details.scope} Every method embeds the same {details.n_embedded:,} of the "
        f"{details.shape[1]:,} genes, those of highest deviance."
    )
    if "embed" in details.components:
        lead += " Only embed chooses as many in its own way."
    if "label" not in details.cells:
        return f"{lead} No labels were given, so the scores that need them are left out."
    if details.groups is not None:
        lead += " Genes are up or down in “{}”, against “{}”.".format(*details.groups)
    return lead


def _table(table: pd.DataFrame, shown: list[str]) -> str:
    def cell(value: float, name: str) -> str:
        return _text("td", "" if pd.isna(value) else f"{value:,.{SCORES[name].decimals}f}")

    rows = [
        _text("th", method) + "".join(cell(row[name], name) for name in shown)
        for method, row in table.iterrows()
        if not row.get("reason")
    ]
    return _html_table(["Method", *(SCORES[name].title for name in shown)], rows)


def _definitions(heading: str, terms: dict[str, str]) -> str:
    items = "\n".join(_text("dt", term) + _text("dd", meaning) for term, meaning in terms.items())
    return f"{_text('h2', heading)}<dl>\n{items}\n</dl>" if terms else ""


def _plots(table: pd.DataFrame, details: Details, has_scores: bool) -> Iterator[str]:
    def picture(heading: str, plot: Callable[..., Figure], lead: str = "", **options: Any) -> str:
        return _picture(heading, plot(table, figure=Figure(), **options), lead)

    labels = details.cells.get("label")
    legend = "" if labels is None else _legend(labels.cat.categories)
    if has_scores:
        yield picture("Scores", methods.scores)
    if table.index.isin(list(details.components)).any():
        yield picture("First two components", methods.pca, legend, legend=False)
        sampled = _text("p", f"A random {TSNE_CELLS:,} cells, the same in every panel.")
        lead = sampled * (len(details.cells) > TSNE_CELLS) + legend
        yield picture("t-SNE", methods.tsne, lead, legend=False)
    if table.index.isin(details.size_factors.columns).any():
        heading = "Size factors against library size"
        yield picture(heading, methods.size_factors, legend, legend=False)
    if table.index.isin(details.de_calls.columns).sum() > 1:
        yield picture("Overlap of the differentially expressed genes", methods.de_overlap)


@dataclass(frozen=True)
class Run:
    """What a run of `normalize` or `preprocess` has made, for its page."""

    adata: AnnData
    #: The columns `sample` and `total`, for the cells of `adata`.
    cells: pd.DataFrame
    #: If the run had filters, the sample, reason and metrics of each barcode of its input.
    barcodes: pd.DataFrame | None
    #: The keys in `obsm` of the embedding, if the run made one, and then of any integrated one.
    embeddings: Sequence[str]
    notes: Sequence[str]
    #: Sentences on how well the samples mix.
    mixing: Sequence[str]


def run_report(run: Run, title: str) -> str:
    cells, record = run.cells, run.adata.uns["gpunorm"]
    method = record["normalize"]["params"]["method"]
    if column := record["normalize"].get("factors"):
        cells = cells.assign(factor=pd.Series(run.adata.obs[column].to_numpy()))
    filters = "" if run.barcodes is None else _quality(run.adata, run.barcodes)
    parts = [_verdict_box(_summary(run, method)), filters + _table_of_samples(cells)]
    if run.embeddings:
        scores, *integrated = (np.asarray(run.adata.obsm[key]) for key in run.embeddings)
        parts += [_genes(run.adata), _variance(run, scores)]
        parts.append(_embedding("The embedding", cells, scores, BEFORE_INTEGRATION))
        parts += [_embedding("After integration", cells, each, INTEGRATED) for each in integrated]
    if cells["sample"].nunique() > MOST_ROWS_ON_TOP:  # a long table would bury the pictures
        parts.append(parts.pop(1))
    return _page(title, parts, STYLE_OF_SAMPLES)


def _summary(run: Run, method: str) -> Iterator[str]:
    adata, record = run.adata, run.adata.uns["gpunorm"]
    yield f"{adata.n_obs:,} cells and {adata.n_vars:,} genes, normalized by the method “{method}”."
    if reason := record["normalize"].get("reason"):
        yield f"Why this method: {reason}."
    if run.barcodes is not None:
        given = {name: value for name, value in record["filter"]["params"].items() if value}
        flags = ", ".join(f"--{name.replace('_', '-')} {given[name]}" for name in given)
        flags, n_cells = flags.replace("--qc True", "--qc"), len(run.barcodes) - adata.n_obs
        n_genes = record["filter"]["n_genes"] - adata.n_vars
        unit = "barcodes" if "qc" in given else "cells"
        yield f"The filters ({flags}) left out {n_cells:,} {unit} and {n_genes:,} genes."
        if "qc" in given and (failed := by_sample(adata, "qc", "failure")):
            yield f"These samples seem to have failed: {', '.join(failed)}."
    else:
        yield "No cell or gene was filtered out."
    yield from (f"{note[0].upper()}{note[1:].rstrip('.')}." for note in run.notes)
    if run.mixing:
        yield " ".join(run.mixing)


def _genes(adata: AnnData) -> str:
    var, origin = adata.var, adata.uns["gpunorm"].get("embed", {}).get("genes_from")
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
    is_by_deviance = origin is None or var["highly_variable"].equals(var.get("highly_deviant"))
    lead = (
        f"{chosen.sum():,} genes were {'chosen' if is_by_deviance else origin}. A gene's deviance "
        "says how far its share of the counts differs between cells. Of the chosen ones, the "
        f"highest are {', '.join(map(str, names))}."
    )
    return _picture("Chosen genes", figure, _text("p", lead))


def _variance(run: Run, scores: np.ndarray) -> str:
    pca = run.adata.uns.get("pca", {}) if run.embeddings[0] == "X_pca" else {}
    if (shares := pca.get("variance_ratio")) is None:
        heights, label = scores[_drawn(len(scores))].var(axis=0), "Variance"
    else:
        heights, label = 100 * np.asarray(shares), "Share of variance (%)"
    figure = sized(Figure(), 6, 2.6)
    panel = figure.subplots()
    panel.bar(np.arange(1, len(heights) + 1), heights, color=BLUE)
    panel.set(xlabel="Component", ylabel=label)
    panel.xaxis.set_major_locator(MaxNLocator(integer=True))
    lead = "Components beyond the point where the bars level off hold mostly noise."
    return _picture("Variance of the components", figure, _text("p", lead))


def _drawn(n_cells: int) -> np.ndarray:
    """A sample of the cells in a random order, so that no group of them covers the others."""
    return np.random.default_rng(0).choice(n_cells, min(n_cells, MOST_CELLS), replace=False)


def _embedding(heading: str, cells: pd.DataFrame, scores: np.ndarray, advice: str) -> str:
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
    lead = f"A random {len(drawn):,} of the cells. " * (len(drawn) < len(scores)) + advice
    return _picture(heading, figure, _text("p", lead) + _legend(names))


@dataclass(frozen=True)
class Scale:
    """An axis, which is the same for all samples."""

    low: float
    high: float

    @classmethod
    def of(cls, values: pd.Series, beyond: float = 0.001) -> "Scale":
        """A logarithmic one, which leaves out this share of the values at each end."""
        positive = values[values > 0]
        low, high = np.quantile(positive, [beyond, 1 - beyond]) if len(positive) else (1, 1)
        return cls(low / 1.5, high * 1.5)

    def shares(self, values: object) -> np.ndarray:
        """The values' places on the axis, from 0 to 1. What lies outside is drawn at the edge."""
        inside = np.clip(np.asarray(values, float), self.low, self.high)
        if self.low == 0:  # which makes it linear
            return inside / self.high
        return np.log(inside / self.low) / np.log(self.high / self.low)

    def ticks(self) -> list[float]:
        if self.low == 0:
            return [tick for tick in MaxNLocator(5).tick_values(0, self.high) if tick <= self.high]
        powers = range(int(np.floor(np.log10(self.low))), int(np.log10(self.high)) + 1)
        for steps in (1, 2, 5), (1, 3), (1,):
            ticks = [step * 10.0**power for power in powers for step in steps]
            if len(ticks := [tick for tick in ticks if self.low <= tick <= self.high]) <= 5:
                break
        return ticks[:: 1 + len(ticks) // 6]


def _quality(adata: AnnData, barcodes: pd.DataFrame) -> str:
    """For each sample, what it has lost, and the panels of `gpunorm.pl.qc`."""
    filters = adata.uns["gpunorm"]["filter"]
    samples, thresholds = filters["samples"], by_sample(adata, "find_doublets", "threshold")
    failures = by_sample(adata, "qc", "failure") if filters["params"]["qc"] else {}
    points = quality.points_of(barcodes, min(quality.MOST_POINTS, ALL_POINTS // len(samples)))
    cells, scales, parts = points[points["reason"] != "empty_droplet"], {}, []
    for x, y in quality.panels_of(points):
        own = points if x == "rank" else cells
        up = Scale(0, max(own[y].max(), 1)) if y in quality.LINEAR else Scale.of(own[y], 0)
        scales[x, y] = Scale.of(own[x], 0), up
    for name, numbers in samples.iterrows():
        failure = _text("em", f"Failed: {failures[name]}.") if name in failures else ""
        colours = {f"{n:,} {why}": quality.COLOURS[why] for why, n in numbers.items() if n}
        parts.append(_legend(list(colours), colours.values(), _text("strong", name) + failure))
        own = points[points["sample"] == name]
        for (x, y), (across, up) in scales.items():
            shapes = ""
            for reason, some in quality.shown_in(own, x).items():
                shapes += _dots(across.shares(some[x]), up.shares(some[y]), quality.COLOURS[reason])
            if y == "doublet_score" and name in thresholds:
                height = HEIGHT * (1 - up.shares(thresholds[name]))
                shapes += f'<path class="equal" d="M0 {height:.1f}h{WIDTH}"/>'
            parts.append(_drawing(shapes, quality.PANELS[x, y], across, up))
    lead = _text("p", FILTERED)
    return f'<h2>Quality control</h2>{lead}<div class="quality">{"".join(parts)}</div>'


def _table_of_samples(cells: pd.DataFrame) -> str:
    """A row for each sample, with a drawing of its depths, and one of any size factors."""
    totals, factors = Scale.of(cells["total"]), "factor" in cells and Scale.of(cells["factor"])
    usual = cells["total"][cells["total"] > 0].mean()
    n_points = min(MOST_POINTS, ALL_POINTS // cells["sample"].nunique() + 20)
    with_factors = ["Median size factor", "Depth", "Size factor against depth"]
    headings = ["Sample", "Cells", "Median counts", *(with_factors if factors else ["Depth"])]
    rows = []
    for name, own in cells.groupby("sample", observed=True):
        numbers = [f"{len(own):,}", f"{own['total'].median():,.0f}"]
        drawings = [_depths(own, totals)]
        if factors:
            numbers.append(f"{own['factor'].median():.2f}")
            some = own.sample(min(len(own), n_points), random_state=0)
            drawings.append(_factors(some, totals, factors, usual))
        shown = [_text("td", each) for each in numbers] + [f"<td>{each}</td>" for each in drawings]
        rows.append(_text("th", name) + "".join(shown))
    lead = "Depth is a cell's total count." + (
        " On the dashed line, a size factor follows the total alone. Cells leave it where a few "
        "genes take much of their counts."
    ) * bool(factors)
    body = _html_table(headings, rows, ' class="samples"')
    return _text("h2", "Samples") + _text("p", lead) + body


def _depths(cells: pd.DataFrame, totals: Scale) -> str:
    heights = np.histogram(totals.shares(cells["total"]), N_BINS, (0, 1))[0]
    steps = "".join(f"V{y:.1f}h{WIDTH / N_BINS}" for y in HEIGHT * (1 - heights / heights.max()))
    shapes = f'<path fill="{BLUE}" d="M0 {HEIGHT}{steps}V{HEIGHT}z"/>'
    return _drawing(shapes, "cells by their counts", totals)


def _factors(cells: pd.DataFrame, totals: Scale, factors: Scale, usual: float) -> str:
    ends = np.clip([totals.low, totals.high], factors.low * usual, factors.high * usual)
    (x1, x2), (y1, y2) = WIDTH * totals.shares(ends), HEIGHT * (1 - factors.shares(ends / usual))
    shapes = _dots(totals.shares(cells["total"]), factors.shares(cells["factor"]), BLUE)
    shapes += f'<path class="equal" d="M{x1:.1f} {y1:.1f}L{x2:.1f} {y2:.1f}"/>'
    return _drawing(shapes, "size factor against counts", totals, factors)


def _dots(across: np.ndarray, up: np.ndarray, colour: str) -> str:
    """Points at these shares of the axes, with one for all that fall on the same pixel."""
    places = zip((WIDTH * across).tolist(), (HEIGHT * (1 - up)).tolist(), strict=True)
    path = "".join(dict.fromkeys(f"M{x:.0f} {y:.0f}h0" for x, y in places if np.isfinite(y)))
    return f'<path class="points" stroke="{colour}" d="{path}"/>'


def _drawing(shapes: str, label: str, across: Scale, up: Scale | None = None) -> str:
    axes = f'<text x="{WIDTH / 2}" y="{HEIGHT + BELOW - 3}" text-anchor="middle">{label}</text>'
    for tick, x in zip(across.ticks(), WIDTH * across.shares(across.ticks()), strict=True):
        axes += f'<path class="grid" d="M{x:.0f} 0v{HEIGHT}"/>'
        axes += f'<text x="{x:.0f}" y="{HEIGHT + 12}" text-anchor="middle">{tick:,.10g}</text>'
    for tick, y in zip(up.ticks(), HEIGHT * (1 - up.shares(up.ticks())), strict=True) if up else ():
        axes += f'<path class="grid" d="M0 {y:.0f}h{WIDTH}"/>'
        axes += f'<text x="-4" y="{y:.0f}" dy="3" text-anchor="end">{tick:,.10g}</text>'
    width, height = WIDTH + LEFT + 18, HEIGHT + BELOW + 4
    box = f'width="{width}" height="{height}" viewBox="{-LEFT} -4 {width} {height}"'
    return f'<svg role="img" aria-label="{label}" {box}>{axes}{shapes}</svg>'


def _page(title: str, parts: Iterable[str], style: str = "") -> str:
    lines = [
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"{_text('title', title)}<style>{STYLE}{style}</style></head><body>",
        _text("h1", title),
        *parts,
        f"<footer>{_text('p', f'Made by gpunorm {__version__}.')}</footer></body></html>\n",
    ]
    return "\n".join(lines)


def _text(tag: str, content: object, attributes: str = "") -> str:
    return f"<{tag}{attributes}>{escape(str(content))}</{tag}>"


def _verdict_box(sentences: Iterable[str]) -> str:
    paragraphs = "".join(_text("p", sentence) for sentence in sentences)
    return f'<section class="verdict">{paragraphs}</section>' if paragraphs else ""


def _html_table(headings: Iterable[str], rows: Iterable[str], attributes: str = "") -> str:
    """A table with these headings, whose `rows` are HTML already."""
    header = "".join(_text("th", heading) for heading in headings)
    lines = "\n".join(f"<tr>{row}</tr>" for row in [header, *rows])
    return f'<div class="wide"><table{attributes}>\n{lines}\n</table></div>'


def _picture(heading: str, figure: Figure, lead: str = "") -> str:
    figure.savefig(png := BytesIO(), format="png", dpi=DOTS_PER_INCH, metadata={"Software": None})
    width, data = round(figure.get_figwidth() * PIXELS_PER_INCH), b64encode(png.getvalue())
    image = f'<img alt="{heading}" width="{width}" src="data:image/png;base64,{data.decode()}">'
    return f"{_text('h2', heading)}{lead}\n{image}"


def _legend(names: Sequence[str], colours: Any = None, lead: str = "") -> str:
    """The labels' colours as text, since the browser has fonts that matplotlib lacks."""
    colours = label_colours(len(names)) if colours is None else colours
    items = (
        f'<span><i style="background: {to_hex(colour)}"></i>{escape(name)}</span>'
        for name, colour in zip(names, colours, strict=True)
    )
    return f'<p class="legend">{lead}{" ".join(items)}</p>'
