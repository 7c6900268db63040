"""A mistake in an argument is named as such, and not blamed on the file."""

import numpy as np
import pytest

import gpunorm as gn


@pytest.fixture
def table(tmp_path):
    (tmp_path / "counts.csv").write_text(",a,b,c\nA,1,2,3\n")
    return tmp_path / "counts.csv"


@pytest.mark.parametrize("read", [gn.read, gn.read_spike_table])
@pytest.mark.parametrize(
    "path", [None, 3, ["a"], b"a", "", "a\0b", "~no-such-user/a", "a" * 300], ids=range(8)
)
def test_paths(read, path):
    with pytest.raises(gn.InputError):
        read(path)


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("cells_in_rows", "False"),
        ("genome", ["hg19"]),
        ("genome", False),
        ("feature_types", 1),
        ("annotation", [0]),
        ("annotation", True),
    ],
)
def test_types(table, option, value):
    with pytest.raises(gn.InputError, match=f"`{option}` must be"):
        gn.read(table, **{option: value})


def test_numpy_values_and_an_empty_name(table):
    assert gn.read(table, cells_in_rows=np.True_, annotation=np.array(["a", "b"])).shape == (1, 1)
    assert gn.read(table, annotation="").shape == (3, 1)


def test_spike_tables(table):
    with pytest.raises(gn.InputError, match="`mix` must be"):
        gn.read_spike_table(table, mix=np.array([1, 2]))
    table.write_text(f"ERCC ID,concentration in Mix 1\n{'a' * 200_000},1\n")
    with pytest.raises(gn.InputError, match="too long"):
        gn.read_spike_table(table)
