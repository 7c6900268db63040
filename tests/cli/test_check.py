from importlib.resources import files

import numpy as np
import pytest

from gpunorm.cli import check
from gpunorm.device import selection
from gpunorm.device.signatures import signatures


def test_every_kernel_is_run_and_agrees(run, found_gpu, monkeypatch):
    launched, launch = set(), found_gpu.launch

    def recording(file, kernel, *arguments, **options):
        launched.add(kernel)
        launch(file, kernel, *arguments, **options)

    monkeypatch.setattr(found_gpu, "launch", recording)
    status, out, err = run("check")
    assert (status, "FAILED" in out, err) == (0, False, "")
    assert f"Device: {found_gpu.describe()}" in out
    sources = [p.name for p in (files("gpunorm") / "kernels").iterdir() if p.name.endswith(".cu")]
    assert launched == {kernel for source in sources for kernel in signatures(source)}


@pytest.mark.parametrize("on_gpu", [lambda: [1.001], lambda: [np.nan], lambda: [1 / 0]])
def test_a_mismatch_fails(run, found_gpu, monkeypatch, on_gpu):
    routine = check.Routine("planted", lambda d: np.array(on_gpu() if d is found_gpu else [1.0]))
    monkeypatch.setattr(check, "routines", lambda: [routine])
    status, out, _ = run("check")
    assert (status, "FAILED planted" in out) == (1, True)


def test_without_a_gpu_it_says_so(run, monkeypatch):
    for module in selection, check:
        monkeypatch.setattr(module, "find_gpu", lambda: "CuPy is not installed")
    status, out, _ = run("check")
    assert (status, "No working GPU: CuPy is not installed" in out) == (0, True)
    status, _, err = run("check", "--device", "cuda")
    assert (status, "No working GPU" in err) == (1, True)
