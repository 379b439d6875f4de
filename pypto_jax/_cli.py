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
    run = commands.add_parser("run", help="run a program that imports pypto, tbe or te, unchanged")
    run.add_argument("--check", action="store_true", help="run every kernel with every check on")
    run.add_argument(
        "--report", type=pathlib.Path, metavar="PAGE", help="draw the kernel calls in an HTML page"
    )
    run.add_argument(
        "--estimate", action="store_true", help="print each kernel's time on an Ascend chip"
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
    if not options.script.is_file():
        run.error(f"{options.script} is not a file")
    chip = options.chip or DEFAULT_CHIP
    try:
        if options.estimate or not options.check:
            rates_of(chip)
        if options.check:
            check_every_call(options.chip)
    except KernelError as error:
        run.error(f"{error.cause} {error.fix}")
    log = report.Log(chip, options.estimate)
    if options.report is None:
        return _run(options.script, options.args, log if options.estimate else None)
    page = options.report.absolute()  # The script may change the directory.
    if page.suffix.lower() not in (".html", ".htm"):
        run.error(f"--report takes the name of an .html file to write, not {options.report}")
    if page.is_dir() or not os.access(page if page.exists() else page.parent, os.W_OK):
        run.error(f"cannot write {options.report}")
    try:
        return _run(options.script, options.args, log)
    finally:
        from ._pictures.page import document

        page.write_text(document(options.script.name, log), "utf-8")
        print(f"pypto-jax: wrote {options.report}", file=sys.stderr)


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
