"""What the HTML pages share. Each holds its own pictures and style, and escapes users' text."""

from base64 import b64encode
from collections.abc import Iterable, Sequence
from html import escape
from io import BytesIO

from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from gpunorm.base import __version__
from gpunorm.pl.methods import label_colours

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


def page(title: str, parts: Iterable[str], style: str = "") -> str:
    lines = [
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"{text('title', title)}<style>{STYLE}{style}</style></head><body>",
        text("h1", title),
        *parts,
        f"<footer>{text('p', f'Made by gpunorm {__version__}.')}</footer></body></html>\n",
    ]
    return "\n".join(lines)


def text(tag: str, content: object, attributes: str = "") -> str:
    return f"<{tag}{attributes}>{escape(str(content))}</{tag}>"


def verdict(sentences: Iterable[str]) -> str:
    paragraphs = "".join(text("p", sentence) for sentence in sentences)
    return f'<section class="verdict">{paragraphs}</section>' if paragraphs else ""


def table(headings: Iterable[str], rows: Iterable[str], attributes: str = "") -> str:
    """A table with these headings, whose `rows` are HTML already."""
    header = "".join(text("th", heading) for heading in headings)
    lines = "\n".join(f"<tr>{row}</tr>" for row in [header, *rows])
    return f'<div class="wide"><table{attributes}>\n{lines}\n</table></div>'


def picture(heading: str, figure: Figure, lead: str = "") -> str:
    figure.savefig(png := BytesIO(), format="png", dpi=DOTS_PER_INCH, metadata={"Software": None})
    width, data = round(figure.get_figwidth() * PIXELS_PER_INCH), b64encode(png.getvalue())
    image = f'<img alt="{heading}" width="{width}" src="data:image/png;base64,{data.decode()}">'
    return f"{text('h2', heading)}{lead}\n{image}"


def legend(names: Sequence[str]) -> str:
    """The labels' colours as text, since the browser has fonts that matplotlib lacks."""
    items = (
        f'<span><i style="background: {to_hex(colour)}"></i>{escape(name)}</span>'
        for name, colour in zip(names, label_colours(len(names)), strict=True)
    )
    return f'<p class="legend">{" ".join(items)}</p>'
