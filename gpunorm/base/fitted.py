"""Marks the fields of a method's result that `gpunorm.pp` stores. None is not stored.

@dataclass(frozen=True)
class Fit:
    size_factors: np.ndarray
    slope: PerCell          # obs["<method>_slope"]; obsm if it has two dimensions
    stable: PerGene         # var["<method>_stable"]; varm if it has two dimensions
    degree: Overall[int]    # uns["gpunorm"]["fits"]["<method>"]["degree"]
"""

from typing import Annotated, Any, TypeAlias, TypeVar, get_args, get_type_hints

import numpy as np

Value = TypeVar("Value")

#: A host array with an entry or a row for every cell.
PerCell: TypeAlias = Annotated[np.ndarray, "obs"]
#: A host array with an entry or a row for every column of the counts, spike-ins included.
PerGene: TypeAlias = Annotated[np.ndarray, "var"]
#: A number, a string, a host array, or a dictionary of such.
Overall: TypeAlias = Annotated[Value, "uns"]


def fitted_parameters(result: Any, place: str) -> dict[str, Any]:
    """The fields that are marked for "obs", "var" or "uns"."""
    return {
        name: getattr(result, name)
        for name, hint in get_type_hints(type(result), include_extras=True).items()
        if _is_marked(hint, place) and getattr(result, name) is not None
    }


def _is_marked(hint: Any, place: str) -> bool:
    alternatives = (hint, *get_args(hint))  # as in `PerGene | None`
    return any(place in getattr(each, "__metadata__", ()) for each in alternatives)
