"""Runs the example in the docstring of every public function."""

import doctest
import inspect

import pytest
from matplotlib import pyplot

from docs.make_api import entries

FUNCTIONS = {name: thing for name, thing in entries().items() if inspect.isfunction(thing)}


@pytest.mark.filterwarnings("error::gpunorm.GpunormWarning")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_example_calls_the_function_and_runs(name, tmp_path, monkeypatch):
    example = doctest.DocTestParser().get_doctest(FUNCTIONS[name].__doc__, {}, name, None, None)
    code = "".join(line.source for line in example.examples)
    assert f".{name.rpartition('.')[2]}(" in code, "the docstring needs an example"

    monkeypatch.chdir(tmp_path)
    pyplot.switch_backend("agg")
    failures = []
    doctest.DocTestRunner(verbose=False).run(example, out=failures.append)
    pyplot.close("all")
    assert not failures, "".join(failures)
