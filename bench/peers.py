"""gpunorm beside its peers, in one run: `python -m bench.peers [SUITE ...]`."""

import argparse
from importlib import import_module

from bench.grown import seed_cells

SUITES = [
    "floors",
    "startup",
    "pooling",
    "batches",
    "integration",
    "refined",
    "automatic",
    "cells",
    "scorecard",
    "embedding",
    "sampled_axes",
    "mapping",
    "peaks",
    "antibodies",
    "harmony",
    "count_models",
    "glmpca",
    "dask",
    "dropins",
    "pipeline",
    "pipeline_atlas",
    "brisc",
    "survey",
    "linnorm_scnorm",
    "atlas",
    "filters",
    "regressions",
    "study",
    "ten_million",
    "sctransform",
    "glmpca_atlas",
    "spike_models",
    "compare",
    "quality",
]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"of {', '.join(SUITES)}")
    suites = parser.parse_args().suites or SUITES
    if unknown := set(suites) - set(SUITES):
        parser.error(f"no suite {unknown.pop()!r}")
    print(f"Cells are grown from {seed_cells()[2]}.")
    for suite in suites:
        print(f"\n{suite}")
        import_module(f"bench.suites.{suite}").run()
