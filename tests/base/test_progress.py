import io
import itertools

import pytest

from gpunorm.base.progress import progress


@pytest.mark.parametrize("terminal", [True, False])
def test_long_work_shows_a_bar_on_a_terminal_only(monkeypatch, terminal):
    pytest.importorskip("tqdm")
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr("sys.stderr", stream)
    monkeypatch.setattr("tqdm.std.time", itertools.count().__next__)
    with progress("Pooling", 10) as advance:
        advance(5)
    assert ("Pooling:  50%" in stream.getvalue()) == terminal
