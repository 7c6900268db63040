"""The normalization methods, by name.

A method is a function `f(counts, *, its options)` that returns a `Fit`. Its annotations declare
the axis of each option, and the kind of fit. docs/reference/methods.md describes the options.
"""

from collections.abc import Callable
from dataclasses import dataclass
from inspect import Parameter, signature
from pkgutil import resolve_name
from typing import Any

from gpunorm.base.errors import InputError, listed
from gpunorm.base.options import as_switch, require_choice

METHODS = {
    "auto": "gpunorm.factors.pooling.auto:automatic_size_factors",
    "pooled": "gpunorm.factors.pooling.pooled:pooled_size_factors",
    "refined": "gpunorm.factors.pooling.refined:refined_size_factors",
    "library": "gpunorm.factors.simple:library_size_factors",
    "deseq": "gpunorm.factors.ratios:deseq_size_factors",
    "tmm": "gpunorm.factors.ratios:tmm_size_factors",
    "spike_in": "gpunorm.factors.simple:spike_in_size_factors",
    "samstrt": "gpunorm.methods.samstrt:samstrt",
    "linnorm": "gpunorm.methods.linnorm:linnorm",
    "scnorm": "gpunorm.methods.scnorm.fit:scnorm",
    "grm": "gpunorm.methods.grm:grm",
    "basics": "gpunorm.methods.basics.fit:basics",
    "clr": "gpunorm.factors.simple:clr",
    "clrm1": "gpunorm.factors.simple:clrm1",
    "dsb": "gpunorm.methods.dsb:dsb",
    "tfidf": "gpunorm.embeddings.log_pca:tfidf",
    "sctransform": "gpunorm.embeddings.sctransform.fit:sctransform",
}
#: `compare` also runs log(1 + count), and these functions of `pp`, by their keys in `obsm`.
BASELINE, EMBEDDINGS = "none", {"embed": "X_pca", "residual_pca": "X_pca", "glm_pca": "X_glmpca"}
COMPARED = (BASELINE, *METHODS, *EMBEDDINGS)
#: The methods that are made for another type of feature than genes, and that type.
MADE_FOR = {"clr": "antibodies", "clrm1": "antibodies", "dsb": "antibodies", "tfidf": "peaks"}
COMPARED_BY_DEFAULT = tuple(name for name in COMPARED if name not in MADE_FOR)


@dataclass(frozen=True)
class Method:
    name: str
    function: Callable[..., Any]

    @property
    def divides(self) -> bool:
        """Whether the method's values are counts over size factors."""
        from gpunorm.stats.fit import ValueFit  # not before the command line's help

        return not issubclass(signature(self.function).return_annotation, ValueFit)

    def with_defaults(self, options: dict[str, Any]) -> dict[str, Any]:
        """The given options with the defaults of the others. An unknown one is an error."""
        defaults = {name: each.default for name, each in options_of(self.function).items()}
        if unknown := [name for name in options if name not in defaults]:
            raise InputError(
                f"The method {self.name!r} has no option `{unknown[0]}`. It takes "
                f"{', '.join(defaults)}."
            )
        for name, value in options.items():
            if isinstance(defaults[name], bool) and value is not None:  # "no" would be true
                as_switch(value, name)
        return defaults | options


def options_of(function: Callable[..., Any]) -> dict[str, Parameter]:
    """The keyword-only parameters that a user gives to a method as its options."""
    return {
        name: parameter
        for name, parameter in signature(function).parameters.items()
        if parameter.kind is Parameter.KEYWORD_ONLY and name not in ("device", "log")
    }


def axes_of(function: Callable[..., Any]) -> dict[str, str]:
    """The axis of each option that is annotated with one, as `CellOption` is."""
    hints = {name: each.annotation for name, each in options_of(function).items()}
    return {name: h.__metadata__[0] for name, h in hints.items() if hasattr(h, "__metadata__")}


def method_named(name: str) -> Method:
    require_choice(name, METHODS, "method")
    return Method(name, resolve_name(METHODS[name]))


def dividing_methods() -> list[str]:
    return [name for name in METHODS if method_named(name).divides]


def size_factor_method(name: str) -> Method:
    if not (method := method_named(name)).divides:
        raise InputError(
            f"The method {name!r} does more than divide each cell by one factor, so it is used "
            f"through gpunorm.pp.normalize. Size factors come from {listed(dividing_methods())}."
        )
    return method
