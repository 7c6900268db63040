"""Launches kernels/scnorm.cu."""

from gpunorm.device import Array
from gpunorm.matrix._cuda import WARPS_PER_BLOCK
from gpunorm.models.scnorm.samples import FLAT, MOST_EXCHANGES, Samples


def choose_nodes(
    samples: Samples, shifts: Array, taus: Array, node_x: Array, node_y: Array
) -> None:
    device = samples.device
    n_samples, n_degrees, n_taus, _ = node_x.shape
    offsets = device.asarray(samples.offsets)
    fits, speeds = device.xp.empty((2, len(samples.x) * n_taus))
    for degree in range(1, n_degrees + 1):
        device.launch(
            "scnorm.cu",
            "choose_nodes",
            *(*samples.arrays, offsets, n_samples, shifts, taus, n_taus, degree, n_degrees),
            *(MOST_EXCHANGES, FLAT, fits, speeds, node_x, node_y),
            blocks=-(-n_samples * n_taus // WARPS_PER_BLOCK),
            threads=32 * WARPS_PER_BLOCK,
        )
