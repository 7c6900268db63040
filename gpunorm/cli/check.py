"""`gpunorm check`: every GPU routine against the CPU."""

import argparse

import numpy as np

from gpunorm.base.settings import settings
from gpunorm.cli.routines import Routine, routines
from gpunorm.device import CpuDevice, Device, resolve_device
from gpunorm.device.selection import INSTALL_HINT, find_gpu


def run(arguments: argparse.Namespace) -> int:
    device = resolve_device(arguments.device)
    print(f"Device: {device.describe()}")
    if device.kind == "cpu":
        if arguments.device == "auto":
            print(f"No working GPU: {find_gpu()}. {INSTALL_HINT}.")
        print("There is no GPU to compare with, so the routines are only run on the CPU.")
    n_failed = 0
    for routine in routines():
        with settings.override(assume_counts=True):  # some of the inputs are extreme on purpose
            passed, outcome = _compare(routine, device)
        n_failed += not passed
        print(
            f"  {'ok' if passed else 'FAILED':<7}{routine.name:<50}{outcome}".rstrip(), flush=True
        )
    if n_failed:
        print(f"{n_failed} routines failed. Do not trust results from this device.")
    return int(n_failed > 0)


def _compare(routine: Routine, device: Device) -> tuple[bool, str]:
    try:
        result = routine.run(device)
        expected = result if device.kind == "cpu" else routine.run(CpuDevice())
    except Exception as error:  # one broken routine should not hide the state of the others
        return False, f"{type(error).__name__}: {' '.join(str(error).split())}"
    if result.shape != expected.shape or not np.isfinite(result).all():
        return False, "wrong shape, or values that are not finite"
    difference = np.abs(result - expected).max() / np.abs(expected).max()
    outcome = "" if device.kind == "cpu" else f"difference {difference:.1e}"
    return bool(difference <= routine.tolerance), outcome
