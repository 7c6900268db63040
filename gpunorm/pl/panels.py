"""What the plots share: the table's details, a grid of panels, and the labels' colours."""

from collections.abc import Container
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from gpunorm.base.errors import InputError, listed
from gpunorm.comparison.result import Details

#: For users' text, in which matplotlib would take a pair of dollar signs for a formula.
PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}
MOST_COLUMNS = 5
TAKES_THE_TABLE = "The plots take the table that gpunorm.compare returns, or rows of it"


def require_table(table: pd.DataFrame) -> None:
    if not isinstance(table, pd.DataFrame):
        raise InputError(
            f"{TAKES_THE_TABLE}, not {type(table).__name__}. For one row, use "
            "table.loc[[name]]; to plot an AnnData, use scanpy.pl."
        )


def details_of(table: pd.DataFrame) -> Details:
    require_table(table)
    details = getattr(table, "details", None)
    if not isinstance(details, Details):
        raise InputError(f"{TAKES_THE_TABLE}; this one has no `details`.")
    compared = details.methods
    if unknown := [name for name in table.index if name not in compared]:
        raise InputError(
            f"The rows {listed(unknown)} are not among the compared methods. Keep the table's "
            'index, and name rows in gpunorm.compare: methods={"name": {"method": "pooled"}}.'
        )
    return details


def methods_with(table: pd.DataFrame, results: Container[str], what: str) -> list[str]:
    if methods := [name for name in table.index if name in results]:
        return methods
    raise InputError(f"No method in the table has {what} to plot.")


def sized(figure: Figure | None, width: float, height: float) -> Figure:
    if figure is None:
        from matplotlib import pyplot  # chooses a backend, which a report does not need

        figure = pyplot.figure()
    if not isinstance(figure, Figure):
        raise InputError(f"`figure` must be a whole Figure, not {type(figure).__name__}.")
    figure.set_size_inches(width, height)
    figure.set_layout_engine("constrained")
    return figure


def grid(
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
