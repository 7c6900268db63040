"""Launches kernels/sctransform_fits.cu."""

from gpunorm.device import Array, Device
from gpunorm.models.sctransform._cpu_fits import Summaries

WARPS_PER_BLOCK = 4


def fit_intercepts(device: Device, genes: Summaries, dispersions: Array, intercepts: Array) -> None:
    _for_genes(device, "fit_intercepts", genes, dispersions, intercepts)


def fit_dispersions(
    device: Device, genes: Summaries, intercepts: Array, dispersions: Array
) -> None:
    _for_genes(device, "fit_dispersions", genes, intercepts, dispersions)


def _for_genes(device: Device, kernel: str, genes: Summaries, *arrays: Array) -> None:
    blocks, threads = -(-genes.n_genes // WARPS_PER_BLOCK), 32 * WARPS_PER_BLOCK
    device.launch("sctransform_fits.cu", kernel, genes, *arrays, blocks=blocks, threads=threads)
