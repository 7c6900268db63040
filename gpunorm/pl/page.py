"""The report: one HTML page that holds its own pictures and style."""

from base64 import b64encode
from collections.abc import Callable, Iterator
from html import escape
from io import BytesIO
from typing import Any

import pandas as pd
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from gpunorm.base.version import __version__
from gpunorm.comparison.result import SCORES, Details
from gpunorm.comparison.verdict import could_not_run, verdict
from gpunorm.pl.cells import TSNE_CELLS, pca, size_factors, tsne
from gpunorm.pl.panels import details_of, label_colours
from gpunorm.pl.summaries import de_overlap, scores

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


def report(table: pd.DataFrame, *, title: str = "Normalization methods compared") -> str:
    """A verdict, the table and all plots, as the text of an HTML page that needs no other file.

    Parameters
    ----------
    table
        From `gpunorm.compare`, or some of its rows.
    title
        The page's heading.
    """
    details = details_of(table)
    shown = [name for name in SCORES if name in table and table[name].notna().any()]
    notes = {name: text for name, text in table.get("notes", {}).items() if text}
    meanings = {SCORES[name].title: SCORES[name].meaning for name in shown}
    parts = [
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"{_text('title', title)}<style>{STYLE}</style></head><body>",
        _text("h1", title),
        _verdict(verdict(table, details)),
        _text("p", _introduction(details)),
        _table(table, shown),
        _text("p", failures, ' class="reason"') if (failures := could_not_run(table)) else "",
        _definitions("Warnings", notes),
        *_plots(table, details, has_scores=bool(shown)),
        _definitions("What the scores mean", meanings),
        f"<footer>{_text('p', f'Made by gpunorm {__version__}.')}</footer></body></html>\n",
    ]
    return "\n".join(parts)


def _text(tag: str, text: object, attributes: str = "") -> str:
    return f"<{tag}{attributes}>{escape(str(text))}</{tag}>"


def _verdict(sentences: list[str]) -> str:
    paragraphs = "".join(_text("p", sentence) for sentence in sentences)
    return f'<section class="verdict">{paragraphs}</section>' if sentences else ""


def _introduction(details: Details) -> str:
    text = (
        f"{details.scope} Every method embeds the same {details.n_embedded:,} of the "
        f"{details.shape[1]:,} genes, those of highest deviance."
    )
    if "label" not in details.cells:
        return f"{text} No labels were given, so the scores that need them are left out."
    if details.groups is not None:
        text += " Genes are up or down in “{}”, against “{}”.".format(*details.groups)
    return text


def _table(table: pd.DataFrame, shown: list[str]) -> str:
    rows = ["".join(_text("th", title) for title in ["Method", *(SCORES[n].title for n in shown)])]
    for method, row in table.iterrows():
        if row.get("reason"):
            continue
        cells = [
            _text("td", "" if pd.isna(row[name]) else f"{row[name]:,.{SCORES[name].decimals}f}")
            for name in shown
        ]
        rows.append(_text("th", method) + "".join(cells))
    lines = "\n".join(f"<tr>{row}</tr>" for row in rows)
    return f'<div class="wide"><table>\n{lines}\n</table></div>'


def _definitions(heading: str, terms: dict[str, str]) -> str:
    items = "\n".join(_text("dt", term) + _text("dd", text) for term, text in terms.items())
    return f"{_text('h2', heading)}<dl>\n{items}\n</dl>" if terms else ""


def _plots(table: pd.DataFrame, details: Details, has_scores: bool) -> Iterator[str]:
    def picture(heading: str, plot: Callable[..., Figure], lead: str = "", **options: Any) -> str:
        figure, png = plot(table, figure=Figure(), **options), BytesIO()
        figure.savefig(png, format="png", dpi=DOTS_PER_INCH, metadata={"Software": None})
        width, data = round(figure.get_figwidth() * PIXELS_PER_INCH), b64encode(png.getvalue())
        image = f'<img alt="{heading}" width="{width}" src="data:image/png;base64,{data.decode()}">'
        return f"{_text('h2', heading)}{lead}\n{image}"

    legend = _legend(details.cells)
    if has_scores:
        yield picture("Scores", scores)
    if table.index.isin(list(details.components)).any():
        yield picture("First two components", pca, legend, legend=False)
        sampled = _text("p", f"A random {TSNE_CELLS:,} cells, the same in every panel.")
        yield picture(
            "t-SNE", tsne, sampled * (len(details.cells) > TSNE_CELLS) + legend, legend=False
        )
    if table.index.isin(details.size_factors.columns).any():
        yield picture("Size factors against library size", size_factors, legend, legend=False)
    if table.index.isin(details.de_calls.columns).sum() > 1:
        yield picture("Overlap of the differentially expressed genes", de_overlap)


def _legend(cells: pd.DataFrame) -> str:
    """As text, since the browser has fonts for scripts that matplotlib lacks."""
    if "label" not in cells:
        return ""
    names = cells["label"].cat.categories
    items = (
        f'<span><i style="background: {to_hex(colour)}"></i>{escape(name)}</span>'
        for name, colour in zip(names, label_colours(len(names)), strict=True)
    )
    return f'<p class="legend">{" ".join(items)}</p>'
