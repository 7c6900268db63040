"""Launches kernels/scnorm.cu."""

from types import SimpleNamespace

from gpunorm.device import Array
from gpunorm.matrix._cuda import WARPS_PER_BLOCK
from gpunorm.methods.scnorm._cpu import FLAT, MOST_EXCHANGES, Samples


def choose_nodes(
    samples: Samples, shifts: Array, taus: Array, node_x: Array, node_y: Array
) -> None:
    device, offsets = samples.device, samples.device.asarray(samples.offsets)
    search = SimpleNamespace(shifts=shifts, taus=taus, most_exchanges=MOST_EXCHANGES, flat=FLAT)
    search.n_samples, search.n_degrees, search.n_taus, _ = node_x.shape
    search.fits, search.speeds = device.xp.empty((2, len(samples.x) * len(taus)))
    blocks, threads = -(-len(node_x) * len(taus) // WARPS_PER_BLOCK), 32 * WARPS_PER_BLOCK
    for degree in range(1, search.n_degrees + 1):
        search.degree = degree
        arguments = samples, offsets, search, node_x, node_y
        device.launch("scnorm.cu", "choose_nodes", *arguments, blocks=blocks, threads=threads)
