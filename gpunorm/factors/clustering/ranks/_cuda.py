"""Launches kernels/ranks.cu."""

from gpunorm.device import Array, Device

THREADS = 256


def rank_rows(device: Device, counts: Array, out: Array) -> None:
    arguments = counts, device.xp.sort(counts, axis=1), counts.shape[1], out
    device.launch("ranks.cu", "rank_rows", *arguments, blocks=len(counts), threads=THREADS)
