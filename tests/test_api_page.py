import dataclasses
import inspect
import re

import pytest

import gpunorm as gn
from docs import make_api
from gpunorm.cli.arguments import build_parser
from gpunorm.embeddings.fit import StoredFit
from gpunorm.methods.registry import METHODS, method_named

ENTRIES = make_api.entries()


def text_of(*pages):
    return "".join((make_api.PAGE.parent / page).read_text(encoding="utf-8") for page in pages)


def test_the_page_is_current():
    assert text_of("api.md") == make_api.page(), "run `python -m docs.make_api`"


def test_every_public_name_has_an_entry():
    assert {name for name in gn.__all__ if f"gn.{name}" not in ENTRIES} == {
        "pp",
        "pl",
        "__version__",
    }


@pytest.mark.parametrize("name", ENTRIES)
def test_every_parameter_and_field_is_described_once(name):
    thing = ENTRIES[name]
    if dataclasses.is_dataclass(thing):
        names = {field.name for field in dataclasses.fields(thing)}
        if thing is not StoredFit:  # whose fields, but for the scores, are described once for all
            names -= {field.name for field in dataclasses.fields(StoredFit)} - {"scores"}
        assert not thing.__doc__.startswith(thing.__name__ + "("), "it has no docstring"
    elif inspect.isfunction(thing):
        names = inspect.signature(thing).parameters.keys() - {"self"}
    else:
        names = [name for name, each in vars(thing).items() if inspect.isdatadescriptor(each)]
    described = [each.lstrip("*") for row, _ in make_api.described(thing) for each in row]
    assert sorted(described) == sorted(each for each in names if not each.startswith("_"))
    assert make_api.sections(thing)[""]
    assert make_api.sections(thing).keys() <= {
        "",
        "Parameters",
        "Attributes",
        "Returns",
        "Examples",
    }


def test_every_option_of_a_method_or_a_command_is_on_its_page():
    methods, commands = text_of("methods.md", "sctransform.md"), text_of("command-line.md")
    options = {option for method in METHODS for option in method_named(method).with_defaults({})}
    options -= inspect.signature(gn.pooled_size_factors).parameters.keys()  # on the API page
    assert {option for option in options if f"`{option}=" not in methods} == set()
    parsers = build_parser()._subparsers._group_actions[0].choices.values()
    flags = {flag for each in parsers for flag in re.findall(r"--[\w-]+", each.format_usage())}
    assert {flag for flag in flags if flag not in commands} == set()
