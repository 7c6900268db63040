"""Where work runs: the array namespace, threads, transfers, compiling and kernel launches."""

from gpunorm.device.base import Array, Device, ahead, offsets_of, slices_of, slices_within, sum_over
from gpunorm.device.cpu import CpuDevice, single_threaded_blas
from gpunorm.device.cuda import CudaDevice
from gpunorm.device.jit import inlined, inlined_kernel, inner_kernel, kernel, reordering_kernel
from gpunorm.device.selection import DeviceLike, device_holding, on_gpu_of_data, resolve_device
