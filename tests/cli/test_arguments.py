"""Mistakes in an argument end in a message, before any work."""

from pathlib import Path

import pytest

pytest.importorskip("anndata")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["loop", "-o", "out.h5ad"], "loop of symbolic links"),
        (["in.csv", "-o", "loop/out.h5ad"], "loop of symbolic links"),
        (["in.csv", "-o", "out.h5ad", "--scratch", "loop"], "loop of symbolic links"),
        (["", "-o", "out.h5ad"], "name is empty"),
        (["in.csv", "-o", "out.h5ad", "--min-counts", "9" * 400], "too large"),
        *(
            (["in.csv", "-o", "out.zarr", "--key-added", key], "cannot be the name of a layer")
            for key in (".", "..", ".zattrs", "zarr.json", "a\\b", "\udcff")
        ),
    ],
)
def test_refused_by_the_parser(run, capsys, arguments, message):
    Path("loop").symlink_to("loop")
    with pytest.raises(SystemExit, match="2"):
        run("normalize", *arguments)
    assert message in capsys.readouterr().err


def test_a_tilde(run, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("in.csv").write_text("gene,a,b\nA,1,2\nB,3,1\n")
    command = ("normalize", "~/in.csv", "--output=~/out.h5ad", "--method", "library")
    assert "does not exist" in run(*command, "--scratch", "~no-such-user")[2]
    assert run(*command)[0] == 0
    assert Path("out.h5ad").exists()
