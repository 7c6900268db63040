"""Child processes with a deadline. All GPU work runs in them, so no fault loses the report."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).parents[2]
RECORDS, EMULATED = "GPUNORM_BENCH_RECORDS", "GPUNORM_BENCH_EMULATED"
#: For jobs that share the cores with others.
ONE_THREAD = {"NUMBA_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}


def record(**fields):
    """In a job: hands something to the parent at once, in case the job is stopped later."""
    with Path(os.environ[RECORDS]).open("a") as file:
        file.write(json.dumps(fields) + "\n")


class Job:
    def __init__(self, command, stem, environment):
        self.name = stem.name
        #: The exit status; None if it has not ended by itself.
        self.status = None
        self._log, self._records = stem.with_suffix(".log"), stem.with_suffix(".jsonl")
        self._records.touch()
        # Those of an outer pytest-xdist would turn pytest-benchmark off.
        inherited = {name: text for name, text in os.environ.items() if "PYTEST_" not in name}
        environment = inherited | environment | {RECORDS: str(self._records)}
        with self._log.open("w") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": subprocess.STDOUT}
            self._process = subprocess.Popen(
                command, cwd=ROOT, env=environment, process_group=0, **streams
            )

    def finish(self, deadline):
        with suppress(subprocess.TimeoutExpired):
            self.status = self._process.wait(max(deadline - time.monotonic(), 0))
        self.stop()

    def stop(self):
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)
            with suppress(subprocess.TimeoutExpired):  # a driver can hold on to a process
                self._process.wait(2)

    def records(self):
        return [json.loads(line) for line in self._records.read_text().split("\n")[:-1]]

    def output(self):
        return self._log.read_text(errors="replace")

    def last_words(self):
        if self.status is None:
            return "out of time"
        return (self.output().strip().splitlines() or [f"exit status {self.status}"])[-1]


class Jobs:
    """On leaving, stops all jobs, and joins their logs by the first word of their names."""

    def __init__(self, out, emulated):
        self.emulated = emulated
        self._out, self._jobs = out, []
        self._scratch = tempfile.TemporaryDirectory()
        self.folder = Path(self._scratch.name)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        logs = {}
        for job in self._jobs:
            job.stop()
            logs.setdefault(job.name.split("-")[0], []).append(f"## {job.name}\n{job.output()}\n")
        for name, texts in logs.items():
            (self._out / f"{name}.log").write_text("".join(texts))
        self._scratch.cleanup()

    def python(self, name, *arguments, under=(), **environment):
        environment |= {"PYTHONUNBUFFERED": "1", EMULATED: "1" * self.emulated}
        command = [*under, sys.executable, *map(str, arguments)]
        self._jobs.append(Job(command, self.folder / name, environment))
        return self._jobs[-1]

    def pytest(self, name, *arguments, **environment):
        # Whatever other plugins a machine has stay out of it.
        plugins = ("-p", "bench.gpu.plugin", "-p", "pytest_benchmark.plugin")
        options = ("-p", "no:cacheprovider", "-q", f"--basetemp={self.folder / name}")
        environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
        return self.python(name, "-m", "pytest", *plugins, *options, *arguments, **environment)
