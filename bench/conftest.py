"""`pytest bench --cells N` times each step on the CPU and, where there is one, the GPU."""

import math
import time

import pytest

from bench.gpu.inputs import Inputs
from bench.gpu.timings import GENES_OF_BARS

STARTED = time.monotonic()


def pytest_addoption(parser):
    parser.addoption("--cells", type=int, default=20_000, help="the number of grown cells")
    parser.addoption("--genes", type=int, default=GENES_OF_BARS, help="their number of genes")
    parser.addoption(
        "--seconds", type=float, default=math.inf, help="to keep to it, slow steps get fewer cells"
    )


@pytest.fixture(scope="session")
def inputs(pytestconfig):
    return Inputs(pytestconfig.getoption("--cells"), pytestconfig.getoption("--genes"))


@pytest.fixture
def seconds_left(pytestconfig, inputs):
    return STARTED + pytestconfig.getoption("--seconds") - time.monotonic()
