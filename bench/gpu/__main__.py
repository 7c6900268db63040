"""Runs the GPU tests, compute-sanitizer and the timings; prints a table and writes JSON."""

import argparse
import json
import os
import signal
import sys
import time
from pathlib import Path

from bench.gpu import gpu_tests, sanitizer, timings
from bench.gpu.jobs import ROOT, Jobs
from bench.gpu.table import table

PARTS = ("tests", "sanitizer", "timings")
# The tests and the sanitizer run side by side; the timings then have the machine to themselves.
SHARE_FOR_CHECKS = 0.55
SHARE_FOR_PROBE = 0.2


def parse(argv):
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, default=ROOT / "build" / "gpu", help="the folder for JSON and logs")
    add("--seconds", type=float, default=460, help="the time allowed for all of it")
    add("--parts", nargs="+", choices=PARTS, default=PARTS)
    add("--cells", type=int, help="to time; by default a million, or 220 if emulated")
    add("--genes", type=int, help="to time; by default 16,791, or 200 if emulated")
    add("--tests", nargs="+", default=["tests"], metavar="PATH", help="where to look for tests")
    add("--tools", nargs="+", choices=sanitizer.TOOLS, default=sanitizer.TOOLS)
    add("--sanitizer", metavar="PATH", help="compute-sanitizer, if it is not found")
    add("--emulated", action="store_true", help="try this command out, without a GPU")
    options = parser.parse_args(argv)
    options.cells = options.cells or (220 if options.emulated else timings.CELLS_OF_BARS)
    options.genes = options.genes or (200 if options.emulated else timings.GENES_OF_BARS)
    return options


def run(options, jobs, started):
    """Yields entries of the report as they become known."""
    probe = jobs.python("probe", "-m", "bench.gpu.probe")
    probe.finish(started + SHARE_FOR_PROBE * options.seconds)
    if probe.status != 0:
        sys.exit(f"No GPU to run on: {probe.last_words()}\n--emulated runs without one.")
    yield "machine", probe.records()[0]

    timed = "timings" in options.parts
    checks_end = started + options.seconds * (SHARE_FOR_CHECKS if timed else 1)
    checks = {}
    if "sanitizer" in options.parts:
        checks["sanitizer"] = sanitizer.start(jobs, options.sanitizer, options.tools, checks_end)
    warm_up = timings.start_warm_up(jobs, options.cells, options.genes) if timed else None
    if "tests" in options.parts:
        n_workers = max(len(os.sched_getaffinity(0)) - len(options.tools) - 2, 1)
        checks["tests"] = gpu_tests.start(jobs, options.tests, n_workers)
    for part, finish in checks.items():
        yield part, finish(checks_end)
    if warm_up is not None:
        warm_up.finish(checks_end)
    if timed:
        yield "timings", timings.run(jobs, options.cells, options.genes, started + options.seconds)


def main(argv=None):
    started, options = time.monotonic(), parse(argv)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    options.out.mkdir(parents=True, exist_ok=True)
    path = options.out / "report.json"
    report = {"emulated": options.emulated, "passed": False}
    report |= {part: {"passed": False, "summary": "did not finish"} for part in options.parts}

    def save():
        report["elapsed_seconds"] = round(time.monotonic() - started)
        path.write_text(json.dumps(report, indent=1) + "\n")

    save()
    try:
        with Jobs(options.out, options.emulated) as jobs:
            for key, entry in run(options, jobs, started):
                report[key] = entry
                save()
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
    report["passed"] = all(report[part]["passed"] for part in options.parts)
    save()
    print(table(report), f"Details: {path}, and the logs beside it.", sep="\n")
    return int(not report["passed"])


if __name__ == "__main__":
    sys.exit(main())
