"""The README's figure, of speed and depth mixing beside scanpy: `python -m bench.figure`."""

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
from bench.grown import DATA, grow
from bench.measure import threads
from bench.papers import save_small
from bench.suites.embedding import METHODS, N_SEEDS
from bench.suites.pipeline import ROUTES, seconds_by_step
from tests.embeddings.measures import DATA_SETS, at_two_depths, labelled_counts, mixing

COLOURS = {"gpunorm": "#0b6fb0", "scanpy": "#e69f00"}
TITLES = {
    "pbmc3k": "3k PBMCs",
    "zeisel_subset": "mouse brain",
    "mixology_rnamix_celseq2": "RNA mixtures",
    "osmfish_cortex": "osmFISH",
    "pbmc_facs": "sorted PBMCs",
    "worm_neurons": "worm neurons",
}


def seconds(n_cells: int) -> pd.DataFrame:
    """Routes x libraries."""
    X, rows = grow(n_cells)[0], {}
    for route, steps in ROUTES.items():
        on_cpu = [(name, options | {"device": "cpu"}) for name, options in steps]
        times = seconds_by_step(gn.pp, on_cpu, X, 2), seconds_by_step(sc.pp, steps, X, 2)
        rows[route] = [sum(by_step.values()) for by_step in times]
    return pd.DataFrame(rows, list(COLOURS)).T


def mixings() -> pd.DataFrame:
    """Data sets x libraries."""
    rows = {}
    for name in DATA_SETS:
        X = labelled_counts(name)[0]
        thinnings = [at_two_depths(X, seed) for seed in range(N_SEEDS)]
        rows[TITLES[name]] = [
            np.mean([mixing(METHODS[method](Y), shallow) for Y, shallow in thinnings])
            for method in ("embed", "scanpy")
        ]
    return pd.DataFrame(rows, list(COLOURS)).T


def draw_bars(panel: Axes, table: pd.DataFrame, number_format: str) -> None:
    places = np.arange(len(table))
    for shift, (library, colour) in zip((-0.2, 0.2), COLOURS.items(), strict=True):
        bars = panel.barh(places + shift, table[library], 0.38, color=colour)
        panel.bar_label(bars, fmt=number_format, padding=3, fontsize=9)
    panel.set_yticks(places, table.index)
    panel.invert_yaxis()
    panel.margins(x=0.14)
    panel.tick_params(left=False)
    panel.spines[["top", "right"]].set_visible(False)


def drawn(times: pd.DataFrame, mixed: pd.DataFrame, n_cells: int) -> Figure:
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    left, right = figure.subplots(1, 2)
    draw_bars(left, times, "%.1f s")
    left.set_title("The same script, from QC to PCA")
    left.set_xlabel(f"seconds for {n_cells:,} cells, on one CPU thread")
    draw_bars(right, mixed, "%.2f")
    right.set_title("Depth in the default embedding")
    right.set_xlabel("mixing: 1 if depth does not matter")
    names = ["gpunorm", f"scanpy {version('scanpy')}"]
    figure.legend(left.containers, names, loc="outside lower center", ncols=2, frameon=False)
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
        tables = seconds(arguments.cells), mixings()
    print(*(table.round(2) for table in tables), sep="\n\n")
    save_small(drawn(*tables, arguments.cells), arguments.output)
