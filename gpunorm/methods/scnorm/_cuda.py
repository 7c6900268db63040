"""Launches kernels/scnorm.cu."""

from types import SimpleNamespace

from gpunorm.device import Array
from gpunorm.matrix._cuda import WARPS_PER_BLOCK
from gpunorm.methods.scnorm._cpu import FLAT, MOST_EXCHANGES, Samples


def choose_nodes(
    samples: Samples, shifts: Array, taus: Array, node_x: Array, node_y: Array
) -> None:
    device = samples.device
    n_samples, n_degrees, n_taus, _ = node_x.shape
    offsets = device.asarray(samples.offsets)
    fits, speeds = device.xp.empty((2, len(samples.x) * n_taus))
    for degree in range(1, n_degrees + 1):
        search = SimpleNamespace(
            shifts=shifts,
            taus=taus,
            n_samples=n_samples,
            n_taus=n_taus,
            degree=degree,
            n_degrees=n_degrees,
            most_exchanges=MOST_EXCHANGES,
            flat=FLAT,
            fits=fits,
            speeds=speeds,
        )
        device.launch(
            "scnorm.cu",
            "choose_nodes",
            *(samples, offsets, search, node_x, node_y),
            blocks=-(-n_samples * n_taus // WARPS_PER_BLOCK),
            threads=32 * WARPS_PER_BLOCK,
        )
