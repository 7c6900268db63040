"""Launches kernels/ambient.cu."""

import numpy as np

from gpunorm.device import Array, Device, slices_of
from gpunorm.matrix.ambient._cpu import Tested, Urn

# A thread takes a simulation, so small blocks spread them over more multiprocessors.
THREADS = 32


def place_simulations(device: Device, urn: Urn, tested: Tested, n_simulations: int) -> Array:
    tallies = device.xp.zeros(len(tested.scores), np.int32)
    n_numbers = urn.n_genes + int(tested.totals[-1])  # synchronizes
    for part in slices_of(n_simulations, device.tile_bytes() // (4 * n_numbers)):
        width = part.stop - part.start
        scratch = device.xp.zeros((n_numbers, width), np.int32)
        arguments = urn, tested, part.start, width, scratch, tallies
        blocks = -(-width // THREADS)
        device.launch("ambient.cu", "place_simulations", *arguments, blocks=blocks, threads=THREADS)
        del scratch, arguments  # so that the next part can take its memory
    return tallies
