"""What a newcomer waits for: the import, and a command's first and second run."""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import anndata

from bench.grown import grow
from bench.measure import best_seconds, report


def run():
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"NUMBA_CACHE_DIR": folder}

        def python(*arguments):
            command = [sys.executable, *arguments]
            subprocess.run(command, env=environment, check=True, capture_output=True)

        seconds = best_seconds(partial(python, "-c", "import gpunorm"))
        report("starting Python, and importing gpunorm", f"{seconds:.2f} s")
        counts, output = Path(folder, "counts.h5ad"), Path(folder, "ready.h5ad")
        anndata.AnnData(grow(3000)[0]).write_h5ad(counts)
        preprocess = "-m", "gpunorm", "preprocess", counts, "-o", output, "--force"
        for name, repeats in ("first", 1), ("later", 3):
            seconds = best_seconds(partial(python, *preprocess, "--device", "cpu"), repeats=repeats)
            report(f"gpunorm preprocess on 3,000 cells, {name}", f"{seconds:.1f} s")
