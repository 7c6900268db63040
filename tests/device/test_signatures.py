"""The typed launcher: reading signatures, binding arguments, and `CudaDevice.launch`."""

import importlib
from types import SimpleNamespace

import numpy as np
import pytest

from gpunorm.device.signatures import Parameter, kernel_source, parse_signatures, signatures
from tests.emulator import emulated_device, unavailable_reason
from tests.emulator.errors import KernelFault

SOURCES = {
    "offset.cuh": "constexpr int OFFSET = 100;\n",
    "example.cu": """
#include "offset.cuh"

// __global__ void commented_out(int* x) {}
template <class Value, class Real, int POWER>
__global__ void __launch_bounds__(256)
scale(const Value* __restrict__ x,  // a comment, with a comma
      long long n, double factor, Real* __restrict__ y) {
  long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = (POWER == 2 ? x[i] * x[i] : x[i]) * factor;
}

template <class Real> __global__ void copy(const Real *from, Real *to) {}

__global__ void scalars(bool a, int b, long long c, float d, double e, double* out) {
  if (threadIdx.x == 0) out[0] = a, out[1] = b, out[2] = c, out[3] = d, out[4] = e;
}

template <class T> struct ReadOnly { const T* first; };
template <class Value> struct Padded {
  bool flag;  // a comment; with a semicolon
  ReadOnly<Value> left, right;
  int number;
  double *out, factor;
  float last;
};

template <class Value> __global__ void unpack(int before, Padded<Value> in, int after) {
  if (threadIdx.x > 0) return;
  in.out[0] = before, in.out[1] = in.flag, in.out[2] = in.left.first[0];
  in.out[3] = in.right.first[1], in.out[4] = in.number, in.out[5] = in.factor;
  in.out[6] = in.last, in.out[7] = after;
}

__global__ void number_blocks(int* out) {
  extern __shared__ int slots[];
  slots[threadIdx.x] = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  __syncthreads();
  if (threadIdx.x == 0) out[slots[31]] = OFFSET + slots[31];
}
""",
}
KERNELS = parse_signatures(SOURCES["example.cu"])


def bind(kernel, *arguments, **constants):
    return KERNELS[kernel].bind(arguments, constants, np.ndarray)


@pytest.fixture
def example_files(tmp_path, monkeypatch):
    """Makes `SOURCES` the contents of `kernels/`."""
    (tmp_path / "kernels").mkdir()
    for name, text in SOURCES.items():
        (tmp_path / "kernels" / name).write_text(text)
    module = importlib.import_module("gpunorm.device.signatures")
    monkeypatch.setattr(module, "files", lambda package: tmp_path)
    yield
    kernel_source.cache_clear()
    signatures.cache_clear()


@pytest.fixture
def gpu(example_files):
    if reason := unavailable_reason():
        pytest.skip(reason)
    return emulated_device()


def test_kernels_are_found_and_comments_ignored():
    assert list(KERNELS) == ["scale", "copy", "scalars", "unpack", "number_blocks"]
    assert [parameter.name for parameter in KERNELS["scale"].template] == ["Value", "Real", "POWER"]
    assert KERNELS["scale"].parameters == (
        Parameter("x", "Value", is_pointer=True),
        Parameter("n", "long long", is_pointer=False),
        Parameter("factor", "double", is_pointer=False),
        Parameter("y", "Real", is_pointer=True),
    )


@pytest.mark.parametrize("declaration", ["int** x", "int& x", "int x[3]", "int x = 3"])
def test_an_unreadable_parameter_is_an_error(declaration):
    with pytest.raises(ValueError, match="cannot read"):
        parse_signatures(f"__global__ void f({declaration}) {{}}")


@pytest.mark.usefixtures("example_files")
def test_headers_are_pasted_in():
    source = kernel_source("example.cu")
    assert SOURCES["offset.cuh"] in source
    assert "#include" not in source


def test_template_types_are_deduced_from_the_arrays():
    name, _ = bind("scale", np.ones(3, np.int32), 3, 1, np.ones(3, np.float32), POWER=2)
    assert name == "scale<int, float, 2>"


def test_scalars_get_their_declared_width():
    name, typed = bind("scalars", 1, np.int64(2), np.int32(3), 4, np.float32(5), np.ones(5))
    assert name == "scalars"
    assert [type(x) for x in typed[:5]] == [np.bool_, np.int32, np.int64, np.float32, np.float64]


@pytest.mark.parametrize("too_large", [2**31, np.int64(2**31)])
def test_an_integer_is_never_narrowed(too_large):
    with pytest.raises(OverflowError):
        bind("scalars", True, too_large, 0, 0, 0, np.ones(5))


def test_a_float_does_not_pass_for_an_integer():
    with pytest.raises(TypeError, match="integer"):
        bind("scalars", True, 2.0, 0, 0, 0, np.ones(5))


@pytest.mark.parametrize(
    ("kernel", "arguments", "message"),
    [
        ("copy", [np.ones(3)], "takes 2 arguments, not 1"),
        ("copy", [np.ones(3), np.ones(3, np.float32)], "`to` must hold Real, not float32"),
        ("copy", [np.ones(3, np.uint8)] * 2, "`from` must hold Real, not uint8"),
        ("copy", [np.ones(6)[::2], np.ones(3)], "`from` must be a C-contiguous"),
        ("copy", [np.ones((2, 3)), np.ones((3, 2)).T], "`to` must be a C-contiguous"),
        ("copy", [1.0, np.ones(3)], "`from` must be a C-contiguous"),
        ("number_blocks", [np.ones(3, np.int64)], "`out` must hold int, not int64"),
    ],
)
def test_wrong_arguments_are_named(kernel, arguments, message):
    with pytest.raises(TypeError, match=message):
        bind(kernel, *arguments)


@pytest.mark.parametrize(
    ("value", "real", "power"), [(np.int32, np.float32, 1), (np.float64, np.float64, 2)]
)
def test_launch_runs_the_deduced_instantiation(gpu, value, real, power):
    x, y = gpu.asarray(np.arange(50), value), gpu.xp.empty(50, real)
    gpu.launch("example.cu", "scale", x, 50, 0.5, y, blocks=2, threads=32, POWER=power)
    np.testing.assert_array_equal(y.get(), np.arange(50) ** power / 2)


def test_launch_passes_scalars_of_every_type(gpu):
    out, scalars = gpu.xp.empty(5), [True, -2, 2**40, 0.25, 0.1]
    gpu.launch("example.cu", "scalars", *scalars, out, blocks=1, threads=32)
    assert out.tolist() == scalars


def padded(gpu, **changed):
    pair = gpu.asarray([3, 4], np.int32)
    arrays = {"left": pair[:1], "right": pair, "out": gpu.xp.empty(8)}
    return SimpleNamespace(**{"flag": 1, "number": 5, "factor": 6, "last": 7} | arrays | changed)


def test_a_structure_is_filled_by_name_and_laid_out_as_in_c(gpu):
    fields = padded(gpu)
    gpu.launch("example.cu", "unpack", -1, fields, 8, blocks=1, threads=32)
    assert fields.out.tolist() == [-1, 1, 3, 4, 5, 6, 7, 8]


def test_the_fields_of_a_structure_are_checked(gpu):
    for changed, error, message in [
        ({"right": gpu.xp.ones(2)}, TypeError, "`in.right` must hold Value, not float64"),
        ({"out": np.ones(8)}, TypeError, "`in.out` must be a C-contiguous device array"),
        ({"number": 2**31}, OverflowError, "out of bounds"),
        ({"right": gpu.xp.ones(1, np.int32)}, KernelFault, "read out of bounds"),
    ]:
        with pytest.raises(error, match=message):
            gpu.launch("example.cu", "unpack", 0, padded(gpu, **changed), 0, blocks=1, threads=32)


def test_a_structure_keeps_its_arrays_alive(gpu):
    name, typed = KERNELS["unpack"].bind((0, padded(gpu), 0), {}, gpu.xp.ndarray)
    module = gpu.xp.RawModule(code=kernel_source("example.cu"), name_expressions=[name])
    module.get_function(name)((1,), (32,), typed)
    typed[1].members.clear()
    with pytest.raises(ValueError, match="no living device array"):
        module.get_function(name)((1,), (32,), typed)


@pytest.mark.parametrize("blocks", [24, np.int64(24), (6, 4), (2, 3, 4)])
def test_launch_passes_the_grid_and_shared_memory(gpu, blocks):
    out = gpu.xp.empty(24, np.int32)
    gpu.launch("example.cu", "number_blocks", out, blocks=blocks, threads=32, shared_bytes=128)
    assert out.tolist() == list(range(100, 124))


@pytest.mark.parametrize("blocks", [0, (3, 0)])
def test_an_empty_grid_runs_nothing(gpu, blocks):
    out = gpu.xp.zeros(1, np.int32)
    gpu.launch("example.cu", "number_blocks", out, blocks=blocks, threads=32, shared_bytes=128)
    assert out.tolist() == [0]


def test_launch_rejects_a_host_array(gpu):
    with pytest.raises(TypeError, match="`from` must be a C-contiguous device array"):
        gpu.launch("example.cu", "copy", np.ones(3), gpu.xp.ones(3), blocks=1, threads=32)


def test_each_instantiation_is_compiled_once(gpu, monkeypatch):
    compiled, raw_module = [], gpu.xp.RawModule

    def counting_module(**options):
        compiled.extend(options["name_expressions"])
        return raw_module(**options)

    monkeypatch.setattr(gpu.xp, "RawModule", counting_module)
    for dtype in [np.float32, np.float64, np.float32]:
        x = gpu.xp.ones(3, dtype)
        gpu.launch("example.cu", "copy", x, x, blocks=1, threads=32)
    assert compiled == ["copy<float>", "copy<double>"]
