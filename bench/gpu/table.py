"""The report as one short table."""

from bench.gpu.timings import CELLS_OF_BARS, GENES_OF_BARS

EMULATED = "EMULATED: no GPU was used. Times marked `emulated` say nothing of a GPU's."
MOST_FAILURES = 5


def table(report):
    lines = [EMULATED] if report["emulated"] else []
    machine = report.get("machine", {"gpu": "No GPU", "cores": "?"})
    lines.append(
        f"{machine['gpu']}, {machine['cores']} cores; {report['elapsed_seconds']} s in all"
    )
    if report.get("timings", {}).get("runs"):
        lines += ["", *_timings(report["timings"], machine["gpu"]), ""]
    for part in "tests", "sanitizer", "timings":
        if result := report.get(part):
            verdict = "skipped" if result.get("skipped") else "ok"
            lines.append(
                f"{verdict if result['passed'] else 'FAILED':<8}{part}: {result['summary']}"
            )
            failures = list(result.get("failures", {}).items())[:MOST_FAILURES]
            lines += [f"          {name}: {reason}"[:200] for name, reason in failures]
    return "\n".join(lines)


def _timings(timings, gpu):
    runs = {(run["step"], run["way"]): run for run in timings["runs"]}
    steps, ways = (list(dict.fromkeys(keys)) for keys in zip(*runs, strict=True))
    sizes = timings["cells"], timings["genes"]
    comparable = "H100" in gpu and sizes == (CELLS_OF_BARS, GENES_OF_BARS)
    rows = [["{:,} cells x {:,} genes".format(*sizes), *ways, "H100 bar, a million cells"]]
    for step in steps:
        found = [runs.get((step, way)) for way in ways]
        bars = [_bar(run, comparable) for run in found if run and run["bar"]]
        rows.append([step, *(_time(run, timings["cells"]) for run in found), ", ".join(bars)])
    widths = [max(map(len, column)) + 2 for column in zip(*rows, strict=True)]
    return ["".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _time(run, n_cells):
    if run is None or not run["passed"]:
        return "not run" if run is None else "FAILED"
    if "emulated_seconds" in run:
        text = f"emulated {run['emulated_seconds']:.2g} s"
    else:
        text = f"{run['seconds']:.3g} s"
    return text if run["cells"] == n_cells else f"{text} on only {run['cells']:,} cells"


def _bar(run, comparable):
    text = f"{run['bar']:g} s {run['way']}"
    if not (comparable and run["passed"]):
        return text
    if run["seconds"] > run["bar"]:
        return f"{text}: MISSED"
    return f"{text}: met" if run["cells"] == CELLS_OF_BARS else text
