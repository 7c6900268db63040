"""Runs a public function on the GPU that holds its data."""

from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from gpunorm.device.cuda import CudaDevice
from gpunorm.device.selection import device_holding, resolve_device

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def on_gpu_of_data(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """For a function or method whose first argument is a matrix or an AnnData."""

    @wraps(function)
    def placed(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        options: dict[str, Any] = kwargs
        device, number = resolve_device(options.get("device", "auto")), None
        for data in (*args[:2], *map(options.get, ("X", "adata", "data", "query"))):
            matrix = _matrix_of(data, options)
            if isinstance(home := device_holding(matrix, device), CudaDevice):
                device, number = home, home.number_of(matrix)
                break
        with device.in_use(number):
            return function(*args, **kwargs)

    return placed


def _matrix_of(data: Any, options: dict[str, Any]) -> Any:
    if hasattr(data, "obs_names") and hasattr(data, "is_view"):
        # A view would be copied to look at it, and lies where the whole does.
        data = data._adata_ref if data.is_view else data
        for mapping, name in (data.layers, options.get("layer")), (data.obsm, options.get("obsm")):
            if isinstance(name, str):
                return _matrix_of(mapping.get(name), {})
        holder = data.raw if options.get("use_raw") is True else data
        data = None if data.isbacked else getattr(holder, "X", None)
    return data._meta if hasattr(data, "dask") else data
