"""Reads kernel signatures from the CUDA sources, since CuPy checks no launch against them."""

import operator
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any

import numpy as np

DTYPES: dict[str, np.dtype] = {
    "bool": np.dtype(np.bool_),
    "int": np.dtype(np.int32),
    "long long": np.dtype(np.int64),
    "float": np.dtype(np.float32),
    "double": np.dtype(np.float64),
}
C_TYPES = {dtype: name for name, dtype in DTYPES.items()}
_KERNEL = re.compile(
    r"(?:template\s*<(?P<template>[^>]*)>\s*)?__global__\s+void\s+"
    r"(?:__launch_bounds__\([^)]*\)\s*)?(?P<name>\w+)\s*\((?P<parameters>[^)]*)\)"
)
_STRUCT = re.compile(r"struct\s+(?P<name>\w+)\s*\{(?P<fields>[^{}]*)\};")
_DECLARATION = re.compile(
    r"\s*(?:const\s+)?(?P<type>[\w ]+?)(?:<(?P<of>[\w ]+)>)?(?P<names>(?:\s*\*|\s+(?=\w))"
    r"\s*\w+(?:,\s*\*?\w+)*)\s*"
)


@dataclass(frozen=True)
class Parameter:
    name: str
    type: str
    is_pointer: bool
    #: A structure's fields. Its template parameter must have the same name as the kernel's.
    fields: tuple["Parameter", ...] = ()


class _Packed(np.ndarray):
    """A structure, which CuPy passes by value as a host array of one element."""

    #: Keeps alive the arrays whose addresses it holds.
    members: list[Any]


@dataclass(frozen=True)
class Signature:
    name: str
    template: tuple[Parameter, ...]
    parameters: tuple[Parameter, ...]

    def instance(self, template_arguments: dict[str, Any]) -> str:
        """The C++ name of one instantiation."""
        if not self.template:
            return self.name
        return f"{self.name}<{', '.join(str(template_arguments[p.name]) for p in self.template)}>"

    def bind(
        self, arguments: tuple[Any, ...], constants: dict[str, int], array_type: type[Any]
    ) -> tuple[str, tuple[Any, ...]]:
        """The instantiation to launch, and the arguments with each scalar at its declared width.

        A structure is filled from the attributes of its argument that have its fields' names.
        """
        if len(arguments) != (n_wanted := len(self.parameters)):
            raise TypeError(f"{self.name} takes {n_wanted} arguments, not {len(arguments)}")
        deduced: dict[str, Any] = dict(constants)

        def typed(parameter: Parameter, argument: Any, path: str) -> Any:
            if fields := parameter.fields:
                members = [typed(f, getattr(argument, f.name), f"{path}.{f.name}") for f in fields]
                return _pack(fields, members)
            if not parameter.is_pointer:
                return _scalar(argument, DTYPES[parameter.type])
            where = f"{self.name}: `{path}`"
            if not isinstance(argument, array_type) or not argument.flags.c_contiguous:
                raise TypeError(f"{where} must be a C-contiguous device array")
            given, wanted = C_TYPES.get(argument.dtype), parameter.type
            if wanted not in DTYPES:
                wanted = deduced.setdefault(wanted, given)
            if given is None or given != wanted:
                raise TypeError(f"{where} must hold {parameter.type}, not {argument.dtype}")
            return argument

        bound = tuple(typed(p, a, p.name) for p, a in zip(self.parameters, arguments, strict=True))
        return self.instance(deduced), bound


def _pack(fields: tuple[Parameter, ...], members: list[Any]) -> _Packed:
    words = [
        np.uint64(member.data.ptr) if field.is_pointer else member
        for field, member in zip(fields, members, strict=True)
    ]
    layout = np.dtype([("", word.dtype) for word in words], align=True)
    packed = np.array([tuple(words)], layout).view(_Packed)
    packed.members = members
    return packed


def _scalar(value: Any, dtype: np.dtype) -> np.generic:
    if dtype.kind == "i":
        value = operator.index(value)  # as a Python int it cannot be narrowed silently
    return dtype.type(value)


@cache
def kernel_source(file: str) -> str:
    """A file of `kernels/` with its headers pasted in, so that CuPy's cache sees them change."""
    text = (files("gpunorm") / "kernels" / file).read_text(encoding="utf-8")
    return re.sub(r'#include "(.+)"', lambda include: kernel_source(include[1]), text)


@cache
def signatures(file: str) -> dict[str, Signature]:
    return parse_signatures(kernel_source(file))


def parse_signatures(source: str) -> dict[str, Signature]:
    source = re.sub(r"//.*|__restrict__", "", source)
    structs = dict(_STRUCT.findall(source))

    def read(declarations: str, separator: str) -> Iterator[Parameter]:
        for declaration in filter(str.strip, declarations.split(separator)):
            parsed = _DECLARATION.fullmatch(declaration)
            if parsed is None:
                raise ValueError(f"cannot read the kernel parameter {declaration!r}")
            kind = parsed["type"]
            for star, name in re.findall(r"(\*?)\s*(\w+)", parsed["names"]):
                if kind == "ReadOnly":
                    yield Parameter(name, parsed["of"], True)
                else:
                    yield Parameter(name, kind, bool(star), tuple(read(structs.get(kind, ""), ";")))

    return {
        name: Signature(name, tuple(read(template, ",")), tuple(read(parameters, ",")))
        for template, name, parameters in _KERNEL.findall(source)
    }
