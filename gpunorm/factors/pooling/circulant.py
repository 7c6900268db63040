"""The normal matrices of the pooling systems, for a batch of rings of different lengths.

Each is a circulant, so multiplying by it or by its inverse is a circular convolution. Padding all
rings to one length, at least twice the longest, lets a single batched FFT serve them all.
"""

from dataclasses import dataclass

import numpy as np
import scipy.fft

from gpunorm.device import Array, Device

#: The weight of the equations that pull each cell toward its library size.
RIDGE = 1e-6


@dataclass(frozen=True)
class Circulants:
    """Vectors are rings x the longest ring, and zero beyond each ring's end."""

    device: Device
    padded_length: int
    #: Rings x places: whether the ring reaches that far.
    on_ring: Array
    spectra: Array
    inverse_spectra: Array

    def __getitem__(self, rings: Array) -> "Circulants":
        parts = (self.on_ring[rings], self.spectra[rings], self.inverse_spectra[rings])
        return Circulants(self.device, self.padded_length, *parts)

    def multiply(self, vectors: Array) -> Array:
        return self._convolve(vectors, self.spectra)

    def solve(self, vectors: Array) -> Array:
        return self._convolve(vectors, self.inverse_spectra)

    def _convolve(self, vectors: Array, spectra: Array) -> Array:
        fft = self.device.xp.fft
        product = fft.irfft(fft.rfft(vectors, self.padded_length) * spectra, self.padded_length)
        return product[:, : vectors.shape[1]] * self.on_ring


def normal_matrices(device: Device, lengths: np.ndarray, pool_sizes: np.ndarray) -> Circulants:
    longest = int(lengths.max())
    padded_length = scipy.fft.next_fast_len(2 * longest, real=True)
    distinct, which = np.unique(lengths, return_inverse=True)
    stencils = np.zeros((2, len(distinct), padded_length))
    for index, length in enumerate(distinct):
        column = _first_column(length, pool_sizes[pool_sizes <= length])
        inverse_column = scipy.fft.irfft(1 / scipy.fft.rfft(column).real, length)
        # Offsets 0 to length - 1, and at the far end the negative ones.
        stencils[:, index, :length] = column, inverse_column
        stencils[:, index, padded_length - length :] = column, inverse_column
        stencils[:, index, padded_length - length] = 0

    xp, which = device.xp, device.asarray(which)
    spectra, inverse_spectra = (xp.fft.rfft(device.asarray(s)).real[which] for s in stencils)
    on_ring = xp.arange(longest) < device.asarray(lengths)[:, None]
    return Circulants(device, padded_length, on_ring, spectra, inverse_spectra)


def _first_column(length: int, pool_sizes: np.ndarray) -> np.ndarray:
    """Entry k is the number of pools that hold two cells k places apart, plus the ridge at 0."""
    apart = np.arange(1 - pool_sizes[-1], pool_sizes[-1])
    shared_pools = np.maximum(pool_sizes[:, None] - np.abs(apart), 0).sum(axis=0)
    column = np.bincount(apart % length, shared_pools, length)
    column[0] += RIDGE
    return column
