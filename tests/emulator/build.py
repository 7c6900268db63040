"""Compiles one instantiation of a kernel into a shared library, cached by content."""

import hashlib
import re
import subprocess
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path

from tests.emulator.errors import CompileError

NATIVE = Path(__file__).parent / "native"
CACHE = Path(__file__).parents[2] / "build" / "emulator"
#: What compiler messages and debug information call the CUDA source.
SOURCE_NAME = "kernel.cu"

COMMON_FLAGS = (
    "-std=c++17",
    "-fPIC",
    "-fno-exceptions",
    "-fno-strict-aliasing",
    "-fno-math-errno",
    "-ffp-contract=off",
    "-msse4.2",
    "-fcf-protection=none",  # fibers resume by a plain indirect jump
    "-fno-stack-protector",
)
KERNEL_FLAGS = (
    "-fwhole-program",  # drops the file's other kernels, and their shared memory
    "-fno-gnu-unique",  # or libraries would share the shared memory of a function template
    "-Werror=return-type",
    "-Werror=frame-larger-than=16384",  # fiber stacks are small and have no guard page
)
FAST_FLAGS = ("-O2",)
CHECKED_FLAGS = (
    "-O1",
    "-g1",
    "-fsanitize=thread",
    "--param=tsan-instrument-func-entry-exit=0",
    "-fsanitize=signed-integer-overflow,integer-divide-by-zero,shift-exponent",
    "-fsanitize=bounds,alignment,bool",
)

_DYNAMIC_SHARED = re.compile(
    r"extern\s+(?:__align__\(\w+\)\s+)?__shared__\s+(?:__align__\(\w+\)\s+)?"
    r"(?P<type>[^;]+?)\s*\b(?P<name>\w+)\[\];"
)


def build_kernel(source: str, name: str, *, checked: bool) -> Path:
    """The library that runs the instantiation `name` of a CUDA source."""
    program = f'#line 1 "{SOURCE_NAME}"\n{_as_cpp(source)}\nEMULATE_KERNEL({name})\n'
    flags = (*_flags(checked), *KERNEL_FLAGS, *(CHECKED_FLAGS if checked else FAST_FLAGS))

    def compile_and_link(library: Path) -> None:
        kernel = library.with_suffix(".o")
        _run_gxx(
            *flags, "-include", NATIVE / "cuda.h", "-c", "-xc++", "-", "-o", kernel, stdin=program
        )
        # Linked apart, or g++ would add the sanitizers' libraries. Each library binds to its own
        # copy of the runtime, and needs nothing of libstdc++.
        inputs = (kernel, *_runtime(checked), "-nodefaultlibs", "-lm", "-lc", "-lgcc")
        _run_gxx("-shared", "-Wl,-Bsymbolic,--no-undefined", *inputs, "-o", library)

    return _cached(f"{_digest(program, *flags)}.so", compile_and_link)


def _as_cpp(source: str) -> str:
    """Rewrites the two declarations that no macro can."""
    source = _DYNAMIC_SHARED.sub(
        r"\g<type>* const \g<name> = reinterpret_cast<\g<type>*>(emulator::dynamic_shared);", source
    )
    return re.sub(r"\bstatic +__shared__|__shared__ +static\b", "__shared__", source)


def _flags(checked: bool) -> tuple[str, ...]:
    return (*COMMON_FLAGS, f"-DCHECKED={int(checked)}")


def _runtime(checked: bool) -> list[Path]:
    """The scheduler and the checkers, which are compiled once for all kernels."""
    names = ["scheduler", "memory_checker", "undefined_behaviour"] if checked else ["scheduler"]
    return [_object(NATIVE / f"{name}.cpp", (*_flags(checked), "-O2")) for name in names]


def _object(source: Path, flags: tuple[str, ...]) -> Path:
    return _cached(
        f"{source.stem}-{_digest(*flags)}.o",
        lambda output: _run_gxx(*flags, "-c", source, "-o", output),
    )


def _cached(name: str, make: Callable[[Path], None]) -> Path:
    path = CACHE / name
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        # Renamed into place, so that another process never loads half a file.
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            made = Path(scratch) / name
            make(made)
            made.replace(path)
    return path


def _digest(*texts: str) -> str:
    return hashlib.sha256("\0".join((_toolchain(), *texts)).encode()).hexdigest()[:24]


@cache
def _toolchain() -> str:
    """Everything besides its own source and flags that a build depends on."""
    files = [Path(__file__), *sorted(NATIVE.iterdir())]
    return _run_gxx("--version") + "".join(file.read_text(encoding="utf-8") for file in files)


def _run_gxx(*arguments: str | Path, stdin: str = "") -> str:
    result = subprocess.run(
        ["g++", *arguments], input=stdin, capture_output=True, encoding="utf-8", check=False
    )
    if result.returncode != 0:
        raise CompileError(result.stderr)
    return result.stdout
