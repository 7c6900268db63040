"""A row for each sample, with two small drawings. As SVG, hundreds of rows take under a second."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from gpunorm.pl.markup import text

WIDTH, HEIGHT, LEFT, BELOW = 250, 80, 34, 16
N_BINS, MOST_POINTS, ALL_POINTS = 40, 600, 30_000
STYLE = """
.samples td, .samples th { vertical-align: middle }
.samples th:first-child { max-width: 18em }
.samples tr:first-child th:nth-last-child(-n+2) { text-align: center }
svg { display: block; font-size: 10px; fill: #555 }
svg .grid { stroke: #e3e3e3 } svg .kept { fill: #0072b2 } svg .dropped { fill: #e69f00 }
svg .points { stroke: #0072b2; stroke-width: 2.5; stroke-linecap: round; stroke-opacity: .5 }
svg .equal { stroke: #555; stroke-dasharray: 3 }
"""


@dataclass(frozen=True)
class Scale:
    """Logarithmic, and the same for all samples."""

    low: float
    high: float

    @classmethod
    def of(cls, values: pd.Series) -> "Scale":
        positive = values[values > 0]
        low, high = np.quantile(positive, [0.001, 0.999]) if len(positive) else (1, 1)
        return cls(low / 1.5, high * 1.5)

    def shares(self, values: object) -> np.ndarray:
        """From 0 to 1. What lies outside is drawn at the edge."""
        inside = np.clip(np.asarray(values, float), self.low, self.high)
        return np.log(inside / self.low) / np.log(self.high / self.low)

    def ticks(self) -> list[float]:
        powers = range(int(np.floor(np.log10(self.low))), int(np.log10(self.high)) + 1)
        for steps in (1, 2, 5), (1, 3), (1,):
            ticks = [step * 10.0**power for power in powers for step in steps]
            if len(ticks := [tick for tick in ticks if self.low <= tick <= self.high]) <= 5:
                break
        return ticks


def table(cells: pd.DataFrame) -> str:
    """`cells` has the columns `sample`, `total`, `kept` and perhaps `factor`."""
    totals, factors = Scale.of(cells["total"]), "factor" in cells and Scale.of(cells["factor"])
    usual = cells["total"][cells["kept"] & (cells["total"] > 0)].mean()
    n_points = min(MOST_POINTS, ALL_POINTS // cells["sample"].nunique() + 20)
    headings = ["Sample", "Cells kept", "Filtered out", "Median counts"]
    headings += (
        ["Median size factor", "Depth", "Size factor against depth"] if factors else ["Depth"]
    )
    rows = ["".join(text("th", heading) for heading in headings)]
    for name, own in cells.groupby("sample", observed=True):
        kept = own[own["kept"]]
        numbers = [f"{len(kept):,}", f"{len(own) - len(kept):,}", _median(kept["total"], ",.0f")]
        drawings = [_depths(own, totals)]
        if factors:
            numbers.append(_median(kept["factor"], ".2f"))
            some = kept.sample(min(len(kept), n_points), random_state=0)
            drawings.append(_factors(some, totals, factors, usual))
        shown = [text("td", each) for each in numbers] + [f"<td>{each}</td>" for each in drawings]
        rows.append(text("th", name) + "".join(shown))
    lead = "Depth is a cell's total count. Cells that were filtered out are orange."
    lead += (
        " On the dashed line, a size factor follows the total alone. Cells leave it where a few "
        "genes take much of their counts."
    ) * bool(factors)
    lines = "\n".join(f"<tr>{row}</tr>" for row in rows)
    body = f'<div class="wide"><table class="samples">\n{lines}\n</table></div>'
    return text("h2", "Samples") + text("p", lead) + body


def _median(values: pd.Series, form: str) -> str:
    return format(values.median(), form) if len(values) else ""


def _depths(cells: pd.DataFrame, totals: Scale) -> str:
    shares, step = totals.shares(cells["total"]), WIDTH / N_BINS
    every, kept = (np.histogram(s, N_BINS, (0, 1))[0] for s in (shares, shares[cells["kept"]]))
    shapes = ""
    for kind, heights in ("dropped", every), ("kept", kept):
        if kind == "kept" or (every != kept).any():
            steps = "".join(f"V{y:.1f}h{step}" for y in HEIGHT * (1 - heights / every.max()))
            shapes += f'<path class="{kind}" d="M0 {HEIGHT}{steps}V{HEIGHT}z"/>'
    return _drawing(shapes, totals, "The cells' total counts")


def _factors(cells: pd.DataFrame, totals: Scale, factors: Scale, usual: float) -> str:
    def places(total: object, factor: object) -> list[str]:
        xs, ys = WIDTH * totals.shares(total), HEIGHT * (1 - factors.shares(factor))
        return [f"{x:.1f} {y:.1f}" for x, y in zip(xs, ys, strict=True)]

    shapes = ""
    for tick, share in zip(factors.ticks(), factors.shares(factors.ticks()), strict=True):
        y = f"{HEIGHT * (1 - share):.1f}"
        shapes += f'<path class="grid" d="M0 {y}h{WIDTH}"/>'
        shapes += f'<text x="-4" y="{y}" dy="3" text-anchor="end">{tick:g}</text>'
    dots = "".join(f"M{place}h0" for place in places(cells["total"], cells["factor"]))
    ends = np.clip([totals.low, totals.high], factors.low * usual, factors.high * usual)
    line = "L".join(places(ends, ends / usual))
    shapes += f'<path class="points" d="{dots}"/><path class="equal" d="M{line}"/>'
    return _drawing(shapes, totals, "Size factors against total counts")


def _drawing(shapes: str, totals: Scale, label: str) -> str:
    axis = "".join(
        f'<path class="grid" d="M{x:.1f} 0v{HEIGHT}"/>'
        f'<text x="{x:.1f}" y="{HEIGHT + 12}" text-anchor="middle">{tick:,.10g}</text>'
        for tick, x in zip(totals.ticks(), WIDTH * totals.shares(totals.ticks()), strict=True)
    )
    width, height = WIDTH + LEFT + 18, HEIGHT + BELOW + 4
    box = f'width="{width}" height="{height}" viewBox="{-LEFT} -4 {width} {height}"'
    return f'<svg role="img" aria-label="{label}" {box}>{axis}{shapes}</svg>'
