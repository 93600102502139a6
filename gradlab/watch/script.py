"""`gradlab run`: run a script or a module as Python would, inside a watch."""

import argparse
import builtins
import runpy
import sys
import types
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

from gradlab.watch.watcher import Watch, watch

TAKE_A_VALUE = ("--steps", "--folder", "--every")


class Enough(SystemExit):
    """The loop has made as many updates as were asked for."""


def add_options(add: Callable[..., Any]) -> None:
    """Those that the command and the cell magic share."""
    add("--steps", type=int, metavar="N", help="stop after N updates")
    add("--strict", action="store_true", help="fail if there is a finding, or if no model was seen")
    add("--folder", default=".", metavar="DIR", help="where to save reports (default: here)")
    add("--every", type=int, default=100, metavar="N", help="take the layers' statistics every N steps")
    add("--no-check", action="store_true", help="do not run gl.check on the first batch")
    add("--no-stop", action="store_true", help="only warn of a NaN or Inf, and apply the update")
    add("--stop-on-spike", action="store_true", help="stop at a gradient spike too")


def watch_for(options: argparse.Namespace) -> Watch:
    if options.steps is not None and options.steps < 1:
        raise ValueError(f"--steps must be at least 1, not {options.steps}.")
    watching = watch(
        folder=options.folder,
        every=options.every,
        stop=not options.no_stop,
        stop_on_spike=options.stop_on_spike,
        check=not options.no_check,
    )

    def stop_if_done() -> None:
        if watching.log.updates >= options.steps:
            raise Enough(0)

    if options.steps:
        watching.log.on_update = stop_if_done
    return watching


def has_failed(watching: Watch) -> bool:
    return bool(watching.findings or watching.fault or not watching.report.ok)


def run_program(
    watching: Watch, script: str | None, module: str | None, arguments: list[str], strict: bool
) -> int:
    """The exit status. A program that fails by itself keeps its own."""
    sys.argv = [script or "-m", *arguments]
    try:
        with watching:
            _run_as_main(script, module)
    except SystemExit as exit:
        if exit.code:
            raise
    except Exception as error:
        if error is watching.fault:  # the summary has just shown it
            return 1
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals["__name__"] == __name__:
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        return 1
    return int(strict and has_failed(watching))


def _run_as_main(script: str | None, module: str | None) -> None:
    """The program gets a `__main__` of its own for good, since pickles and exit handlers look there."""
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    path = Path(script or ".").absolute()
    is_file = bool(script) and path.is_file() and path.suffix not in (".zip", ".pyz")
    if not sys.flags.safe_path:
        sys.path[0] = str(path.resolve().parent if is_file else path)
    if not is_file:
        runpy._run_module_as_main(module or "__main__", alter_argv=bool(module))  # type: ignore[attr-defined]
        return
    vars(main).update(__file__=str(path), __cached__=None, __loader__=SourceFileLoader("__main__", str(path)))
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(main))
