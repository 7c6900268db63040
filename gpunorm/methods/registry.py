"""The normalization methods, by name.

A method is a function `f(counts: Counts, *, its own options)` that returns a frozen dataclass, in
which `base/fitted.py` marks the fitted parameters. Options with these names are looked up in an
AnnData: `clusters`, `batch`, `scaling` and `conditions` in `obs`; `genes`, `spike_ins` and
`spike_concentration` in `var`.
"""

from collections.abc import Callable
from inspect import Parameter, signature
from pkgutil import resolve_name
from typing import Any

from gpunorm.base.errors import InputError, listed
from gpunorm.base.options import require_choice

#: The result has `.size_factors`, by which `pp.normalize` divides the counts.
SIZE_FACTOR_METHODS = {
    "auto": "gpunorm.factors.automatic:automatic_size_factors",
    "pooled": "gpunorm.factors.pooling:pooled_size_factors",
    "refined": "gpunorm.factors.refined:refined_size_factors",
    "library": "gpunorm.factors.library:library_size_factors",
    "deseq": "gpunorm.factors.ratios.deseq:deseq_size_factors",
    "tmm": "gpunorm.factors.ratios.tmm:tmm_size_factors",
    "spike_in": "gpunorm.factors.spike_ins.factors:spike_in_size_factors",
}
#: The function also takes `log`. The result has `.normalized`, and may have `.size_factors`.
MATRIX_METHODS = {
    "samstrt": "gpunorm.models.samstrt:samstrt",
    "linnorm": "gpunorm.models.linnorm:linnorm",
    "scnorm": "gpunorm.models.scnorm:scnorm",
    "grm": "gpunorm.models.grm:grm",
    "basics": "gpunorm.models.basics:basics",
}
METHODS = SIZE_FACTOR_METHODS | MATRIX_METHODS

#: `compare` also runs log(1 + count), and these functions of `pp`, by their keys in `obsm`.
BASELINE, EMBEDDINGS = "none", {"embed": "X_pca", "residual_pca": "X_pca", "glm_pca": "X_glmpca"}
COMPARED = (BASELINE, *METHODS, *EMBEDDINGS)


def method_named(method: str) -> Callable[..., Any]:
    require_choice(method, METHODS, "method")
    return resolve_name(METHODS[method])


def require_size_factor_method(method: str) -> None:
    if isinstance(method, str) and method in MATRIX_METHODS:
        raise InputError(
            f"The method {method!r} does more than divide each cell by one factor, so it is used "
            f"through gpunorm.pp.normalize. Size factors come from {listed(SIZE_FACTOR_METHODS)}."
        )
    require_choice(method, SIZE_FACTOR_METHODS, "method")


def with_defaults(method: str, options: dict[str, Any]) -> dict[str, Any]:
    """All of a method's options. One that the method does not take is an error."""
    defaults = {
        name: parameter.default
        for name, parameter in signature(method_named(method)).parameters.items()
        if parameter.kind is Parameter.KEYWORD_ONLY and name not in ("device", "log")
    }
    if unknown := [name for name in options if name not in defaults]:
        raise InputError(
            f"The method {method!r} has no option `{unknown[0]}`. It takes {', '.join(defaults)}."
        )
    for name, value in options.items():
        if isinstance(defaults[name], bool) and isinstance(value, str):  # "no" would be true
            raise InputError(f"`{name}` must be True or False, not {value!r}.")
    return defaults | options
