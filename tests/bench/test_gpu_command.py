"""`python -m bench.gpu`, on the emulated device."""

import json
import sys
import time
from types import SimpleNamespace

import pytest

from bench.gpu import gpu_tests, sanitizer, workload
from bench.gpu.__main__ import main
from bench.gpu.jobs import RECORDS, Jobs
from bench.gpu.sizing import affordable
from bench.gpu.table import table
from gpunorm.device import selection
from tests.emulator import emulated_device, unavailable_reason

needs_emulator = pytest.mark.skipif(bool(unavailable_reason()), reason=str(unavailable_reason()))

STAND_IN = f"""#!{sys.executable}
import subprocess, sys
first = sys.argv.index(sys.executable)
print("========= COMPUTE-SANITIZER", flush=True)
assert sys.argv[1:3] == ["--tool", "memcheck"]
status = subprocess.call(sys.argv[first:])
print("========= ERROR SUMMARY: 0 errors")
sys.exit(status)
"""


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Gives the exit status, the table and the JSON."""
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def run(*arguments):
        status = main(["--out", str(tmp_path), *map(str, arguments)])
        return status, capsys.readouterr().out, json.loads((tmp_path / "report.json").read_text())

    return run


@needs_emulator
def test_the_whole_command(command, tmp_path):
    pytest.importorskip("pytest_benchmark")
    stand_in = tmp_path / "compute-sanitizer"
    stand_in.write_text(STAND_IN)
    stand_in.chmod(0o755)
    status, out, report = command(
        *("--emulated", "--seconds", 1200, "--tests", "tests/device/test_transfers.py"),
        *("--sanitizer", stand_in, "--tools", "memcheck"),
    )
    assert (status, report["passed"], report["emulated"]) == (0, True, True), out
    assert report["tests"]["summary"].startswith("14 passed, 0 failed")
    memcheck = report["sanitizer"]["tools"]["memcheck"]
    assert (memcheck["kernels_not_launched"], memcheck["errors"]) == ([], 0)
    runs = report["timings"]["runs"]
    assert len(runs) == 44
    assert {run["way"] for run in runs if "seconds" in run} == {"CPU"}
    assert {run["way"] for run in runs if "difference" not in run} == {"on device"}
    assert out.startswith("EMULATED")
    assert out.count("emulated ") == 33
    assert len(list(tmp_path.glob("*.log"))) == 4


@needs_emulator
def test_running_out_of_time_fails_and_keeps_the_other_parts(command, monkeypatch):
    monkeypatch.setattr("bench.gpu.__main__.SHARE_FOR_PROBE", 1e6)
    status, out, report = command("--emulated", "--seconds", 0.01)
    assert (status, report["passed"], report["sanitizer"]["skipped"]) == (1, False, True)
    assert report["timings"]["failures"] == {"timings": "out of time"}
    assert "FAILED  tests" in out


def test_without_a_gpu_it_says_why(command):
    if not isinstance(selection.find_gpu(), str):
        pytest.skip("there is a GPU")
    with pytest.raises(SystemExit, match="No GPU to run on: CuPy"):
        command()


@needs_emulator
def test_workers_share_the_tests_and_report_each_kind_of_outcome(tmp_path):
    pytest.importorskip("pytest_benchmark")
    suite = tmp_path / "suite"
    suite.mkdir()
    (suite / "test_optional.py").write_text("import no_such_package")
    (suite / "test_broken.py").write_text("import gpunorm.no_such_module")
    (suite / "test_emulated.py").write_text(
        "import pytest\n"
        "@pytest.mark.parametrize('n', range(9))\n"
        "def test_number(n):\n"
        f"    with open({str(tmp_path / 'ran')!r}, 'a') as ran: ran.write(str(n))\n"
        "    assert n != 4\n"
        "def test_optional(): import no_such_package\n"
    )
    with Jobs(tmp_path, emulated=True) as jobs:
        result = gpu_tests.start(jobs, [suite], 2)(time.monotonic() + 300)
    assert sorted((tmp_path / "ran").read_text()) == list("012345678")
    assert result["summary"].startswith("8 passed, 1 failed, 1 skipped, 0 not run; 1 files")
    broken, failed = result["failures"].values()
    assert (result["passed"], "no_such_module" in broken, failed) == (False, True, "assert 4 != 4")


@needs_emulator
def test_under_the_sanitizer_each_array_is_an_allocation_of_its_own(monkeypatch, tmp_path):
    memory, seen = (gpu := emulated_device(checked=False)).xp.memory, []

    def allocate(device):
        with device.in_use(None):  # as in every public function
            for _ in range(3):
                device.xp.empty(1000)
            seen.append((memory.n_allocations, memory.used_bytes, device.free_bytes()))

    monkeypatch.setattr(workload, "routines", lambda: [SimpleNamespace(name="", run=allocate)])
    monkeypatch.setenv(RECORDS, str(tmp_path / "records"))
    workload.run(gpu, time.monotonic() + 60)
    assert seen == [(3, 0, memory.total_bytes)]


STRAY = """========= Invalid __global__ read of size 8 bytes
=========     at void row_totals<float>(const T1 *, const int *)+0x1d0
========= ERROR SUMMARY: 1 error"""
RACE = """========= Error: Race reported between Write access at pool_medians(const double *)+0x90
========= RACECHECK SUMMARY: 1 hazard displayed (1 error, 0 warnings)"""
IN_A_LIBRARY = """========= Uninitialized __global__ memory read of size 4 bytes
=========     at cupy_copy__float32_float32+0x40
========= ERROR SUMMARY: 12 errors"""
CLEAN = "========= ERROR SUMMARY: 0 errors"
NO_RACE = "========= RACECHECK SUMMARY: 0 hazards displayed (0 errors, 0 warnings)"
NO_CUDA = "========= Error: Target application terminated before first instrumented API call"


@pytest.mark.parametrize(
    ("tool", "output", "status", "n_missed", "passed", "words"),
    [
        ("memcheck", CLEAN, 0, 0, True, "clean"),
        ("racecheck", NO_RACE, 0, 0, True, "clean"),
        ("memcheck", STRAY, 1, 3, False, "errors in row_totals"),
        ("racecheck", RACE, 0, 0, False, "errors in pool_medians"),
        ("initcheck", STRAY, None, 3, False, "errors in row_totals"),
        ("memcheck", IN_A_LIBRARY, 0, 0, False, "12 errors"),
        ("initcheck", IN_A_LIBRARY, 0, 0, True, "12 reports"),
        ("memcheck", CLEAN, 1, 0, False, "ended early"),
        ("synccheck", NO_CUDA, 255, 0, False, "ended early"),
        ("memcheck", "", 0, 0, False, "ended early"),
        ("memcheck", CLEAN, 0, 1, False, "unfinished"),
        ("racecheck", "", None, 0, False, "unfinished"),
        ("synccheck", "", None, 1, True, "unfinished"),
        ("memcheck", "========= Error: Device not supported. Please", 1, 9, True, "not support"),
    ],
)
def test_the_sanitizers_output(tool, output, status, n_missed, passed, words):
    records = [{"kernels": sorted(sanitizer.all_kernels())[n_missed:]}]
    result = sanitizer.judge(tool, output, status, records)
    assert result["passed"] == passed
    assert words in result["summary"]


@pytest.mark.parametrize("tool", sanitizer.TOOLS)
def test_the_real_sanitizer_takes_our_options(tool, tmp_path):
    if (program := sanitizer.find_sanitizer()) is None:
        pytest.skip("compute-sanitizer is not installed")
    with Jobs(tmp_path, emulated=False) as jobs:
        job = jobs.python(tool, "-c", "pass", under=(program, *sanitizer.options_of(tool)))
        job.finish(time.monotonic() + 60)
        assert job.output().startswith("========= COMPUTE-SANITIZER")  # and not with its usage


@pytest.mark.parametrize(
    ("fixed", "per_cell", "seconds", "least_cells"),
    [(0.01, 1e-7, 5, 10**6), (1, 1e-5, 40, 10**6), (0, 3e-4, 20, 30_000), (0, 1e-3, 0, 1000)],
)
def test_slow_steps_get_fewer_cells(fixed, per_cell, seconds, least_cells):
    spent = []

    def prepare(size):
        return lambda: spent.append(fixed + per_cell * size)

    size, rounds = affordable(prepare, 10**6, seconds, lambda: sum(spent))
    assert least_cells <= size <= 10**6
    assert sum(spent) + rounds * (fixed + per_cell * size) <= max(seconds, 3)


def test_the_table_marks_fewer_cells_and_judges_only_an_h100():
    common = {"step": "deviance", "passed": True, "cells": 10**6, "bar": None}
    runs = [
        common | {"way": "on device", "seconds": 0.06, "bar": 0.05},
        common | {"way": "CPU", "seconds": 2.0, "cells": 50_000},
    ]
    timings = {"passed": True, "summary": "", "cells": 10**6, "genes": 16_791, "runs": runs}
    report = {"emulated": False, "elapsed_seconds": 1, "timings": timings}
    on_h100, on_other = (
        table(report | {"machine": {"gpu": g, "cores": 1}}) for g in ("H100", "T4")
    )
    assert "2 s on only 50,000 cells" in on_h100
    assert ("MISSED" in on_h100, "MISSED" in on_other) == (True, False)
