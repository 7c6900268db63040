"""What the filters add to `gpunorm preprocess`, on 200,000 grown cells in an h5ad."""

import tempfile
from pathlib import Path

from bench.measure import report
from bench.release import in_new_process
from bench.suites.atlas import ON_DISK, read_into_cache, write_grown

N_CELLS, N_ROUNDS = 200_000, 3
#: Grown cells all pass the usual limits, so the higher ones show what it costs to drop some.
FILTERS = "", "--min-genes 200 --min-cells 3", "--min-genes 550 --min-cells 30"


def run():
    with tempfile.TemporaryDirectory() as folder:
        counts, output = Path(folder, "counts.h5ad"), Path(folder, "out.h5ad")
        write_grown(counts, N_CELLS)
        for layout in "--results-only", "":
            runs = {filters: [] for filters in FILTERS}
            for filters in FILTERS * N_ROUNDS:
                output.unlink(missing_ok=True)
                read_into_cache(counts)
                options = f"{filters} {layout}".split()
                runs[filters].append(in_new_process(ON_DISK, counts, output, *options))
            best = {name: min(each, key=lambda run: run.seconds) for name, each in runs.items()}
            for filters, found in best.items():
                notes = [f"{found.seconds / best[''].seconds:.2f} times the run without filters"]
                notes += [line.strip() for line in found.lines if "kept" in line]
                name = " ".join(["preprocess", *filters.split(), layout])
                report(name, f"{found.seconds:.1f} s", "; ".join(notes))
