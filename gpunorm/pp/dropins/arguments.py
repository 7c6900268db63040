"""One translation of scanpy's arguments for all drop-ins.

The functions have the arguments of scanpy 1.13. `dropin` brings older spellings and the presets
into that form, and `Places` follows `use` and `out`, which are text or anndata's accessors.
"""

import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import wraps
from typing import Any

import pandas as pd
from anndata import AnnData

from gpunorm.base.anndata_internals import is_lazy_table, replace_contents
from gpunorm.base.docstrings import completed
from gpunorm.base.errors import InputError, listed
from gpunorm.device import CpuDevice, device_holding, on_gpu_of_data
from gpunorm.io.slots import from_slots, slots_of
from gpunorm.matrix import Matrix
from gpunorm.pp.reading import require_anndata, to_change
from gpunorm.pp.writing import check_embedding_key

OF_GENES = ("X", "layers")
MATRICES = (*OF_GENES, "obsm")
#: Each older argument's successor, its default, and the successor's value for one of its own.
OLDER: dict[str, tuple[str, Any, Callable[[Any], Any] | None]] = {
    "layer": ("use", None, lambda key: Slot("layers", key, key)),
    "obsm": ("use", None, lambda key: Slot("obsm", key, key)),
    "inplace": ("out", True, lambda inplace: not inplace),
    "copy": ("", False, None),
    "batch_key": ("batch", None, None),
    "keys": ("covariates", None, None),
    "mask_obs": ("mask", None, None),
    "mask_var": ("mask", ..., None),
    "use_highly_variable": ("mask", None, lambda wanted: "highly_variable" if wanted else None),
    "random_state": ("rng", 0, None),
}
Function = Callable[..., Any]


def dropin(*older: str, reads: tuple[str, ...] = MATRICES) -> Callable[[Function], Function]:
    """Lets a function with scanpy 1.13's arguments take these older ones too. Its `use` is a Slot.

    `reads` are the places that `use` may name. A first argument named `data` may be a matrix.
    """

    def decorate(function: Function) -> Function:
        own, placed = inspect.signature(function).parameters, on_gpu_of_data(function)
        added, kind = [name for name in older if name not in own], inspect.Parameter.KEYWORD_ONLY
        more = [inspect.Parameter(name, kind, default=OLDER[name][1]) for name in added]
        signature, first = inspect.Signature([*own.values(), *more]), next(iter(own))

        @wraps(function)
        def translated(*args: Any, **kwargs: Any) -> Any:
            given = signature.bind(*args, **kwargs).arguments
            options, spellings = _in_new_spelling(given, older)
            options = preset(function.__name__) | options
            if "use" in own:
                options["use"] = slot_of(options.get("use") or "X", "use", reads)
            if first == "adata":
                require_anndata(given[first])
            if copies := "copy" in older and given.get("copy"):
                if isinstance(given[first], AnnData):
                    inplace = options.get("out") is not True
                    options[first] = to_change(given[first], inplace=inplace, copy=True)
                else:
                    options["out"], copies = True, False
            try:
                result = placed(**{name: options[name] for name in options if name in own})
            except InputError as error:  # which should name the argument as the user did
                for new, old in spellings.items():
                    error.args = (str(error).replace(f"`{new}`", f"`{old}`"),)
                raise
            return options[first] if copies else result

        translated.__signature__ = signature  # type: ignore[attr-defined]
        spelt = ", ".join(name for name in older if name != "copy")
        translated.__doc__ = completed(translated, f"{spelt}\n    As in scanpy 1.12.")
        return translated

    return decorate


def _in_new_spelling(
    given: dict[str, Any], older: tuple[str, ...]
) -> tuple[dict[str, Any], dict[str, str]]:
    """The arguments with the successors of older ones, and the older name of each of those."""
    options, spellings = dict(given), dict[str, str]()
    for old in older:
        new, default, convert = OLDER[old]
        if new and old in given and not (given[old] is None and default is None):
            if options.get(new) is not None:
                raise InputError(f"Give `{spellings.get(new, new)}` or `{old}`, not both.")
            options[new], spellings[new] = convert(given[old]) if convert else given[old], old
    return options, spellings


def preset(function: str) -> dict[str, Any]:
    """The defaults that `scanpy.settings.preset` changes, if the user has imported scanpy."""
    chosen = getattr(getattr(sys.modules.get("scanpy"), "settings", None), "preset", "scanpy-v1")
    defaults = None if chosen == "scanpy-v1" else getattr(chosen, function, None)
    return {} if defaults is None else defaults._asdict()


@dataclass(frozen=True)
class Slot:
    """`X`, or an entry of a table or mapping such as `obs` or `layers`. It may lack its key."""

    where: str = "X"
    key: Any = None
    #: What scanpy records of it, as under `computed_on`.
    name: str = field(default="adata.X", compare=False)

    def get(self, adata: AnnData) -> Matrix:
        require_anndata(adata)
        if self.where == "X":
            if (X := adata.X) is None:
                raise InputError("X is empty. Choose a layer.")
            return X
        if self.key not in (mapping := getattr(adata, self.where)):
            present = listed([name for name in mapping if name is not None])
            raise InputError(f"There is no {self.key!r} in {self.where}, only: {present}.")
        matrix = mapping[self.key]
        matrix = matrix.to_memory() if is_lazy_table(matrix) else matrix
        return matrix.to_numpy(copy=True) if isinstance(matrix, pd.DataFrame) else matrix

    def set(self, adata: AnnData, value: Any) -> None:
        if self.where == "obsm" and not isinstance(value, pd.DataFrame):
            if is_lazy_table(table := adata.obsm.get(self.key)):
                table = table.to_memory().set_axis(adata.obs_names)
            if isinstance(table, pd.DataFrame) and table.shape == value.shape:
                value = pd.DataFrame(value, table.index, table.columns)
        if self.where != "X":
            getattr(adata, self.where)[self.key] = value
        elif adata.isbacked:
            # Assigning X would overwrite the counts in the file.
            replace_contents(adata, from_slots(slots_of(adata) | {"X": value}))
        elif value is not adata.X:
            adata.X = value


class Places:
    """Where a drop-in's matrix is, and where `out` sends each of its results.

    `usual` has their places for `out=False`, the main result first. One without a key is unwritten.
    """

    def __init__(self, data: Any, use: Slot, out: Any, **usual: Slot) -> None:
        self.is_annotated = isinstance(data, AnnData)
        if not self.is_annotated and (use != Slot() or not isinstance(out, bool)):
            raise InputError("Places for `use` or `out`, like `layer` and `obsm`, need an AnnData.")
        self.data, self.use, self.out = to_change(data, inplace=out is not True), use, out
        self.names, self.slots = list(usual), _destinations(out, use, usual)
        for slot in set(self.slots.values()) - {use, Slot()}:
            check_embedding_key(slot.key, "key_added" if out is False else "out")

    @property
    def matrix(self) -> Matrix:
        return self.use.get(self.data) if self.is_annotated else self.data

    @property
    def may_overwrite(self) -> bool:
        """Whether the matrix is replaced, and no other slot holds its values, as `raw` can."""
        adata, is_replaced = self.data, self.use in self.slots.values()
        if not (self.is_annotated and is_replaced):
            return is_replaced
        layers = [layer for name, layer in adata.layers.items() if name is not None]
        held, matrix = [*layers, *adata.obsm.values()], self.matrix
        if not adata.isbacked:  # where these would be read from the file
            held += [adata.X, getattr(adata.raw, "X", None)]
        return sum(each is matrix or _overlap(each, matrix) for each in held) <= 1

    def deliver(self, result: Any) -> Any:
        """Writes a result or a tuple of them, or else returns that; for a matrix, the main one."""
        results = result if isinstance(result, tuple) else (result,)
        if not self.is_annotated:
            return results[0]
        for name, slot in self.slots.items():
            slot.set(self.data, results[self.names.index(name)])
        return result if self.out is True else None


def _destinations(out: Any, use: Slot, usual: dict[str, Slot]) -> dict[str, Slot]:
    written = {name: slot for name, slot in usual.items() if slot == Slot() or slot.key is not None}
    if isinstance(out, bool):
        return {} if out else written

    def place(name: str, given: Any) -> Slot:
        if name not in usual:
            raise InputError(f"`out` names {name!r}, but the results are {listed(usual)}.")
        return slot_of(given, "out", MATRICES if usual[name] is use else (usual[name].where,))

    if isinstance(out, Mapping):
        slots = {name: place(name, given) for name, given in out.items()}
        if len(set(slots.values())) < len(slots):
            raise InputError("`out` sends two results to the same place.")
        return slots
    main, *others = written
    if (first := place(main, out)) != Slot():  # the others are named after it
        for name in others:  # which are one of their kind, or several columns of a table
            key = first.key if len(others) == 1 else f"{first.key}_{name}"
            written[name] = Slot(usual[name].where, key)
    return written | {main: first}


def slot_of(place: Any, option: str, kinds: tuple[str, ...]) -> Slot:
    """The slot that text such as "layers.counts" names, or an accessor such as `A.layers[...]`."""
    if isinstance(place, Slot):
        return place
    path = place.split(".", 1) if isinstance(place, str) else _path_of(place)
    if path in (["X"], ["layers", None]) and "X" in kinds:
        return Slot()
    if len(path) == 2 and path[0] in kinds and path[0] != "X" and isinstance(path[1], str):
        return Slot(path[0], path[1], f"A.{path[0]}[{path[1]!r}]")
    forms = listed([kind if kind == "X" else f"{kind}.NAME" for kind in kinds])
    raise InputError(f"`{option}` must be one of {forms}, or its accessor; not {place!r}.")


def column_of(data: Any, given: Any, table: str, option: str) -> Any:
    """The name of the column of `obs` or `var` that is referred to; or else the values."""
    if not (isinstance(given, str) or _path_of(given)):
        return given
    if not isinstance(data, AnnData):
        raise InputError(f"The name of a `{option}` needs an AnnData. Give the values.")
    if isinstance(given, str):
        is_name = given in getattr(data, table) or not given.startswith(f"{table}.")
        return given if is_name else given.removeprefix(f"{table}.")
    if getattr(given, "dims", None) == {table} and _path_of(given)[0] != table:
        return data[given]  # such as a gene's values, or a component's
    return slot_of(given, option, (table,)).key


def as_flag(out: Any) -> bool:
    if not isinstance(out, bool):
        raise InputError(f"`out` must be True or False for this function, not {out!r}.")
    return out


def _path_of(accessor: Any) -> list[Any]:
    acc = sys.modules.get("anndata.acc")  # which older releases lack
    is_accessor = acc is not None and isinstance(accessor, acc.AdRef | acc.RefAcc)
    return acc.A.to_json(accessor) if acc and is_accessor else []


def _overlap(first: Any, second: Any) -> bool:
    """Whether two matrices' values may lie in the same memory."""
    if isinstance(first, pd.DataFrame):
        return any(_overlap(column.to_numpy(), second) for _, column in first.items())
    home, other = (device_holding(each, CpuDevice()) for each in (first, second))
    values = [
        each.data if hasattr(each, "indptr") or hasattr(each, "col") else each
        for each in (first, second)
    ]
    in_memory = home.kind == other.kind and all(isinstance(v, home.xp.ndarray) for v in values)
    return in_memory and bool(home.xp.may_share_memory(*values))
