"""The `pypto-jax` command."""

from __future__ import annotations

import argparse
import os
import pathlib
import runpy
import sys
import traceback
from collections.abc import Sequence

from . import KernelError, __version__, alias_imports
from ._ascend.estimate import write_trace
from ._ascend.rates import DEFAULT_CHIP, rates_of
from ._pictures import report
from ._standins.checked import check_every_call

_PACKAGE = str(pathlib.Path(__file__).parent)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="pypto-jax", description="Run PyPTO and TIK kernels without Ascend hardware."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("demo", help="run a kernel in each language, and check it against NumPy")
    commands.add_parser("selftest", help="check and time the library on JAX's device, for a report")
    run = commands.add_parser("run", help="run a program that imports pypto, tbe or te, unchanged")
    run.add_argument("--check", action="store_true", help="run every kernel with every check on")
    run.add_argument(
        "--report", type=pathlib.Path, metavar="PAGE", help="draw the kernel calls in an HTML page"
    )
    run.add_argument(
        "--estimate", action="store_true", help="print where the time would go on an Ascend chip"
    )
    run.add_argument(
        "--trace", type=pathlib.Path, metavar="FILE", help="write that timeline for Perfetto"
    )
    run.add_argument(
        "--chip", help=f"the chip whose rules --check uses, and that is estimated ({DEFAULT_CHIP})"
    )
    run.add_argument("script", type=pathlib.Path)
    run.add_argument("args", nargs=argparse.REMAINDER, help="arguments for the script")
    options = parser.parse_args(argv)
    if options.command == "demo":
        from ._demo import demo

        return demo()
    if options.command == "selftest":
        from ._selftest import selftest

        return selftest()
    if not options.script.is_file():
        run.error(f"{options.script} is not a file")
    chip, sums = options.chip or DEFAULT_CHIP, options.estimate or options.trace is not None
    try:
        if sums or not options.check:
            rates_of(chip)
        if options.check:
            check_every_call(options.chip)
    except KernelError as error:
        run.error(f"{error.cause} {error.fix}")
    page = _writable(run, "--report", options.report, (".html", ".htm"))
    trace = _writable(run, "--trace", options.trace, (".json",))
    log = report.Log(chip, sums, draws=page is not None)
    try:
        return _run(options.script, options.args, log if sums or page else None)
    finally:
        if options.estimate:
            print(log.totals)
        if trace:
            write_trace(log.totals.calls, trace)
        if page:
            from ._pictures.page import document

            page.write_text(document(options.script.name, log), "utf-8")
        for written in filter(None, (options.trace, options.report)):
            print(f"pypto-jax: wrote {written}", file=sys.stderr)


def _writable(
    parser: argparse.ArgumentParser, flag: str, given: pathlib.Path | None, suffixes: Sequence[str]
) -> pathlib.Path | None:
    if given is None:
        return None
    path = given.absolute()  # The script may change the directory.
    if path.suffix.lower() not in suffixes:
        parser.error(
            f"{flag} takes the name of a file to write, ending in {suffixes[0]}, not {given}"
        )
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        parser.error(f"cannot write {given}")
    return path


def _run(script: pathlib.Path, args: Sequence[str], log: report.Log | None) -> int:
    alias_imports()
    report.log = log
    sys.argv = [str(script), *args]
    sys.path.insert(0, str(script.resolve().parent))
    try:
        runpy.run_path(str(script.absolute()), run_name="__main__")
    except KernelError as error:
        shown = traceback.TracebackException.from_exception(error)
        shown.stack[:] = [
            x for x in shown.stack if not x.filename.startswith((_PACKAGE, "<frozen"))
        ]
        print("".join(shown.format()), end="", file=sys.stderr)
        return 1
    finally:
        report.log = None
    return 0
