"""The default steps with 500 batches against one, on one thread."""

from functools import partial

import numpy as np

import gpunorm as gn
from bench.grown import grow
from bench.measure import best_seconds, report

N_BATCHES, ROUNDS = 500, 3


def run(n_cells=200_000):
    X, _ = grow(n_cells)
    mixed = np.random.default_rng(0).integers(N_BATCHES, size=n_cells)
    layouts = {"one batch": None, "one after another": np.sort(mixed), "mixed": mixed}
    for step in gn.size_factors, gn.gene_deviance, gn.embed:
        calls = [partial(step, X, batch=batch, device="cpu") for batch in layouts.values()]
        rounds = [[best_seconds(call, repeats=1) for call in calls] for _ in range(ROUNDS)]
        one, *others = np.min(rounds, axis=0)
        report(f"{step.__name__}, {n_cells:,} cells", f"{one:.2f} s")
        for name, seconds in zip(list(layouts)[1:], others, strict=True):
            report(
                f"  {N_BATCHES} batches, {name}", f"{seconds:.2f} s", f"{seconds / one:.2f} times"
            )
