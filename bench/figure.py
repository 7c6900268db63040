"""The README's figure, of speed and quality beside scanpy: `python -m bench.figure`."""

import argparse
import warnings
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pandas as pd
import scanpy as sc
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import gpunorm as gn
from bench import labelled
from bench.grown import DATA, grow
from bench.measure import threads
from bench.papers import save_small
from bench.suites import scorecard
from bench.suites.pipeline import ROUTES, seconds_by_step

COLOURS = {"gpunorm": "#0b6fb0", "scanpy": "#e69f00", "scanpy, scaled": "#8c6d31"}
TITLES = {
    "recall": "cell types recalled",
    "rare": "rare types recalled",
    "depth": "depths mixed",
    "mixing": "batches mixed",
    "purity": "types kept apart\nacross batches",
}


def seconds(n_cells: int) -> pd.DataFrame:
    """Routes x libraries."""
    X, rows = grow(n_cells)[0], {}
    for route, steps in ROUTES.items():
        on_cpu = [(name, options | {"device": "cpu"}) for name, options in steps]
        times = seconds_by_step(gn.pp, on_cpu, X, 2), seconds_by_step(sc.pp, steps, X, 2)
        rows[route] = [sum(by_step.values()) for by_step in times]
    return pd.DataFrame(rows, ["gpunorm", "scanpy"]).T


def qualities() -> pd.DataFrame:
    """Measures x libraries: the means of the scorecard."""
    studies = [*labelled.studies(), *labelled.uneven_studies()]
    of_samples = scorecard.means(scorecard.table(scorecard.of_sample, labelled.samples()))
    of_studies = scorecard.means(scorecard.table(scorecard.of_study, studies))
    both = of_samples, of_studies.drop("embed, harmonypy")
    table = pd.concat([each.set_axis(list(COLOURS)).T for each in both])
    return table.loc[list(TITLES)].rename(TITLES)


def draw_bars(panel: Axes, table: pd.DataFrame, number_format: str) -> None:
    places, height = np.arange(len(table)), 0.8 / table.shape[1]
    for number, library in enumerate(table):
        centres = places - 0.4 + (number + 0.5) * height
        bars = panel.barh(centres, table[library], 0.95 * height, color=COLOURS[library])
        panel.bar_label(bars, fmt=number_format, padding=3, fontsize=9)
    panel.set_yticks(places, table.index)
    panel.invert_yaxis()
    panel.margins(x=0.14)
    panel.tick_params(left=False)
    panel.spines[["top", "right"]].set_visible(False)


def drawn(times: pd.DataFrame, scores: pd.DataFrame, n_cells: int) -> Figure:
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    left, right = figure.subplots(1, 2)
    draw_bars(left, times, "%.1f s")
    left.set_title("The same script, from QC to PCA")
    left.set_xlabel(f"seconds for {n_cells:,} cells, on one CPU thread")
    draw_bars(right, scores, "%.2f")
    right.set_title("The default embedding, and integration")
    right.set_xlabel("mean over the data sets; 1 is best")
    names = ["gpunorm", f"scanpy {version('scanpy')}", "scanpy with scale"]
    figure.legend(right.containers, names, loc="outside lower center", ncols=3, frameon=False)
    return figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", type=int, default=20_000, help="the number of cells to time")
    default = Path(__file__).parents[1] / "docs/img/beside-scanpy.png"
    parser.add_argument("-o", "--output", type=Path, default=default)
    arguments = parser.parse_args()
    if not DATA.is_dir():
        parser.error(f"it needs the data sets in {DATA}, or under GPUNORM_SHARED")
    warnings.simplefilter("ignore")
    with threads(1):
        tables = seconds(arguments.cells), qualities()
    print(*(table.round(2) for table in tables), sep="\n\n")
    save_small(drawn(*tables, arguments.cells), arguments.output)
