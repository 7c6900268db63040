"""NVIDIA's compute-sanitizer, each of its tools over a workload that launches every kernel."""

import os
import re
import shutil
import time
from pathlib import Path

from bench.gpu.jobs import ONE_THREAD, ROOT
from gpunorm.device.signatures import signatures

TOOLS = ("memcheck", "racecheck", "synccheck", "initcheck")
#: The others may run out of time, as long as they have found nothing.
MUST_FINISH = ("memcheck", "racecheck")
SHARE_FOR_STARTING_ROUTINES = 0.8

_SUMMARY = re.compile(r"^=+ (?:ERROR|RACECHECK) SUMMARY: (\d+) (?:error|hazard)", re.MULTILINE)


def all_kernels():
    return {name for path in (ROOT / "kernels").glob("*.cu") for name in signatures(path.name)}


def find_sanitizer():
    toolkit = os.environ.get("CUDA_PATH", "/usr/local/cuda")
    return shutil.which("compute-sanitizer") or shutil.which(f"{toolkit}/bin/compute-sanitizer")


def options_of(tool):
    # The default gives Python ten seconds to reach CUDA.
    options = ["--tool", tool, "--launch-timeout", "0", "--show-backtrace", "device"]
    if tool == "memcheck":
        # The libraries try calls that may fail; CuPy raises an error for those that matter.
        options += ["--padding", "256", "--report-api-errors", "no"]
    if tool == "initcheck":  # it has to see what the libraries' kernels write
        return [*options, "--print-limit", "2000"]
    return options + [w for name in sorted(all_kernels()) for w in ("--kernel-name", f"kns={name}")]


def start(jobs, program, tools, deadline):
    """Returns a function that takes the deadline and gives this part of the report."""
    if not (program or (not jobs.emulated and find_sanitizer())):
        reason = "it needs a real GPU" if jobs.emulated else "compute-sanitizer is not installed"
        return lambda _: {"passed": True, "skipped": True, "summary": reason}
    if not (found := shutil.which(program or find_sanitizer())):
        return lambda _: {"passed": False, "summary": f"cannot run {program}"}
    now = time.monotonic()
    last_start = now + SHARE_FOR_STARTING_ROUTINES * (deadline - now)
    running = {
        tool: jobs.python(
            f"sanitizer-{tool}",
            *("-m", "bench.gpu.workload", last_start),
            under=(Path(found).absolute(), *options_of(tool)),
            **ONE_THREAD,
        )
        for tool in tools
    }

    def finish(deadline):
        results = {}
        for tool, job in running.items():
            job.finish(deadline)
            results[tool] = judge(tool, job.output(), job.status, job.records())
        return {
            "passed": all(result["passed"] for result in results.values()),
            "skipped": all(result["skipped"] for result in results.values()),
            "summary": "; ".join(f"{tool}: {each['summary']}" for tool, each in results.items()),
            "tools": results,
        }

    return finish


def judge(tool, output, status, records):
    """`status` is None if the job was stopped."""
    kernels = all_kernels()
    launched = {kernel for each in records for kernel in each.get("kernels", [])}
    remarks = "\n".join(line for line in output.splitlines() if line.startswith("====="))
    named = sorted(kernel for kernel in kernels if re.search(rf"\b{kernel}[<(]", remarks))
    n_errors = int(found[1]) if (found := _SUMMARY.search(remarks)) else None
    coverage = f"{len(launched)} of {len(kernels)} kernels"
    unsupported = "Device not supported" in remarks
    if unsupported:
        passed, summary = True, "does not support this device"
    elif named:
        passed, summary = False, f"errors in {', '.join(named)}"
    elif n_errors and tool != "initcheck":
        passed, summary = False, f"{n_errors} errors"
    elif status is not None and (status != 0 or n_errors is None):
        passed, summary = False, f"ended early (exit status {status}), after {coverage}"
    elif status is None or launched != kernels:
        passed, summary = tool not in MUST_FINISH, f"unfinished, after {coverage}"
    elif n_errors:
        passed, summary = True, f"{n_errors} reports, none that names a kernel of ours"
    else:
        passed, summary = True, f"clean on {coverage}"
    return {
        "passed": passed,
        "skipped": unsupported,
        "summary": summary,
        "errors": n_errors,
        "kernels_not_launched": sorted(kernels - launched),
        "routines_left_out": [each["left_out"] for each in records if "left_out" in each],
    }
