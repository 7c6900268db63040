"""A pytest plugin: records each outcome as it comes, and shares tests out among processes."""

import re
from hashlib import sha256
from pathlib import Path

import pytest

from bench.gpu.jobs import record

#: Tests that need any other package are skipped where it is missing.
REQUIRED = {"bench", "cupy", "cupyx", "gpunorm", "numba", "numpy", "pytest", "scipy", "tests"}


def pytest_addoption(parser):
    parser.addoption("--claims", type=Path, help="a folder through which workers share the tests")
    parser.addoption("--first", type=float, default=0, help="where to begin, from 0 to 1")


def _skip_if_a_package_is_missing(report):
    missing = re.search(
        r"^E +ModuleNotFoundError: No module named '(\w+)", report.longreprtext, re.M
    )
    if report.failed and missing and missing[1] not in REQUIRED:
        report.outcome, report.longrepr = "skipped", (report.fspath, 0, f"needs {missing[1]}")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _skip_if_a_package_is_missing((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _skip_if_a_package_is_missing((yield))


def pytest_collectreport(report):
    if not report.passed:
        record(file=report.nodeid, outcome=report.outcome, reason=_reason(report))


def pytest_collection_finish(session):
    record(collected=len(session.items))


def pytest_runtest_logreport(report):
    if report.when == "call" or not report.passed:
        found = dict(report.user_properties).get("timing")
        record(test=report.nodeid, outcome=report.outcome, reason=_reason(report), timing=found)
    if report.failed:  # now, since the process may be stopped before its summary
        print(f"\n{report.nodeid}\n{report.longreprtext}")


def _reason(report):
    if report.skipped and isinstance(report.longrepr, tuple):
        return report.longrepr[2]
    return " ".join(" ".join(re.findall(r"^E +(.*)", report.longreprtext, re.M)).split())[:300]


def pytest_runtestloop(session):
    """Each worker begins elsewhere and runs what no other has claimed. Neighbouring tests need
    the same kernels, so few workers compile each."""
    claims, items = session.config.getoption("--claims"), session.items
    if claims is None:
        return None
    first = int(session.config.getoption("--first") * len(items))
    mine = (item for item in items[first:] + items[:first] if _claim(claims, item))
    item = next(mine, None)
    while item is not None:
        following, failures = next(mine, None), session.testsfailed
        item.ihook.pytest_runtest_protocol(item=item, nextitem=following)
        if session.testsfailed > failures:
            _leave_if_the_gpu_is_lost()
        item = following
    return True


def _claim(folder, item):
    try:
        (folder / sha256(item.nodeid.encode()).hexdigest()).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def _leave_if_the_gpu_is_lost():
    """After a stray access every call fails, and this worker would spoil the remaining tests."""
    from bench.gpu.probe import gpu_or_reason, wait_for

    try:
        wait_for(gpu_or_reason())
    except Exception as error:
        pytest.exit(f"the GPU no longer answers: {error}")
