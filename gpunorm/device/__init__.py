"""Where work runs: the array namespace, transfers, memory budgets and kernel launches."""

from gpunorm.device.base import Array, Device
from gpunorm.device.cpu import CpuDevice
from gpunorm.device.cuda import CudaDevice
from gpunorm.device.selection import DeviceLike, device_holding, on_gpu_of_data, resolve_device

__all__ = [
    "Array",
    "CpuDevice",
    "CudaDevice",
    "Device",
    "DeviceLike",
    "device_holding",
    "on_gpu_of_data",
    "resolve_device",
]
