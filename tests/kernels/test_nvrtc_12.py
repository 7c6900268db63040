"""The kernels also compile under the NVRTC of the `cuda12` extra, the last one for a V100.

CuPy has loaded version 13, so this one is called directly.
"""

import ctypes
from importlib.metadata import PackageNotFoundError, files

import pytest

from gpunorm.device.signatures import kernel_source, signatures
from tests.kernels import nvrtc


@pytest.fixture(scope="module")
def library():
    try:
        paths = {path.name: path.locate() for path in files("nvidia-cuda-nvrtc-cu12")}
    except PackageNotFoundError:
        pytest.skip("nvidia-cuda-nvrtc-cu12 is not installed")
    ctypes.CDLL(paths["libnvrtc-builtins.so.12.9"])
    return ctypes.CDLL(paths["libnvrtc.so.12"])


def errors_of(library, source, names, architecture):
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    library.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernel.cu", 0, None, None)
    for name in names:
        library.nvrtcAddNameExpression(program, name.encode())
    options = [option.encode() for option in (*nvrtc.CUPY_FLAGS, f"-arch={architecture}")]
    array = (ctypes.c_char_p * len(options))(*options)
    status = library.nvrtcCompileProgram(program, len(options), array)
    library.nvrtcGetProgramLogSize(program, ctypes.byref(size))
    library.nvrtcGetProgramLog(program, log := ctypes.create_string_buffer(size.value))
    library.nvrtcDestroyProgram(ctypes.byref(program))
    return f"status {status}: {log.value.decode()}" if status else ""


@pytest.mark.parametrize("architecture", ["sm_70", "sm_90"])
@pytest.mark.parametrize("file", nvrtc.KERNEL_FILES)
def test_kernels_compile(library, file, architecture):
    names = [name for kernel in signatures(file).values() for name in nvrtc.instantiations(kernel)]
    assert errors_of(library, kernel_source(file), names, architecture) == ""


def test_an_error_is_seen(library):
    source = "__global__ void f(int* x) { *x = __reduce_add_sync(~0u, *x); }"
    assert "__reduce_add_sync" in errors_of(library, source, ["f"], "sm_70")
