"""Parses the command line, runs a command, and turns its failures into one line."""

import argparse
import gc
import io
import shlex
import signal
import sys
import threading
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from importlib import import_module

from gpunorm.base.errors import ConvergenceError, DeviceError, InputError
from gpunorm.cli.arguments import build_parser


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name must not fail in an ASCII locale
        sys.stdout.reconfigure(errors="backslashreplace")
    arguments = (parser := build_parser()).parse_args(argv)
    given = vars(arguments).get
    if (given("keep_doublets") or given("doublet_rate")) and not arguments.qc:
        parser.error("--keep-doublets and --doublet-rate need --qc")
    arguments.line = shlex.join(["gpunorm", *(sys.argv[1:] if argv is None else argv)])
    try:
        with warnings.catch_warnings(), _termination_as_exit():
            warnings.showwarning = lambda message, *_, **__: _report("warning", message)
            return _run(arguments, owns_process=argv is None)
    except (InputError, DeviceError, ConvergenceError, OSError) as error:
        _report("error", error)
    except MemoryError as error:
        _report("error", f"Out of memory. {error}")
    except KeyboardInterrupt:
        _report("error", "Interrupted.")
        return 128 + signal.SIGINT
    return 1


def _run(arguments: argparse.Namespace, owns_process: bool) -> int:
    gc.disable()  # modules are no garbage, and searching them would take a fifth of a short run
    # Imported only now, so that --help and mistakes in the arguments answer at once.
    import numba

    from gpunorm.cli.stages import announcing_compilation
    from gpunorm.device.jit import lend_cache_to_libraries

    lend_cache_to_libraries()
    if arguments.threads is not None:
        numba.set_num_threads(min(arguments.threads, numba.config.NUMBA_NUM_THREADS))
    writes_h5mu = "method" in arguments and arguments.output.suffix.lower() == ".h5mu"
    command = import_module("gpunorm.cli." + ("modalities" if writes_h5mu else arguments.command))
    if owns_process:
        gc.freeze()
    gc.enable()
    has_spare_core = owns_process and numba.get_num_threads() > 1
    with announcing_compilation(compile_ahead=has_spare_core and arguments.command == "preprocess"):
        return command.run(arguments)


def _report(kind: str, message: object) -> None:
    print(f"gpunorm: {kind}: {' '.join(str(message).split())}", file=sys.stderr)


def _termination_as_exit() -> ExitStack:
    """Let a job's end or a closed terminal unwind the stack, which removes unfinished output."""
    restoring, is_main = ExitStack(), threading.current_thread() is threading.main_thread()
    for number in (each for each in signal.Signals if each.name in ("SIGTERM", "SIGHUP")):
        if is_main and signal.getsignal(number) is not signal.SIG_IGN:  # as it is under nohup
            previous = signal.signal(number, lambda number, _: sys.exit(128 + number))
            restoring.callback(signal.signal, number, previous)
    return restoring
