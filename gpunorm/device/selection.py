"""Chooses the device on which a call runs, from the `device` option and from where the data lie."""

import sys
from collections.abc import Callable
from functools import cache, wraps
from importlib.util import find_spec
from typing import Any, Literal, ParamSpec, TypeAlias

from gpunorm.base.anndata_internals import viewed
from gpunorm.base.docstrings import completed
from gpunorm.base.errors import DeviceError, InputError, warn
from gpunorm.base.progress import step
from gpunorm.device.base import Device, Result
from gpunorm.device.cpu import CpuDevice
from gpunorm.device.cuda import CudaDevice

DeviceLike: TypeAlias = Literal["auto", "cpu", "cuda"] | Device
Parameters = ParamSpec("Parameters")
INSTALL_HINT = (
    'Run `pip install "cupy-cuda12x[ctk]>=14.2"`, with cuda13x in place of cuda12x if `nvidia-smi` '
    "prints CUDA 13 and the card is newer than a V100"
)


def resolve_device(device: DeviceLike) -> Device:
    """The device that the option `device` names."""
    if isinstance(device, Device):
        return device
    if not isinstance(device, str) or device not in ("auto", "cpu", "cuda"):
        raise InputError(f'device must be "auto", "cpu" or "cuda", not {device!r}.')
    gpu = None if device == "cpu" else find_gpu()
    if isinstance(gpu, CudaDevice):
        return gpu
    if device == "cuda":
        raise DeviceError(f"No working GPU: {gpu}. {INSTALL_HINT}; or choose the device cpu.")
    return CpuDevice()


def device_holding(matrix: object, working_on: Device) -> Device:
    """The device in whose memory a matrix lies."""
    if isinstance(working_on, CudaDevice):
        return working_on if working_on.holds(matrix) else CpuDevice()
    if "cupy" in sys.modules and hasattr(matrix, "get"):
        gpu = find_gpu()
        if isinstance(gpu, CudaDevice) and gpu.holds(matrix):
            return gpu
    return working_on


@cache
def find_gpu() -> CudaDevice | str:
    """A GPU on which CuPy can compile and run code, or the reason why there is none."""
    if find_spec("cupy") is None:
        return "CuPy is not installed"
    try:
        import cupy
        import cupyx.scipy.sparse

        if not cupy.cuda.is_available():
            return "CuPy finds no NVIDIA GPU, or the driver is too old for its CUDA version"
        # One call each into NVRTC, cuBLAS and cuFFT, which CuPy loads on first use.
        ones = cupy.ones((2, 2))
        cupy.fft.rfft(ones @ ones + 1).get()
    except Exception as error:  # CuPy's failures share no base class
        reason = f"CuPy is installed but does not work ({' '.join(str(error).split())})"
        warn(f"The GPU is not used: {reason}.")
        return reason
    return CudaDevice(cupy, cupyx.scipy.sparse)


def on_gpu_of_data(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Runs a public function on the GPU that holds its matrix or AnnData, as a step of its name."""

    @wraps(function)
    def placed(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        options: dict[str, Any] = kwargs
        device, number = resolve_device(options.get("device", "auto")), None
        for data in (*args[:2], *map(options.get, ("X", "adata", "data", "query"))):
            matrix = _matrix_of(data, options)
            if isinstance(home := device_holding(matrix, device), CudaDevice):
                device, number = home, home.number_of(matrix)
                break
        with device.in_use(number), step(function.__name__):
            return function(*args, **kwargs)

    placed.__doc__ = completed(function)
    return placed


def _matrix_of(data: Any, options: dict[str, Any]) -> Any:
    if hasattr(data, "obs_names") and hasattr(data, "is_view"):
        if hasattr(data, "mod"):
            raise InputError('This takes no MuData. Pass one modality, such as mdata["rna"].')
        data = viewed(data)
        use = options.get("use")  # a drop-in's Slot
        where, name = (use.where, use.key) if use else ("layers", options.get("layer"))
        if isinstance(name, str):
            return _matrix_of(getattr(data, where).get(name), {})
        holder = data.raw if options.get("use_raw") is True else data
        data = None if data.isbacked else getattr(holder, "X", None)
    return data._meta if hasattr(data, "dask") else data


def release_gpu_memory() -> None:
    """Hand back the unused GPU memory of CuPy's pool, so that other programs can use it.

    CuPy keeps the memory that a call has freed, for later calls. Matrices that are on the GPU,
    such as those from `gpunorm.pp.to_gpu`, stay there. Without a GPU this does nothing.

    Examples
    --------
    >>> import gpunorm as gn
    >>> adata = gn.simulate(n_cells=200, n_genes=500)
    >>> gn.pp.embed(adata)
    >>> gn.release_gpu_memory()
    """
    if "cupy" in sys.modules and isinstance(device := resolve_device("auto"), CudaDevice):
        device.release()
