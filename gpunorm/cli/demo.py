"""`gpunorm demo`: the four scenarios of Lun, Bach and Marioni (2016)."""

import argparse
from itertools import count
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from gpunorm.base.errors import InputError
from gpunorm.device import resolve_device
from gpunorm.io.output import check_output, replacing
from gpunorm.methods.size_factors import size_factors
from gpunorm.simulation import SCENARIOS, Simulation, draw, estimation_error

METHOD_NAMES = {"library": "library size", "pooled": "pooled"}
POPULATION_COLOURS = np.array(["#0072b2", "#e69f00", "#009e73"])
LIMITS = (0.2, 5)


def run(arguments: argparse.Namespace) -> int:
    device = resolve_device(arguments.device)
    path = arguments.output or _default_path(arguments.force)
    if path.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise InputError(f"The plot's name must end in .png, .pdf or .svg, not {path.name!r}.")
    check_output(path, arguments.force)

    print(f"Normalizing simulated counts on {device.describe()}.")
    lines = [f"\n{'scenario':<10}" + "".join(f"{name:>14}" for name in METHOD_NAMES.values())]
    figure = Figure(figsize=(12, 6.4), layout="constrained")
    panels = figure.subplots(len(METHOD_NAMES), len(SCENARIOS), sharex=True, sharey=True)
    for scenario, column in zip(SCENARIOS, panels.T, strict=True):
        simulation, line = draw(scenario, rng=arguments.seed), f"{scenario:<10}"
        for (method, name), panel in zip(METHOD_NAMES.items(), column, strict=True):
            estimates = size_factors(simulation.counts, method=method, device=device)
            error = estimation_error(estimates, simulation.size_factors)
            title = f"{scenario}: {name}, error {error:.3f}"
            plot_against_truth(panel, simulation, estimates, title)
            line += f"{error:>14.3f}"
        lines.append(line)
    print(*lines, "\nThese errors are standard deviations of log2(estimate / truth).", sep="\n")

    figure.supxlabel("true size factor (colours are populations)")
    figure.supylabel("estimated size factor")
    with replacing(path, arguments.force) as partial:
        figure.savefig(partial, dpi=120)
    print(f"Saved the estimates against the truth to {path}")
    return 0


def _default_path(overwrite: bool) -> Path:
    names = (Path("gpunorm-demo.png" if n == 1 else f"gpunorm-demo-{n}.png") for n in count(1))
    return next(path for path in names if overwrite or not path.exists())


def plot_against_truth(
    panel: Axes, simulation: Simulation, estimates: np.ndarray, title: str
) -> None:
    colours = POPULATION_COLOURS[simulation.populations]
    panel.plot(LIMITS, LIMITS, color="0.5", linewidth=0.8, zorder=0)
    panel.scatter(simulation.size_factors, estimates, s=6, c=colours, alpha=0.6, linewidths=0)
    panel.set(xscale="log", yscale="log", xlim=LIMITS, ylim=LIMITS)
    panel.set_title(title, fontsize=10)
    for axis in panel.xaxis, panel.yaxis:
        axis.set_ticks([0.25, 0.5, 1, 2, 4], ["0.25", "0.5", "1", "2", "4"])
        axis.set_ticks([], minor=True)
