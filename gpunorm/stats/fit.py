"""What a method returns: plain arrays, where each goes in an AnnData, and its normalized values.

@dataclass(frozen=True)
class Example(FactorFit):
    slope: InObs          # obs["<method>_slope"]; obsm if it has two dimensions
    stable: InVar         # var["<method>_stable"]; varm if it has two dimensions
    degree: InUns[int]    # uns["gpunorm"]["fits"]["<method>"]["degree"]
"""

from dataclasses import dataclass
from typing import Annotated, Any, TypeAlias, TypeVar, get_args, get_type_hints

import numpy as np

from gpunorm.matrix import View

Value = TypeVar("Value")

#: A host array with an entry or a row for every cell.
InObs: TypeAlias = Annotated[np.ndarray, "obs"]
#: A host array with an entry or a row for every column of the counts, spike-ins included.
InVar: TypeAlias = Annotated[np.ndarray, "var"]
#: A number, a string, a host array, or a dictionary of such.
InUns: TypeAlias = Annotated[Value, "uns"]


class Fit:
    def stored_in(self, place: str) -> dict[str, Any]:
        """The fields that are marked for "obs", "var" or "uns", unless they are None."""
        return {
            name: getattr(self, name)
            for name, hint in get_type_hints(type(self), include_extras=True).items()
            if any(place in getattr(each, "__metadata__", ()) for each in (hint, *get_args(hint)))
            and getattr(self, name) is not None
        }

    def factor_columns(self) -> dict[str, Any]:
        """The columns of `obs` that all methods with size factors share."""
        return {}

    def chosen_options(self) -> dict[str, Any]:
        """What it ran with, where the user left that open."""
        return {}

    def notes(self) -> dict[str, str]:
        """Why."""
        return {}


@dataclass(frozen=True)
class FactorFit(Fit):
    """Of a method that divides each cell by one factor."""

    size_factors: np.ndarray

    def factor_columns(self) -> dict[str, Any]:
        return {"size_factors": self.size_factors}


@dataclass(frozen=True)
class ValueFit(Fit):
    """Of a method that has a transform of its own. Such a method takes the option `log`."""

    normalized: View


@dataclass(frozen=True)
class FactorAndValueFit(FactorFit, ValueFit):
    """Of one that also has size factors. They follow the values."""
