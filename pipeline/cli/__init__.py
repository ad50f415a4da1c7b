"""The command line: a thin shell over the functions of the same names. Only it prints.

Nothing heavy is imported until a command runs, so that `--help` is quick.
"""

import atexit
import contextlib
import gc
import importlib
import io
import logging
import signal
import sys
from types import FrameType

from findling.pipeline.cli.app import app
from findling.pipeline.cli.terminal import StderrHandler, log
from findling.pipeline.registry import METHODS, load_method
from findling.storage_schemas.errors import FindlingError

# Importing a module registers its commands, and `--help` lists them in that order.
for _group in ("run_commands", "result_commands", "store_commands"):
    importlib.import_module(f"{__name__}.{_group}")
for _name in METHODS:
    if _module := load_method(_name).commands:
        importlib.import_module(_module)


class Interrupted(BaseException):
    """Ctrl-C, SIGTERM or SIGHUP. Typer would give a KeyboardInterrupt its own exit status."""


def _interrupt(number: int, _: FrameType | None) -> None:
    # A second one does not wait for the tidying up, but terminal and shell may each send a SIGHUP.
    is_hang_up = number not in (signal.SIGINT, signal.SIGTERM)
    signal.signal(number, signal.SIG_IGN if is_hang_up else signal.SIG_DFL)
    raise Interrupted


def main() -> None:
    # Garbage collection, while the libraries load and again at exit, would otherwise take a
    # quarter of a short command's time.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):  # the terminal may not have every letter of a name
        sys.stdout.reconfigure(errors="backslashreplace")
    log.addHandler(StderrHandler())
    log.setLevel(logging.INFO)
    log.propagate = False
    # Dask's client logs a traceback for each loss that we then report in one line.
    logging.getLogger("distributed.client").addFilter(lambda _: False)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _interrupt)
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup
        signal.signal(signal.SIGHUP, _interrupt)
    try:
        app(prog_name="findling")
    except FindlingError as error:
        _fail(error)
    except Interrupted:
        _fail(FindlingError("interrupted.", "Finished work is kept; run it again."))


def _fail(error: FindlingError) -> None:
    fields = {"event": "error", "cause": error.cause, "remedy": error.remedy}
    with contextlib.suppress(OSError):  # the terminal may have gone
        log.error("findling: %s", error, extra={"fields": fields})
    sys.exit(error.exit_status)
