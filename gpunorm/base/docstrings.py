"""What many public docstrings say alike is written here once, and is added to each for `help`."""

import inspect
import re
from collections.abc import Callable
from typing import Any

from gpunorm.base.options import Function

#: The meaning of each of these parameters, unless a docstring gives its own.
USUAL = {
    "X": "Raw counts, cells x genes.",
    "adata": "Holds raw counts.",
    "device": '`"auto"`, `"cpu"` or `"cuda"`.',
    "layer": "The layer with the counts. By default they are in `X`.",
    "use_raw": "The counts are in `raw.X`, which may have more genes than `X`.",
    "n_comps": "The number of components. By default 50, or fewer if there are too few genes or "
    "cells.",
    "genes": "A boolean column of `var`, gene names, a mask or column numbers. By default\n    "
    '`var["highly_variable"]` where it exists, and otherwise all genes.',
    "key_added": "As in scanpy: write the components to this key of `obsm`, `varm` and `uns`.",
    "rng": "A seed, which changes only the last digits of the result.",
    "use": 'The matrix, such as `"layers.counts"` or `A.layers["counts"]`. By default `X`.',
    "out": 'Where the result goes, such as `"layers.new"`; by default to `use`. True returns it.',
    "copy": "Change and return a copy.",
    "table": "From `gpunorm.compare`, or some of its rows.",
    "legend": "Name the labels' colours.",
    "figure": "The matplotlib figure to draw in. By default a new one of pyplot's.",
}
#: An example without an import starts with that of gpunorm, and with the data that it names.
IMPORT = ">>> import gpunorm as gn"
DATA = {
    "adata": ">>> adata = gn.simulate(n_cells=200, n_genes=500)",
    "counts": ">>> counts = gn.simulate(n_cells=200, n_genes=500).X",
}


def documented(function: Function) -> Function:
    """Completes a plot's docstring, as `on_gpu_of_data` does those of other functions."""
    function.__doc__ = completed(function)
    return function


def completed(function: Callable[..., Any], *more_rows: str) -> str:
    """The docstring with a row for every parameter, in their order, and with a whole example."""
    doc, names = inspect.getdoc(function) or "", list(inspect.signature(function).parameters)

    def places_of(row: str) -> list[int]:
        return [names.index(name.lstrip("*")) for name in row.partition("\n")[0].split(", ")]

    def with_all_rows(section: re.Match[str]) -> str:
        rows = [*re.split(r"\n(?=\S)", section[0]), *more_rows]
        lacking = set(names) - {names[place] for row in rows for place in places_of(row)}
        rows += [f"{name}\n    {USUAL[name]}" for name in lacking & USUAL.keys()]
        return "\n".join(sorted(rows, key=places_of))

    def with_set_up(example: re.Match[str]) -> str:
        data = [line for name, line in DATA.items() if re.search(rf"[( ]{name}\b", example[0])]
        return "\n".join([IMPORT, *data, example[0]])

    if "\nParameters\n" not in doc and names[0] in USUAL:
        section = f"Parameters\n----------\n{names[0]}\n    {USUAL[names[0]]}\n\n"
        doc = re.sub(r"(?=(Returns|Examples)\n-)", section, doc, count=1)
    doc = re.sub(r"(?<=Parameters\n-{10}\n).+(\n.+)*", with_all_rows, doc)
    return re.sub(r"(?s)(?<=Examples\n-{8}\n)(?!>>> import ).+", with_set_up, doc)
